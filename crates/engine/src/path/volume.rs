//! One volume's state on the data path.

use std::collections::VecDeque;
use std::sync::Arc;

use iofair_sched::{GroupId, Op};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::backing::{self, Backing};
use crate::{Failure, Place, Volume};

pub(super) struct VolumeState {
    pub place: Arc<Place>,
    pub backing: Box<dyn Backing>,
    /// The key of its file's state.
    pub file: usize,
    pub group: GroupId,
    /// Jobs that ask for extents; the first is under way. One at a time leaves threads for the others.
    pub queries: VecDeque<usize>,
    pub faults: Faults,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Faults {
    pub errors: u64,
    /// The page cache forgets the data of a failed flush, so no later flush may claim success.
    pub lost_writes: bool,
}

impl VolumeState {
    pub(super) fn new(volume: &Volume, file: usize, group: GroupId) -> Self {
        let (queries, faults) = Default::default();
        Self { place: place(volume), backing: backing::open(&volume.image), file, group, queries, faults }
    }

    pub(super) fn update(&mut self, volume: &Volume) {
        self.backing.update(&volume.image);
        self.place = place(volume);
    }

    pub(super) fn note_error(&mut self, op: Op, offset: u64, errno: Errno) -> Failure {
        let Faults { errors, lost_writes } = &mut self.faults;
        *errors += 1;
        *lost_writes |= op == Op::Flush && self.backing.is_cached();
        // A dead disk fails every request, so the log thins out.
        if errors.is_power_of_two() {
            log::error!(
                "volume {:?}: {op:?} at byte {offset} failed: {errno} (error {errors})",
                self.place.volume
            );
        }
        errno.into()
    }
}

fn place(volume: &Volume) -> Arc<Place> {
    Arc::new(Place {
        disk: volume.image.disk.clone(),
        group: volume.group.clone(),
        volume: volume.name.clone(),
    })
}
