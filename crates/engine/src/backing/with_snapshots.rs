//! A volume that has snapshots. It keeps their data, and they give way to it.

use std::ops::Range;
use std::rc::Rc;

use futures::future::LocalBoxFuture;

use super::{Backing, Io, SnapshotStore, TaskResult, Work};
use crate::request::{Failure, Kind};

pub(crate) struct WithSnapshots {
    pub volume: Rc<dyn Backing>,
    pub snapshots: Vec<Rc<SnapshotStore>>,
}

impl Backing for WithSnapshots {
    fn locate(&self, kind: Kind, range: Range<u64>) -> Option<(usize, u64)> {
        self.volume.locate(kind, range).filter(|_| !kind.changes_data())
    }

    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, TaskResult> {
        Box::pin(async move {
            if !work.kind.changes_data() {
                return self.volume.serve(io, work).await;
            }
            for snapshot in &self.snapshots {
                snapshot.keep(io, work.range.clone()).await?;
            }
            let may_gain_room = self.snapshots.iter().any(|snapshot| snapshot.takes_room());
            match self.volume.serve(io, work.clone()).await {
                Err(Failure::NoSpace) if may_gain_room => {}
                served => return served,
            }
            for snapshot in &self.snapshots {
                snapshot.give_up(io, "its volume needed the room on the disk").await;
            }
            self.volume.serve(io, work).await
        })
    }
}
