//! Follows new cgroups on v1, where no limit covers a child, and each new limit lets a slice's worth through at once.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::plan::Id;
use crate::traffic::{Limits, Speed};

/// So many children of one match may start at its whole limit in a second. More divide that many limits.
const WHOLE_STARTS: f64 = 3.0;
/// A child has its whole limit once it has been seen to do I/O, or is this old.
const TRIAL: Duration = Duration::from_secs(1);
/// Up to this age a child's processes are followed with its parent's, so that their debts outlast it.
const YOUTH: Duration = Duration::from_secs(5);

struct Child {
    born_at: Instant,
    /// Of its limits.
    part: f64,
}

#[derive(Default)]
pub struct Births {
    children: BTreeMap<Id, Child>,
    /// By the match's inode: about how many children it has had in the second before its last, and when that was.
    rates: BTreeMap<u64, (f64, Instant)>,
}

impl Births {
    pub fn add(&mut self, id: Id, match_inode: u64, now: Instant) {
        let (count, at) = self.rates.entry(match_inode).or_insert((0.0, now));
        (*count, *at) = (*count * (-(now - *at).as_secs_f64()).exp() + 1.0, now);
        self.children.insert(id, Child { born_at: now, part: (WHOLE_STARTS / *count).min(1.0) });
    }

    pub fn is_young(&self, id: Id) -> bool {
        self.children.contains_key(&id)
    }

    pub fn part_of(&self, id: Id, limits: Limits) -> Limits {
        let Some(child) = self.children.get(&id).filter(|child| child.part < 1.0) else { return limits };
        Limits::of(&Speed::from_fn(|flow| limits[flow].map_or(f64::INFINITY, |it| it as f64 * child.part)))
    }

    /// Returns those that get their whole limits from now on.
    pub fn end_trials(&mut self, now: Instant, has_done_io: impl Fn(Id) -> bool) -> Vec<Id> {
        let on_trial = self.children.iter_mut().filter(|(_, child)| child.part < 1.0);
        let done = on_trial.filter(|(id, child)| now - child.born_at > TRIAL || has_done_io(**id));
        done.map(|(id, child)| {
            child.part = 1.0;
            *id
        })
        .collect()
    }

    /// Returns whether any has come of age.
    pub fn age(&mut self, now: Instant) -> bool {
        let before = self.children.len();
        self.children.retain(|_, child| now - child.born_at < YOUTH || child.part < 1.0);
        self.rates.retain(|_, (_, at)| now - *at < YOUTH);
        self.children.len() < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::{Flow, PerFlow};

    #[test]
    fn however_many_children_start_they_get_a_few_limits_a_second() {
        let (mut births, start, limits) = (Births::default(), Instant::now(), PerFlow([Some(1_000_000); 4]));
        (0..5000).for_each(|id| births.add(id, 7, start + Duration::from_millis(id.into())));
        let given = |id| births.part_of(id, limits)[Flow::ReadBytes].unwrap();
        assert_eq!(given(0), 1_000_000);
        assert!((4000..5000).map(given).sum::<u64>() < 3_100_000);
        births.add(5000, 8, start + YOUTH);
        assert_eq!(births.part_of(5000, limits), limits);
    }
}
