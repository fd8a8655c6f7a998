//! Follows new cgroups on v1, where no limit covers a child, and each new limit lets a slice's worth through at once.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::kernel::SLICE;
use crate::traffic::{Limits, Speed};
use crate::tree::Id;

/// So many children of one match may start at its whole limit in a second. More divide that many limits.
const WHOLE_STARTS: f64 = 8.0;
/// A child has its whole limit once it has been seen to do I/O, or is this old.
const PROBATION: Duration = Duration::from_secs(1);
/// Up to this age a child's processes are followed with its parent's, so that their debts outlast it.
const YOUNG_AGE: Duration = Duration::from_secs(5);

/// A child can be made, used and removed before any limit is written. The match's next children pay for that: they
/// get this part of their limits, for so long at most.
const DEBTOR_PART: f64 = 0.001;
const LONGEST_DEBT: Duration = Duration::from_secs(5);

struct Child {
    born_at: Instant,
    /// Of its limits.
    part: f64,
    match_inode: u64,
}

/// One match's history.
struct Parent {
    /// About how many children it had in the second before its last.
    count: f64,
    last_birth: Instant,
    /// When it will have paid for its children's I/O that no limit reached.
    paid_at: Instant,
}

#[derive(Default)]
pub struct NewCgroups {
    children: BTreeMap<Id, Child>,
    /// By the match's inode.
    parents: BTreeMap<u64, Parent>,
}

impl NewCgroups {
    fn parent(&mut self, match_inode: u64, now: Instant) -> &mut Parent {
        self.parents.entry(match_inode).or_insert(Parent { count: 0.0, last_birth: now, paid_at: now })
    }

    pub fn add(&mut self, id: Id, match_inode: u64, now: Instant) {
        let parent = self.parent(match_inode, now);
        let gap = now - std::mem::replace(&mut parent.last_birth, now);
        parent.count = parent.count * (-gap.as_secs_f64()).exp() + 1.0;
        let part = if parent.paid_at > now { DEBTOR_PART } else { (WHOLE_STARTS / parent.count).min(1.0) };
        self.children.insert(id, Child { born_at: now, part, match_inode });
    }

    /// `seconds` is what a removed child's uncounted I/O should have taken.
    pub fn add_debt(&mut self, match_inode: u64, seconds: f64, now: Instant) {
        let (parent, debt) = (self.parent(match_inode, now), Duration::try_from_secs_f64(seconds));
        // It was run up during the last step, which has paid for some.
        let start = parent.paid_at.max(now - SLICE);
        parent.paid_at = (start + debt.unwrap_or_default().min(LONGEST_DEBT)).min(now + LONGEST_DEBT);
    }

    pub fn is_young(&self, id: Id) -> bool {
        self.children.contains_key(&id)
    }

    pub fn part_of(&self, id: Id, limits: Limits) -> Limits {
        let Some(child) = self.children.get(&id).filter(|child| child.part < 1.0) else { return limits };
        Limits::of(&Speed::from_fn(|flow| limits[flow].map_or(f64::INFINITY, |it| it as f64 * child.part)))
    }

    /// Returns those that get their whole limits from now on.
    pub fn end_probations(&mut self, now: Instant, has_done_io: impl Fn(Id) -> bool) -> Vec<Id> {
        let mut done = Vec::new();
        for (&id, child) in self.children.iter_mut().filter(|(_, child)| child.part < 1.0) {
            let age = now - child.born_at;
            let is_paid = self.parents.get(&child.match_inode).is_none_or(|parent| now >= parent.paid_at);
            if age > LONGEST_DEBT || is_paid && (age > PROBATION || has_done_io(id)) {
                child.part = 1.0;
                done.push(id);
            }
        }
        done
    }

    /// Returns whether any is no longer young.
    pub fn age(&mut self, now: Instant) -> bool {
        let before = self.children.len();
        self.children.retain(|_, child| now - child.born_at < YOUNG_AGE || child.part < 1.0);
        self.parents.retain(|_, parent| now - parent.last_birth < YOUNG_AGE || now < parent.paid_at);
        self.children.len() < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::{Flow, PerFlow};

    #[test]
    fn however_many_children_start_they_get_a_few_limits_a_second() {
        let (mut new_cgroups, start, limits) =
            (NewCgroups::default(), Instant::now(), PerFlow([Some(1_000_000); 4]));
        (0..5000).for_each(|id| new_cgroups.add(id, 7, start + Duration::from_millis(id.into())));
        let given = |id| new_cgroups.part_of(id, limits)[Flow::ReadBytes].unwrap();
        assert_eq!(given(0), 1_000_000);
        assert!((4000..5000).map(given).sum::<u64>() < 8_100_000);
        new_cgroups.add(5000, 8, start + YOUNG_AGE);
        assert_eq!(new_cgroups.part_of(5000, limits), limits);
    }

    #[test]
    fn a_child_waits_for_what_its_elders_got_away_with() {
        let (mut new_cgroups, start) = (NewCgroups::default(), Instant::now());
        new_cgroups.add_debt(7, 2.0, start);
        new_cgroups.add(1, 7, start);
        assert!(new_cgroups.end_probations(start + Duration::from_millis(1500), |_| true).is_empty());
        assert_eq!(new_cgroups.end_probations(start + Duration::from_secs(2), |_| true), [1]);
    }
}
