//! `none`: every request goes to the disk as it arrives.

use std::collections::VecDeque;

use iofair_sched::Instant;

use crate::discipline::{Discipline, Queued};

#[derive(Default)]
pub struct Fifo(VecDeque<Queued>);

impl Discipline for Fifo {
    fn push(&mut self, _: Instant, queued: Queued) {
        self.0.push_back(queued);
    }

    fn pop(&mut self, _: Instant, _: usize) -> Option<Queued> {
        self.0.pop_front()
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.0.retain(keep);
    }
}
