//! No scheduling at all: the yardstick for what a client gets from the bare disk.

use std::collections::VecDeque;

use iofair_sched::{
    DiskStatus, Dispatch, Error, GroupId, GroupSettings, GroupStatus, Instant, Part, Request, Schedule,
    Ticket,
};

/// Hands each request to the disk at once and whole.
#[derive(Default)]
pub struct Bare {
    groups: u32,
    queue: VecDeque<Request>,
    part: Option<Part>,
}

impl Schedule for Bare {
    fn add_group(&mut self, _: Instant, _: Option<GroupId>, _: &GroupSettings) -> Result<GroupId, Error> {
        self.groups += 1;
        Ok(GroupId(self.groups - 1))
    }

    fn reconfigure(&mut self, _: Instant, _: GroupId, _: &GroupSettings) -> Result<(), Error> {
        Ok(())
    }

    fn remove_group(&mut self, _: Instant, _: GroupId) -> Result<(), Error> {
        Ok(())
    }

    fn enqueue(&mut self, _: Instant, request: Request) -> Result<(), Error> {
        self.queue.push_back(request);
        Ok(())
    }

    fn withdraw(&mut self, _: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        self.queue.retain(|request| request.group != group || !take(request));
    }

    fn poll(&mut self, _: Instant) -> Option<Dispatch<'_>> {
        let request = self.queue.pop_front()?;
        let part = self.part.insert(Part::new(request.tag, request.offset, request.len));
        Some(Dispatch::new(Ticket(0), request.op, std::slice::from_ref(part)))
    }

    fn complete(&mut self, _: Instant, _: Ticket) {}

    fn next_deadline(&self) -> Option<Instant> {
        None
    }

    fn group_status(&self, _: Instant, _: GroupId) -> Option<GroupStatus> {
        Some(GroupStatus::default())
    }

    fn disk_status(&self, _: Instant) -> DiskStatus {
        DiskStatus::default()
    }
}
