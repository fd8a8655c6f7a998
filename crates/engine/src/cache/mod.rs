//! The write-back caches. They have no clock and do no I/O on the disk: requests go in, and [`Action`]s come out.
//!
//! What a dead process has left in its cache files is found and written out by `recovery`, before its volume is served.

mod allowance;
mod caches;
mod dirty;
mod end_mark;
mod flusher;
mod folder;
mod format;
mod identity;
mod leftover;
mod overlay;
mod readahead;
mod recovery;
mod store;
mod sweep;
mod throttle;
mod tracker;
mod unserved;
mod volume;

use std::collections::VecDeque;

pub use self::allowance::divide_cache;
pub(crate) use self::allowance::{Allowance, allowances};
pub(crate) use self::caches::{CachePlans, Caches};
pub use self::folder::CacheSearch;
pub(crate) use self::folder::{Folder, Names};
pub(crate) use self::identity::{FileNumbers, ImageIdentity, clock_lead, has_own_clock};
#[cfg(any(test, feature = "fuzz"))]
pub(crate) use self::leftover::Leftover;
pub(crate) use self::recovery::{EditNotifier, Stuck};
pub(crate) use self::tracker::{ChangeTracker, Edit};
pub use self::unserved::report_unserved_caches;
pub(crate) use self::volume::{Cache, ParkedCache};
use crate::request::{Failure, Request};

/// What the data path is to do.
pub(crate) enum Action {
    /// Answer a request that needs nothing of the disk.
    Finish(Request, Result<(), Failure>),
    /// Take a client's request or the cache's own to the disk. The key of an overlay comes back with its end.
    Pass(Request, Option<usize>),
    /// End this volume's write-outs and read-aheads as soon as can be.
    CancelTransfers(usize),
}

type Actions = VecDeque<Action>;
