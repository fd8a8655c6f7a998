//! Lets the requests of watched groups go round the scheduler, which would make some wait whatever their settings.

use std::collections::{BTreeSet, VecDeque};

use iofair_sched::{
    Decision, DiskStatus, Dispatch, Error, GroupId, GroupSettings, GroupStatus, Instant, Op, Part, Request,
    Schedule, Ticket,
};

/// Marks the bypass's own dispatches. No scheduler's tickets get so high.
const OWN_TICKET: Ticket = Ticket(u64::MAX);
const LONGEST_CLEARING_BYTES: u64 = 1 << 30;

pub(crate) struct Bypass {
    scheduler: Box<dyn Schedule>,
    watched: BTreeSet<GroupId>,
    /// These requests wait only while the driver is full. Front ends bound their number.
    queue: VecDeque<Request>,
    queued_at: Instant,
    in_flight: usize,
    /// The queue and the scheduler take turns, so that neither can keep a full driver to itself.
    has_turn: bool,
    part: [Part; 1],
}

impl Bypass {
    pub fn new(scheduler: Box<dyn Schedule>) -> Self {
        let (watched, queue, queued_at) = Default::default();
        Self {
            scheduler,
            watched,
            queue,
            queued_at,
            in_flight: 0,
            has_turn: false,
            part: [Part::new(0, 0, 0)],
        }
    }

    /// What the group has waiting in the scheduler goes at once too.
    pub fn set_watched(&mut self, now: Instant, group: GroupId, is_watched: bool) {
        if !is_watched {
            self.watched.remove(&group);
        } else if self.watched.insert(group) {
            self.queued_at = now;
            self.scheduler.withdraw(now, group, &mut |request| {
                self.queue.push_back(*request);
                true
            });
        }
    }

    fn is_own(&mut self, ticket: Ticket) -> bool {
        self.in_flight -= usize::from(ticket == OWN_TICKET);
        ticket == OWN_TICKET
    }
}

impl Schedule for Bypass {
    fn add_group(
        &mut self,
        now: Instant,
        parent: Option<GroupId>,
        settings: &GroupSettings,
    ) -> Result<GroupId, Error> {
        self.scheduler.add_group(now, parent, settings)
    }

    fn reconfigure(&mut self, now: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error> {
        self.scheduler.reconfigure(now, group, settings)
    }

    fn remove_group(&mut self, now: Instant, group: GroupId) -> Result<(), Error> {
        self.scheduler.remove_group(now, group).inspect(|()| _ = self.watched.remove(&group))
    }

    #[inline]
    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error> {
        if !self.watched.contains(&request.group) {
            return self.scheduler.enqueue(now, request);
        }
        self.queued_at = now;
        self.queue.push_back(request);
        Ok(())
    }

    fn withdraw(&mut self, now: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        self.queue.retain(|request| request.group != group || !take(request));
        self.scheduler.withdraw(now, group, take);
    }

    #[inline]
    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>> {
        let Some(request) = self.queue.front_mut() else { return self.scheduler.poll(now) };
        self.has_turn = !self.has_turn;
        if !self.has_turn
            && let Some(dispatch) = self.scheduler.poll(now)
        {
            return Some(dispatch);
        }
        let op = request.op;
        let longest =
            if matches!(op, Op::Read | Op::Write) { Dispatch::MAX_BYTES } else { LONGEST_CLEARING_BYTES };
        let len = request.len.min(longest);
        self.part = [Part::new(request.tag, request.offset, len)];
        (request.offset, request.len, request.continues) = (request.offset + len, request.len - len, true);
        if request.len == 0 {
            self.queue.pop_front();
        }
        self.in_flight += 1;
        Some(Dispatch::new(OWN_TICKET, op, &self.part))
    }

    #[inline]
    fn complete(&mut self, now: Instant, ticket: Ticket) {
        if !self.is_own(ticket) {
            self.scheduler.complete(now, ticket);
        }
    }

    fn abandon(&mut self, now: Instant, ticket: Ticket) {
        if !self.is_own(ticket) {
            self.scheduler.abandon(now, ticket);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        if self.queue.is_empty() { self.scheduler.next_deadline() } else { Some(self.queued_at) }
    }

    fn group_status(&self, now: Instant, group: GroupId) -> Option<GroupStatus> {
        self.scheduler.group_status(now, group)
    }

    fn disk_status(&self, now: Instant) -> DiskStatus {
        let mut status = self.scheduler.disk_status(now);
        status.in_flight += self.in_flight;
        status
    }

    fn keep_decisions(&mut self, keep: bool) {
        self.scheduler.keep_decisions(keep);
    }

    fn take_decision(&mut self) -> Option<(Instant, Decision)> {
        self.scheduler.take_decision()
    }

    fn save(&self) -> Vec<u8> {
        self.scheduler.save()
    }

    fn load(&mut self, now: Instant, saved: &[u8]) -> bool {
        self.scheduler.load(now, saved)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use iofair_sched::Fair;

    use super::*;

    #[test]
    fn a_group_that_comes_to_be_watched_waits_no_more_and_its_neighbour_still_does() {
        let (mut bypass, now, mut capped) =
            (Bypass::new(Box::new(Fair::new())), Instant::default(), GroupSettings::default());
        capped.max.total.iops = NonZeroU64::new(1);
        let groups = [(); 2].map(|()| bypass.add_group(now, None, &capped).unwrap());
        for tag in 0..200 {
            bypass
                .enqueue(now, Request::new(tag, groups[tag as usize % 2], Op::Read, tag << 22, 3 << 20))
                .unwrap();
        }
        bypass.set_watched(now, groups[0], true);
        let mut sent_bytes = [0; 2];
        while let Some(Dispatch { parts, .. }) = bypass.poll(now) {
            assert!(parts.iter().map(|part| part.len).sum::<u64>() <= Dispatch::MAX_BYTES);
            parts.iter().for_each(|part| sent_bytes[part.tag as usize % 2] += part.len);
        }
        assert_eq!(sent_bytes[0], 300 << 20);
        assert!(sent_bytes[1] <= 6 << 20, "{sent_bytes:?}");
    }
}
