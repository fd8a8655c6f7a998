//! Backing stores: each turns requests for a volume's bytes into requests to files.
//!
//! Where one range of one file serves a request, the data path takes it there itself. All else is a task, which
//! runs on the disk's thread and waits for the [`Io`] that it orders. That passes the scheduler of the file's disk.

mod io;
mod orders;
mod qcow2;
mod raw;
mod snapshot;
mod waiting;
mod with_snapshots;
mod work;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use iofair_disk::Image;

pub(crate) use self::io::{Io, Payer, TaskResources};
pub(crate) use self::orders::{Answer, FileName, FileRoute, Order, OrderQueue};
pub(crate) use self::snapshot::{SnapshotState, SnapshotStore};
pub(crate) use self::with_snapshots::WithSnapshots;
pub(crate) use self::work::{Work, fill_with_zeroes};
use crate::request::{Failure, Kind};

/// The number of extents, for a query; otherwise zero.
pub(crate) type TaskResult = Result<usize, Failure>;

pub(crate) trait Backing {
    /// The index of a layer and the offset in it, if doing just the same there is all that it takes.
    fn locate(&self, _kind: Kind, _range: Range<u64>) -> Option<(usize, u64)> {
        None
    }

    /// When the future ends, so has all the I/O that it ordered.
    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, TaskResult>;

    /// Only a format whose size is not its file's length has anything to do.
    fn grow<'a>(&'a self, _io: &'a Io, _size: u64) -> LocalBoxFuture<'a, TaskResult> {
        Box::pin(async { Ok(0) })
    }

    /// Another daemon may have changed its files. No change of ours is under way.
    fn forget(&self) {}

    /// How many errors it has found itself, such as damaged tables. The disk has reported none of them.
    fn errors(&self) -> u64 {
        0
    }
}

/// `routes` lead to the image's layers. What is done for the whole volume is charged to `payer`.
pub(crate) fn open(payer: &Arc<str>, image: &Image, mut routes: Vec<FileRoute>) -> Rc<dyn Backing> {
    match &image.qcow2 {
        Some(format) => Rc::new(qcow2::Qcow2::new(payer, image, format.clusters, routes)),
        None => Rc::new(raw::Raw(routes.swap_remove(0))),
    }
}
