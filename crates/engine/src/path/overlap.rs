//! Keeps other changes away from a sector while it is read, patched and written back.
//!
//! Otherwise the write-back would undo them. Changes of whole sectors never wait for each other.

use std::ops::Range;

pub(super) struct ChangedRange {
    pub command: usize,
    pub volume_file: usize,
    /// Widened to whole sectors.
    pub range: Range<u64>,
    pub patches: bool,
}

impl ChangedRange {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.patches || other.patches)
            && self.volume_file == other.volume_file
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

/// The changes that are under way or waiting, oldest first, each with the command that it waits for.
#[derive(Default)]
pub(super) struct Overlaps {
    changes: Vec<(ChangedRange, Option<usize>)>,
    patching: usize,
}

impl Overlaps {
    /// Whether the change may start now. If not, a later [`leave`](Self::leave) will name it.
    pub(super) fn enter(&mut self, change: ChangedRange) -> bool {
        self.patching += usize::from(change.patches);
        let blocker = if self.patching > 0 { blocker(&change, &self.changes) } else { None };
        self.changes.push((change, blocker));
        blocker.is_none()
    }

    /// Makes later changes wait for this one, as if it patched.
    pub(super) fn guard(&mut self, chosen: impl Fn(usize) -> bool) {
        for (change, _) in self.changes.iter_mut().filter(|(change, _)| chosen(change.command)) {
            self.patching += usize::from(!std::mem::replace(&mut change.patches, true));
        }
    }

    /// Ends a change, and adds to `unblocked` the commands that may start now.
    pub(super) fn leave(&mut self, command: usize, unblocked: &mut Vec<usize>) {
        let Some(index) = self.changes.iter().position(|(change, _)| change.command == command) else {
            return;
        };
        let (ended, _) = self.changes.remove(index);
        if self.patching == 0 {
            return;
        }
        self.patching -= usize::from(ended.patches);
        for later in index..self.changes.len() {
            let (earlier, rest) = self.changes.split_at_mut(later);
            let (change, waits_for) = &mut rest[0];
            if *waits_for == Some(command) {
                *waits_for = blocker(change, earlier);
                if waits_for.is_none() {
                    unblocked.push(change.command);
                }
            }
        }
    }
}

fn blocker(change: &ChangedRange, earlier: &[(ChangedRange, Option<usize>)]) -> Option<usize> {
    earlier.iter().rev().find(|(other, _)| other.conflicts_with(change)).map(|(other, _)| other.command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_overlapping_changes_wait_for_a_guarded_one() {
        let mut overlaps = Overlaps::default();
        let change = |command, range| ChangedRange { command, volume_file: 0, range, patches: false };
        assert!(overlaps.enter(change(0, 0..1024)));
        overlaps.guard(|command| command == 0);
        assert!(!overlaps.enter(change(1, 512..1024)) && overlaps.enter(change(2, 1024..2048)));
        let mut unblocked = Vec::new();
        overlaps.leave(0, &mut unblocked);
        assert_eq!(unblocked, [1]);
    }

    #[test]
    fn a_patch_waits_for_earlier_changes_and_later_ones_wait_for_it() {
        let mut overlaps = Overlaps::default();
        let changes = [
            (0, 0..1024, false),
            (0, 512..1024, false),
            (0, 512..1024, true),
            (0, 0..4096, false),
            (0, 0..512, false),
            (1, 512..1024, true),
        ];
        let started = changes.into_iter().enumerate().map(|(command, (volume_file, range, patches))| {
            overlaps.enter(ChangedRange { command, volume_file, range, patches })
        });
        assert_eq!(started.collect::<Vec<_>>(), [true, true, false, false, true, true]);
        let unblocked = [5, 1, 0, 2].map(|command| {
            let mut unblocked = Vec::new();
            overlaps.leave(command, &mut unblocked);
            unblocked
        });
        assert_eq!(unblocked, [vec![], vec![], vec![2], vec![3]]);
    }
}
