//! Changes to a qcow2 image that is not being served, made on the calling thread and by the code that serves it.

use std::io;
use std::time::Duration;

use iofair_disk::Image;
use iofair_sched::{Fair, GroupSettings};

use crate::memory::{Lease, Region};
use crate::path::{EngineTask, EngineTaskKind};
use crate::request::{Front, Kind, Request};
use crate::standalone::Standalone;
use crate::{Group, Layout, Volume, clock};

pub(crate) struct Offline {
    io: Standalone,
}

impl Offline {
    pub(crate) fn new(name: &str, image: &Image) -> io::Result<Self> {
        let groups = vec![Group { is_watched: true, ..Group::new("offline", GroupSettings::default()) }];
        let volumes = vec![Volume::new(name, "offline", Image { is_shared: false, ..image.clone() })];
        let layout = Layout { groups, volumes, ..Layout::default() };
        Ok(Self { io: Standalone::new(Box::new(Fair::new()), &layout).map_err(io::Error::other)? })
    }

    /// The write has ended after the next [`flush`](Self::flush), and must not overlap another before that.
    pub(crate) fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let memory = Region::anonymous(data.len()).inspect(|memory| memory.write(0, data))?;
        self.submit(Kind::Write, offset..offset + data.len() as u64, Lease::Scattered(vec![memory]));
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.finish()?;
        self.submit(Kind::Flush, 0..0, Lease::Nothing);
        self.finish()
    }

    pub(crate) fn grow(&mut self, size: u64) -> io::Result<()> {
        EngineTask::carry_out(EngineTaskKind::Grow(size), Duration::ZERO, |task| {
            self.io.path.run(0, task);
            // This fails only with a request, and there is none.
            let _ = self.finish();
        })
    }

    fn submit(&mut self, kind: Kind, range: std::ops::Range<u64>, memory: Lease) {
        let now = clock::now();
        self.io.path.submit(now, Request::new((Front::Local, 0), 0, kind, range, memory, now));
    }

    /// Waits for all that was started, also after a failure.
    fn finish(&mut self) -> io::Result<()> {
        let (mut now, mut result) = (clock::now(), Ok(0));
        loop {
            self.io.path.dispatch(now, &mut self.io.driver);
            while let Some(finished) = self.io.path.pop_finished(Front::Local) {
                result = result.and(finished.result);
            }
            if self.io.path.is_idle() {
                return result.map(drop).map_err(io::Error::other);
            }
            now = self.io.wait(now, None);
        }
    }
}
