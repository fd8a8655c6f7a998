//! How the agent and the supervisor each learn that the other has stopped: one sends beats, and the other echoes them.
//!
//! Both count their own waits and read no clock, so a machine that was paused or is overloaded accuses nobody.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use iofair::os::runtime;
use iofair_cgroup::govern::Health;

const BEAT: Duration = Duration::from_millis(200);
/// After so many, the other process counts as stopped. That leaves most of a second to lift the limits in.
const SILENT_BEATS: u32 = 5;
/// An agent that is starting, or has set nothing but caps, holds nobody back by mistake, and may take longer.
const GRACE_BEATS: u32 = 25;

/// The agent's side. It beats while the governor makes progress.
pub fn start(mut stream: UnixStream) -> io::Result<Arc<Health>> {
    stream.set_nonblocking(true)?;
    let (health, parent) = (Arc::<Health>::default(), std::os::unix::process::parent_id() as i32);
    let shared = Arc::clone(&health);
    let beat = move || {
        iofair_cgroup::wake_promptly(0);
        let (mut progress, mut still, mut unheard) = (0, 0_u32, 0_u32);
        loop {
            let has_moved = std::mem::replace(&mut progress, health.progress()) != progress;
            still = if has_moved { 0 } else { still + 1 };
            match still.saturating_sub(if health.is_sharing.load(Relaxed) { 0 } else { GRACE_BEATS }) {
                0 => drop(stream.write(&[health.is_busy.load(Relaxed).into()])),
                overdue if overdue > SILENT_BEATS + 1 => give_up(parent),
                _ => {}
            }
            thread::sleep(BEAT);
            unheard =
                if matches!(stream.read(&mut [0; 256]), Ok(1..)) { 0 } else { unheard.saturating_add(1) };
            health.is_unsupervised.store(unheard >= SILENT_BEATS, Relaxed);
        }
    };
    thread::Builder::new().name("heartbeat".into()).spawn(beat)?;
    Ok(shared)
}

/// The governor is stuck, and no supervisor has come to end it.
fn give_up(parent: i32) {
    let pid = std::process::id() as i32;
    let _ = iofair_cgroup::restore_killed(&runtime::records(), pid, parent);
    let _ = iofair::os::signals::send(pid, libc::SIGKILL);
}

/// The supervisor's side. `hear` learns whether governed cgroups are in use. Returns true when the agent has
/// fallen silent, and false when it has ended.
pub fn falls_silent(mut stream: &UnixStream, hear: impl Fn(bool)) -> bool {
    if stream.set_read_timeout(Some(BEAT)).and(stream.set_write_timeout(Some(BEAT))).is_err() {
        return false;
    }
    let (mut beats, mut patience) = ([0; 256], GRACE_BEATS);
    while patience > 0 {
        match stream.read(&mut beats) {
            Ok(length @ 1..) => {
                hear(beats[length - 1] != 0);
                let _ = stream.write(&[0]);
                patience = SILENT_BEATS;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => patience -= 1,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => return false,
        }
    }
    true
}
