//! All the caps on one disk, and the watermarks that stretch them.

use std::collections::{BTreeMap, BTreeSet};

use iofair_sched::internal::{Time, Watermarks};

use super::Members;
use super::caps::Caps;
use super::member::UNLIMITED;
use crate::load::Load;
use crate::traffic::Speed;
use crate::tree::{Id, Tree};

/// Soft caps are stretched this often, so that the last change has shown.
const WATERMARK_SECONDS: f64 = 0.45;

#[derive(Default)]
pub struct CapTable {
    pub of_group: BTreeMap<Id, Caps>,
    /// The groups whose caps need steps though their members do nothing.
    restless: BTreeSet<Id>,
    watermarks: Watermarks,
    now: Time,
    stretched_at: Time,
}

impl CapTable {
    pub fn renew(&mut self, tree: &Tree) {
        let mut earlier = std::mem::take(&mut self.of_group);
        let capped =
            tree.0.iter().filter_map(|(id, it)| Some((*id, Caps::new(it.settings, earlier.remove(id))?)));
        self.of_group = capped.collect();
        self.restless = self.of_group.keys().copied().collect();
    }

    /// The rates of a member that has been doing nothing.
    pub fn of_idle(&self, tree: &Tree, id: Id) -> Speed {
        let all = tree.capping(id).filter_map(|group| self.of_group.get(&group));
        all.fold(UNLIMITED, |rates, caps| caps.lower(None, rates))
    }

    /// Sets each active member's `cap`. Returns the idle ones whose rates have changed.
    pub fn step(&mut self, seconds: f64, tree: &Tree, load: &Load, members: &mut Members) -> Vec<Id> {
        let depth = |group: Id| (std::cmp::Reverse(tree.lineage(group).count()), group);
        let restless = std::mem::take(&mut self.restless).into_iter();
        let mut groups: BTreeMap<_, _> = restless.map(|group| (depth(group), Vec::new())).collect();
        for (&id, member) in members.iter_mut() {
            member.cap = None;
            let capped = tree.capping(id).filter(|group| self.of_group.contains_key(group));
            capped.for_each(|group| groups.entry(depth(group)).or_default().push(id));
        }
        self.now += Time::seconds(seconds);
        let elapsed = Some(self.now - self.stretched_at).filter(|it| it.in_seconds() > WATERMARK_SECONDS);
        let (mut changed, mut soft_part) = (Vec::new(), 0.0);
        for ((_, group), ids) in groups {
            let Some(caps) = self.of_group.get_mut(&group) else { continue };
            let (active, before) =
                (Vec::from_iter(ids.iter().map(|id| (*id, &members[id]))), caps.lower(None, UNLIMITED));
            if let Some(elapsed) = elapsed.filter(|_| caps.settings.watermark > 0.0) {
                let work: f64 = active.iter().map(|(_, it)| it.served.total_work()).sum();
                let (part, binds) =
                    (work / load.speed.total_work().max(1.0), caps.is_reached(active.iter().copied()));
                let used = elapsed.full() * load.busy() * part;
                let stretch = self.watermarks.note(caps.settings.watermark, used, binds, false);
                (caps.stretch, soft_part) = (if ids.is_empty() { 1.0 } else { stretch }, soft_part + part);
            }
            caps.step(seconds, group, tree, &active);
            for id in ids {
                let Some(member) = members.get_mut(&id) else { continue };
                member.cap = Some(caps.lower(Some(id), member.cap.unwrap_or(UNLIMITED)));
            }
            if caps.lower(None, UNLIMITED) != before {
                changed.extend(tree.members().filter(|id| tree.is_below(*id, group)));
            }
            self.restless.extend((!caps.is_at_rest()).then_some(group));
        }
        if let Some(elapsed) = elapsed {
            let is_claimed = load.busy() > 0.95 && soft_part < 0.5;
            self.watermarks.review(self.now, elapsed.full() * load.busy(), elapsed * f64::from(is_claimed));
            self.stretched_at = self.now;
        }
        changed
    }
}
