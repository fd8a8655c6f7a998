//! Holds a volume's requests back from its backing store, for the moment of a snapshot or of a hand-over.

use std::sync::mpsc::SyncSender;

use crate::request::Kind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Held {
    Changes,
    Everything,
}

#[derive(Default)]
pub(super) struct Gate {
    closed: Option<Held>,
    /// What is to be held, and whom to tell once no such request is past the gate.
    closing: Option<(Held, SyncSender<()>)>,
    /// Jobs, oldest first. The front ends bound them.
    pub waiting: Vec<usize>,
    /// How many jobs have passed and not finished: first those that change no data, then those that do.
    under_way: [usize; 2],
}

impl Gate {
    pub(super) fn closed() -> Self {
        Self { closed: Some(Held::Everything), ..Self::default() }
    }

    /// Returns false if the job must wait.
    pub(super) fn enter(&mut self, job: usize, kind: Kind) -> bool {
        let waits = self.closed.is_some_and(|held| held == Held::Everything || kind.changes_data());
        if waits {
            self.waiting.push(job)
        } else {
            self.under_way[usize::from(kind.changes_data())] += 1
        }
        !waits
    }

    pub(super) fn leave(&mut self, kind: Kind) {
        self.under_way[usize::from(kind.changes_data())] -= 1;
    }

    pub(super) fn plan_to_close(&mut self, held: Held, done: SyncSender<()>) {
        self.closing = Some((held, done));
    }

    /// Closes as planned. Returns true once that is complete.
    pub(super) fn close(&mut self) -> bool {
        let Some((held, _)) = self.closing else { return true };
        self.closed = Some(held);
        let is_clear = self.under_way[1] == 0 && (held == Held::Changes || self.under_way[0] == 0);
        self.closing.take_if(|_| is_clear).map(|(_, done)| done.send(())).is_some()
    }

    /// Whether the volume is left to another daemon.
    pub(super) fn holds_everything(&self) -> bool {
        self.closed == Some(Held::Everything) && self.closing.is_none()
    }

    /// Returns the jobs that have waited, which must enter again.
    pub(super) fn open(&mut self) -> Vec<usize> {
        (self.closed, self.closing) = (None, None);
        std::mem::take(&mut self.waiting)
    }
}
