//! The signals that end `bench`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use iofair::os::signals::is_ignored;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

/// Leaving at once is enough while all that `bench` has made is files with no names.
pub struct Interrupts {
    may_leave: Arc<AtomicBool>,
    /// The signal that came while it might not, or 0.
    pub caught: Arc<AtomicUsize>,
}

impl Interrupts {
    pub fn catch() -> std::io::Result<Self> {
        let signals = Self { may_leave: Arc::new(true.into()), caught: Arc::default() };
        // `nohup` must still work.
        for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
            flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(&signals.may_leave))?;
            flag::register_usize(signal, Arc::clone(&signals.caught), signal as usize)?;
            // A second one waits for nothing.
            flag::register(signal, Arc::clone(&signals.may_leave))?;
        }
        Ok(signals)
    }

    /// Lets `work` clean up before a signal ends the program.
    pub fn defer<T>(&self, work: impl FnOnce() -> T) -> T {
        self.may_leave.store(false, SeqCst);
        let result = work();
        self.may_leave.store(true, SeqCst);
        match self.caught.load(SeqCst) {
            0 => result,
            signal => std::process::exit(128 + signal as i32),
        }
    }
}
