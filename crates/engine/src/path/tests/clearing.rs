//! Trims and zeroing that are so long that the scheduler cuts them.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use iofair_disk::{Image, Medium};
use iofair_sched::{Fair, GroupSettings, Instant};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::driver::{FileOp, Token};
use crate::mailbox::Bell;
use crate::memory::{Lease, PAGE, Region, Span};
use crate::path::{DataPath, FileDriver};
use crate::request::{Front, Kind, Request};
use crate::{Failure, Group, Layout, Volume};

const MIB: u64 = 1 << 20;
/// Where the volume starts in its file, which is not on a page.
const OFFSET: u64 = MIB + 512;
const RANGE: Range<u64> = 1025..4095 * MIB + 77;
const ZERO: Kind = Kind::Zero { keep_allocated: false, fast: false };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Punch,
    ZeroRange,
    Discard,
    Write,
    Flush,
}

type Command = (Way, Range<u64>);

/// It stores nothing, so its volume can be huge.
#[derive(Default)]
struct Disk(VecDeque<(Token, Command)>);

impl FileDriver for Disk {
    fn start_file(&mut self, token: Token, _: &Arc<File>, op: FileOp, memory: &[Span]) {
        let (way, offset, len) = match op {
            FileOp::Fallocate { mode, offset, len } if mode.contains(FallocateFlags::PUNCH_HOLE) => {
                (Way::Punch, offset, len)
            }
            FileOp::Fallocate { offset, len, .. } => (Way::ZeroRange, offset, len),
            FileOp::Discard { offset, len } => (Way::Discard, offset, len),
            FileOp::Write { offset } => (Way::Write, offset, memory.iter().map(|it| it.len() as u64).sum()),
            FileOp::Sync => (Way::Flush, 0, 0),
            _ => panic!("clearing reads nothing"),
        };
        self.0.push_back((token, (way, offset..offset + len)));
    }
}

/// Sends one request with FUA, and returns its one answer and the commands in the order of their ends.
fn clear(
    medium: Medium,
    kind: Kind,
    fault: impl Fn(&Command) -> Option<Errno>,
) -> (Result<usize, Failure>, Vec<Command>) {
    let scratch = Image::scratch(tempfile::tempfile().unwrap(), 0, 0).unwrap();
    let direct_alignment = (medium != Medium::File).then_some(512);
    let image = Image { medium, offset: OFFSET, size: 4096 * MIB, direct_alignment, ..scratch };
    let groups = vec![Group::new("a", GroupSettings::default())];
    let layout = Layout { groups, volumes: vec![Volume::new("a", "a", image)], ..Layout::default() };
    let (mut path, mut now) =
        (DataPath::new(Box::new(Fair::new()), Bell::new().unwrap()).unwrap(), Instant::default());
    path.configure(now, &layout).unwrap();
    let memory = Lease::Pattern(Region::anonymous(PAGE).unwrap());
    path.submit(now, Request { fua: true, ..Request::new((Front::Local, 0), 0, kind, RANGE, memory, now) });
    let (mut disk, mut commands) = (Disk::default(), Vec::new());
    while !path.has_finished() {
        path.dispatch(now, &mut disk);
        let Some((Token::Command(slot), command)) = disk.0.pop_front() else {
            now = now.max(path.next_deadline().expect("the request hangs"));
            continue;
        };
        let (way, range) = &command;
        assert!(*way != Way::Flush || disk.0.is_empty(), "the flush has overtaken a part");
        // So slow that no scheduler would send the whole at once.
        now = now + Duration::from_micros(5000 + (range.end - range.start) / 1024);
        let outcome = fault(&command).map_or(Ok((range.end - range.start) as usize), Err);
        path.on_command(now, slot, outcome, &mut disk);
        commands.push(command);
    }
    let answer = path.pop_finished(Front::Local).unwrap().result;
    path.dispatch(now, &mut disk);
    assert!(path.is_idle() && !path.has_finished() && disk.0.is_empty());
    (answer, commands)
}

/// The bytes of the volume that the commands of one way cover, which they must do once and with no gap.
#[track_caller]
fn covered(commands: &[Command], way: Way) -> Range<u64> {
    let mut parts: Vec<_> = commands.iter().filter(|it| it.0 == way).map(|it| it.1.clone()).collect();
    parts.sort_by_key(|part| part.start);
    assert!(parts.len() > 2 && parts.windows(2).all(|pair| pair[0].end == pair[1].start), "{parts:?}");
    assert!(way == Way::Write || parts[1..].iter().all(|part| part.start % PAGE as u64 == 0), "{parts:?}");
    parts[0].start - OFFSET..parts[parts.len() - 1].end - OFFSET
}

#[test]
fn the_parts_cover_the_range_once_and_meet_at_pages() {
    let device = Medium::Device { offloads_zeroing: true };
    for (medium, kind, way, range) in [
        (Medium::File, Kind::Trim, Way::Punch, RANGE),
        (Medium::File, ZERO, Way::Punch, RANGE),
        (Medium::File, Kind::Zero { keep_allocated: true, fast: true }, Way::ZeroRange, RANGE),
        (device, Kind::Trim, Way::Discard, 1536..4095 * MIB),
    ] {
        let (answer, commands) = clear(medium, kind, |_| None);
        assert_eq!((answer, covered(&commands, way)), (Ok(0), range));
        let others: Vec<_> = commands.iter().map(|it| it.0).skip_while(|it| *it == way).collect();
        assert_eq!(others, [Way::Flush]);
    }
}

#[test]
fn a_part_that_fails_fails_the_request_and_spares_the_disk_the_rest() {
    let bad = 100 * MIB;
    let (answer, commands) = clear(Medium::File, ZERO, |(_, it)| it.contains(&bad).then_some(Errno::NOSPC));
    assert_eq!(answer, Err(Failure::NoSpace));
    assert!(commands.iter().all(|(way, range)| *way == Way::Punch && range.end < RANGE.end));
}

#[test]
fn a_way_that_is_turned_down_midway_gives_place_to_the_next() {
    let refused = |ways: &'static [Way]| {
        move |(way, range): &Command| (ways.contains(way) && range.end > 2 * MIB).then_some(Errno::OPNOTSUPP)
    };
    let (one, both) = (&[Way::Punch], &[Way::Punch, Way::ZeroRange]);
    for (ways, next) in [(&one[..], Way::ZeroRange), (both, Way::Write)] {
        let (answer, commands) = clear(Medium::File, ZERO, refused(ways));
        assert_eq!((answer, covered(&commands, next)), (Ok(0), RANGE));
        assert!(commands.iter().all(|(way, range)| !ways.contains(way) || range.end < RANGE.end));
    }
    assert_eq!(clear(Medium::File, Kind::Trim, refused(both)).0, Ok(0));
    let fast = Kind::Zero { keep_allocated: false, fast: true };
    assert_eq!(clear(Medium::File, fast, refused(both)).0, Err(Failure::Unsupported));
}
