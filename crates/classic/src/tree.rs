//! Hierarchical B-WF²Q+: chooses the queue whose turn is next, for `bfq` and `cfq`.
//!
//! Each entity has a virtual start time and a budget. Among the siblings whose start has come, the one
//! that would finish its budget first goes next. After its turn it is charged what it really used, so its
//! share follows its weight whatever the budgets are. Higher priority classes go first.

use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant};

use crate::discipline::{Queued, class, direction, entry};

const ROOT: usize = 0;
const DEFAULT_WEIGHT: f64 = 100.0;
/// A class that is passed over still gets a turn this often, so that it cannot starve.
const LOWER_CLASS_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Entity {
    parent: usize,
    children: Vec<usize>,
    /// The queue that a leaf stands for.
    queue: Option<usize>,
    weight: f64,
    raised_by: Option<f64>,
    class: usize,
    /// The leaves under it that want the disk.
    backlog: usize,
    start: f64,
    budget: f64,
    /// The virtual time of its children, for each class.
    clocks: [f64; 3],
    lower_class_served: Instant,
}

impl Entity {
    fn weight(&self) -> f64 {
        self.weight * self.raised_by.unwrap_or(1.0)
    }
}

/// A group has a queue for reads and one for writes; this is the index of a request's.
pub fn queue_of(queued: &Queued) -> usize {
    queued.group() * 2 + direction(&queued.request)
}

/// Each group is four entities: the group, its own requests as one child, and under that its two queues.
fn group_entity(group: usize) -> usize {
    1 + group * 4
}

fn leaf(queue: usize) -> usize {
    group_entity(queue / 2) + 2 + queue % 2
}

#[derive(Default)]
pub struct Tree {
    entities: Vec<Entity>,
}

impl Tree {
    /// Within the group, its reads get `read_preference` times the share of its writes.
    pub fn configure(
        &mut self,
        id: GroupId,
        parent: Option<GroupId>,
        settings: &GroupSettings,
        read_preference: f64,
    ) {
        let (group, top) = (id.0 as usize, group_entity(id.0 as usize));
        entry(&mut self.entities, top + 3);
        let above = parent.map_or(ROOT, |parent| group_entity(parent.0 as usize));
        let links = [
            (top, above, f64::from(settings.weight)),
            (top + 1, top, DEFAULT_WEIGHT),
            (top + 2, top + 1, read_preference),
            (top + 3, top + 1, 1.0),
        ];
        if self.entities[top].parent != above {
            // The id of a removed group is being used again.
            (group * 2..group * 2 + 2).for_each(|queue| self.set_backlogged(queue, false));
        }
        for (index, parent, weight) in links {
            let former = self.entities[index].parent;
            self.entities[former].children.retain(|child| *child != index);
            self.entities[parent].children.push(index);
            let entity = &mut self.entities[index];
            (entity.parent, entity.weight, entity.class) = (parent, weight, 1);
            entity.queue = index.checked_sub(top + 2).map(|direction| group * 2 + direction);
        }
        self.entities[top].class = class(settings.priority);
    }

    /// Multiplies the weight of a queue's group, or with `None` restores it.
    pub fn raise(&mut self, queue: usize, factor: Option<f64>) {
        self.entities[group_entity(queue / 2)].raised_by = factor;
    }

    /// Says whether a queue wants the disk. An entity that returns gets no credit for the time it was away.
    pub fn set_backlogged(&mut self, queue: usize, backlogged: bool) {
        let mut index = leaf(queue);
        if (self.entities[index].backlog > 0) == backlogged {
            return;
        }
        while index != ROOT {
            let Entity { parent, class, backlog, .. } = self.entities[index];
            let clock = self.entities[parent].clocks[class];
            let entity = &mut self.entities[index];
            if backlog == 0 {
                entity.start = entity.start.max(clock);
            }
            entity.backlog = if backlogged { backlog + 1 } else { backlog - 1 };
            index = parent;
        }
    }

    /// Sets the most that a queue's next turn may use.
    pub fn set_budget(&mut self, queue: usize, budget: f64) {
        let mut index = leaf(queue);
        while index != ROOT {
            self.entities[index].budget = budget;
            index = self.entities[index].parent;
        }
    }

    /// Charges a queue, and everything above it, for a turn.
    pub fn charge(&mut self, queue: usize, service: f64) {
        let mut index = leaf(queue);
        while index != ROOT {
            let Entity { parent, class, .. } = self.entities[index];
            let weight = self.entities[index].weight();
            let rivals = self.contenders(parent).filter(|(_, rival)| rival.class == class);
            let total: f64 = rivals.map(|(_, rival)| rival.weight()).sum();
            self.entities[index].start += service / weight;
            self.entities[parent].clocks[class] += service / total.max(weight);
            index = parent;
        }
    }

    /// The queue whose turn is next.
    pub fn select(&mut self, now: Instant) -> Option<usize> {
        let mut index = ROOT;
        while self.entities.get(index)?.queue.is_none() {
            let class = self.class_to_serve(now, index)?;
            let rivals = || self.contenders(index).filter(|(_, rival)| rival.class == class);
            let earliest = rivals().map(|(_, rival)| rival.start).min_by(f64::total_cmp)?;
            let clock = earliest.max(self.entities[index].clocks[class]);
            let finish = |entity: &Entity| entity.start + entity.budget / entity.weight();
            let eligible = rivals().filter(|(_, rival)| rival.start <= clock);
            let (chosen, _) = eligible.min_by(|(_, a), (_, b)| finish(a).total_cmp(&finish(b)))?;
            self.entities[index].clocks[class] = clock;
            index = chosen;
        }
        self.entities[index].queue
    }

    fn class_to_serve(&mut self, now: Instant, parent: usize) -> Option<usize> {
        let classes = || self.contenders(parent).map(|(_, entity)| entity.class);
        let (first, last) = (classes().min()?, classes().max()?);
        let served = &mut self.entities[parent].lower_class_served;
        if first < last && now.since(*served) < LOWER_CLASS_PERIOD {
            return Some(first);
        }
        *served = now;
        Some(last)
    }

    fn contenders(&self, parent: usize) -> impl Iterator<Item = (usize, &Entity)> {
        let children = self.entities[parent].children.iter().map(|&child| (child, &self.entities[child]));
        children.filter(|(_, entity)| entity.backlog > 0)
    }
}
