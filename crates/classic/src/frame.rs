//! The part that all classic schedulers share: groups, tickets, splitting and flushes.

use std::collections::VecDeque;

use iofair_sched::{
    DiskStatus, Dispatch, Error, GroupId, GroupSettings, GroupStatus, Hold, Instant, Op, Part, Request,
    Schedule, Ticket,
};
use slab::Slab;

use crate::discipline::{Discipline, Queued, data_bytes};

/// Beyond this many queued pieces, `enqueue` answers [`Error::Full`].
const MAX_QUEUED: u64 = 1 << 20;

struct Group {
    parent: Option<GroupId>,
    queued: usize,
}

pub struct Frame<D> {
    discipline: D,
    queue_depth: usize,
    groups: Slab<Group>,
    /// As in Linux, flushes pass the scheduler by.
    flushes: VecDeque<Queued>,
    queued: u64,
    in_flight: Slab<(Queued, Instant)>,
    part: [Part; 1],
}

impl<D: Discipline> Frame<D> {
    pub fn new(discipline: D, queue_depth: usize) -> Self {
        Self {
            discipline,
            queue_depth,
            groups: Slab::new(),
            flushes: VecDeque::new(),
            queued: 0,
            in_flight: Slab::new(),
            part: [Part::new(0, 0, 0)],
        }
    }

    fn group(&self, id: GroupId) -> Result<&Group, Error> {
        self.groups.get(id.0 as usize).ok_or(Error::UnknownGroup(id))
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < self.queue_depth
    }
}

fn check(settings: &GroupSettings) -> Result<(), Error> {
    match settings.weight {
        1..=10_000 => Ok(()),
        _ => Err(Error::Setting("a weight must be from 1 to 10000")),
    }
}

impl<D: Discipline> Schedule for Frame<D> {
    fn add_group(
        &mut self,
        _: Instant,
        parent: Option<GroupId>,
        settings: &GroupSettings,
    ) -> Result<GroupId, Error> {
        check(settings)?;
        parent.map(|parent| self.group(parent)).transpose()?;
        let id = GroupId(u32::try_from(self.groups.vacant_key()).map_err(|_| Error::Full)?);
        self.groups.insert(Group { parent, queued: 0 });
        self.discipline.configure(id, parent, settings);
        Ok(id)
    }

    fn reconfigure(&mut self, _: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error> {
        check(settings)?;
        let parent = self.group(group)?.parent;
        self.discipline.configure(group, parent, settings);
        Ok(())
    }

    fn remove_group(&mut self, _: Instant, group: GroupId) -> Result<(), Error> {
        if self.group(group)?.queued > 0 || self.groups.iter().any(|(_, other)| other.parent == Some(group)) {
            return Err(Error::GroupInUse(group));
        }
        self.groups.remove(group.0 as usize);
        self.discipline.configure(group, None, &GroupSettings::default());
        Ok(())
    }

    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error> {
        self.group(request.group)?;
        let pieces = data_bytes(&request).div_ceil(Dispatch::MAX_BYTES).max(1);
        if self.queued + pieces > MAX_QUEUED {
            return Err(Error::Full);
        }
        for index in 0..pieces {
            let mut piece = request;
            if pieces > 1 {
                piece.offset = request.offset.saturating_add(index * Dispatch::MAX_BYTES);
                piece.len = (request.len - index * Dispatch::MAX_BYTES).min(Dispatch::MAX_BYTES);
                piece.continues |= index > 0;
            }
            let queued = Queued { request: piece, arrived: now };
            self.groups[queued.group()].queued += 1;
            if piece.op == Op::Flush {
                self.flushes.push_back(queued)
            } else {
                self.discipline.push(now, queued)
            }
        }
        self.queued += pieces;
        Ok(())
    }

    fn withdraw(&mut self, _: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        let mut keep = |queued: &Queued| {
            let taken = queued.request.group == group && take(&queued.request);
            if taken {
                self.groups[queued.group()].queued -= 1;
                self.queued -= 1;
            }
            !taken
        };
        self.flushes.retain(&mut keep);
        self.discipline.retain(&mut keep);
    }

    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>> {
        if !self.has_room() {
            return None;
        }
        let queued = self.flushes.pop_front().or_else(|| self.discipline.pop(now, self.in_flight.len()))?;
        self.groups[queued.group()].queued -= 1;
        self.queued -= 1;
        let Request { tag, op, offset, len, .. } = queued.request;
        self.part = [Part::new(tag, offset, len)];
        Some(Dispatch::new(Ticket(self.in_flight.insert((queued, now)) as u64), op, &self.part))
    }

    fn complete(&mut self, now: Instant, ticket: Ticket) {
        let done = usize::try_from(ticket.0).ok().and_then(|key| self.in_flight.try_remove(key));
        if let Some((queued, sent)) = done.filter(|(queued, _)| queued.request.op != Op::Flush) {
            self.discipline.finish(now, &queued, sent);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        if self.queued > 0 && self.has_room() { self.discipline.wake_at() } else { None }
    }

    fn group_status(&self, _: Instant, group: GroupId) -> Option<GroupStatus> {
        let mut status = GroupStatus::default();
        if self.group(group).ok()?.queued > 0 {
            status.hold = Hold::Share;
        }
        Some(status)
    }

    fn disk_status(&self, _: Instant) -> DiskStatus {
        let mut status = DiskStatus::default();
        status.in_flight = self.in_flight.len();
        status
    }
}
