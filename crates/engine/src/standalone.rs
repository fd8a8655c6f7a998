//! A data path with a driver of its own, on the calling thread and with no front end.

use iofair_sched::{Instant, Schedule};

use crate::driver::{Driver, Outcome, Token};
use crate::mailbox::Bell;
use crate::path::DataPath;
use crate::{Error, Layout, clock};

pub(crate) struct Standalone {
    pub driver: Driver,
    pub path: DataPath,
    /// What the next wait has yet to tell the data path.
    pub ended: Vec<(Token, Outcome)>,
}

impl Standalone {
    pub(crate) fn new(scheduler: Box<dyn Schedule>, layout: &Layout) -> Result<Self, Error> {
        let bell = Bell::new().map_err(Error::system("prepare for I/O"))?;
        let mut path = DataPath::new(scheduler, bell.clone()).map_err(Error::system("reserve memory"))?;
        path.configure(clock::now(), layout)?;
        let driver = Driver::new(bell).map_err(Error::system("prepare for I/O"))?;
        Ok(Self { driver, path, ended: Vec::new() })
    }

    /// After a dispatch: waits until a command has ended, the data path has work, or `until` has come. Returns the
    /// time then.
    pub(crate) fn wait(&mut self, now: Instant, until: Option<Instant>) -> Instant {
        let at_once = (!self.ended.is_empty()).then_some(now);
        let deadline = [until, self.path.next_deadline(), at_once].into_iter().flatten().min();
        self.driver.wait(deadline.map(|deadline| deadline.since(now)), &mut self.ended);
        let now = clock::now();
        for (token, outcome) in self.ended.drain(..) {
            if let Token::Command(slot) = token {
                self.path.on_command(now, slot, outcome, &mut self.driver);
            }
        }
        now
    }
}
