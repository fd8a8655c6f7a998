//! Reads a file twice at once, as a query of weight 300 and as a backup capped at 20 MB/s:
//! `cargo run -p iofair-sched --example read_file FILE`.

use std::error::Error;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, io, thread};

use iofair_sched::{Fair, GroupSettings, Instant, Op, Part, Request, Schedule, Ticket};

const NAMES: [&str; 2] = ["query", "backup"];
const THREADS: usize = 8;

fn main() -> Result<(), Box<dyn Error>> {
    let file = File::open(env::args_os().nth(1).ok_or("usage: read_file FILE")?)?;
    let (start, starts) = mpsc::channel::<(Ticket, Part)>();
    let (end, ends) = mpsc::channel();
    let starts = Mutex::new(starts);
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                while let Some((ticket, part)) = starts.lock().ok().and_then(|starts| starts.recv().ok()) {
                    let result = file.read_exact_at(&mut vec![0; part.len as usize], part.offset);
                    let _ = end.send((ticket, part, result));
                }
            });
        }
        schedule(file.metadata()?.len(), start, &ends)
    })
}

fn schedule(
    len: u64,
    start: mpsc::Sender<(Ticket, Part)>,
    ends: &mpsc::Receiver<(Ticket, Part, io::Result<()>)>,
) -> Result<(), Box<dyn Error>> {
    let began = std::time::Instant::now();
    let now = || Instant::default() + began.elapsed();
    let mut fair = Fair::new();
    let [mut query, mut backup] = [GroupSettings::default(); 2];
    query.weight = 300;
    backup.max.total.bytes_per_second = NonZeroU64::new(20_000_000);
    for (tag, settings) in (0..).zip([query, backup]) {
        let group = fair.add_group(now(), None, &settings)?;
        // One request for the whole file: the scheduler cuts it up.
        fair.enqueue(now(), Request::new(tag, group, Op::Read, 0, len))?;
    }
    let mut left = [len; 2];
    while left != [0; 2] {
        while let Some(dispatch) = fair.poll(now()) {
            // Without a merge key, a dispatch has one part.
            start.send((dispatch.ticket, dispatch.parts[0]))?;
        }
        let patience = fair.next_deadline().map_or(Duration::MAX, |deadline| deadline.since(now()));
        if let Ok((ticket, part, result)) = ends.recv_timeout(patience) {
            result?;
            fair.complete(now(), ticket);
            left[part.tag as usize] -= part.len;
            if left[part.tag as usize] == 0 {
                println!("{} read {len} bytes in {:.2?}", NAMES[part.tag as usize], began.elapsed());
            }
        }
    }
    Ok(())
}
