//! Follows the I/O counters of a changing set of processes, counting each byte once.

use std::collections::BTreeSet;
use std::io;

use super::{Identity, TaskIo};
use crate::kernel::{Gauge, is_gone};
use crate::traffic::Traffic;

struct Member {
    pid: i32,
    parent: i32,
    born_seconds: f64,
    counters: Gauge,
    total: Traffic,
    called_bytes: [u64; 2],
}

/// What a dead process had been charged. It turns up again in the counters of whoever reaps it.
struct Estate {
    heirs: Vec<i32>,
    traffic: Traffic,
    polls_left: u8,
}

/// New I/O of one process.
pub struct Growth {
    pub pid: i32,
    pub traffic: Traffic,
    /// What it has read and written by any means, cached or not.
    pub called_bytes: [u64; 2],
}

#[derive(Default)]
pub struct Census {
    /// Oldest first. A parent is thus read before its children, and a child that is reaped between the
    /// two reads is counted late rather than twice.
    members: Vec<Member>,
    estates: Vec<Estate>,
    /// One whose counters have been hidden since it was admitted, as by a set-user-ID program.
    pub newly_hidden: Option<i32>,
}

impl Census {
    /// Starts following those of `pids` that are new. Processes born after `since_seconds` of uptime are
    /// charged for all they have done. Returns those whose counters are hidden from us.
    pub fn admit(&mut self, pids: &[i32], since_seconds: f64) -> Vec<i32> {
        let known: BTreeSet<_> = self.pids().collect();
        let mut hidden = Vec::new();
        for &pid in pids.iter().filter(|pid| !known.contains(pid)) {
            let Some(identity) = Identity::of(pid) else { continue };
            let opened = Gauge::open(format!("/proc/{pid}/io")).and_then(|file| Ok((file.read()?, file)));
            match opened {
                Ok((text, counters)) => {
                    let Identity { parent, born_seconds, .. } = identity;
                    let is_new = born_seconds >= since_seconds;
                    let total = if is_new { Traffic::default() } else { TaskIo::parse(&text) };
                    let called_bytes = if is_new { [0; 2] } else { TaskIo::called_bytes(&text) };
                    self.members.push(Member { pid, parent, born_seconds, counters, total, called_bytes });
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => hidden.push(pid),
                Err(_) => {}
            }
        }
        self.members.sort_by(|a, b| a.born_seconds.total_cmp(&b.born_seconds));
        hidden
    }

    /// Stops following living processes that are not among `pids`.
    pub fn keep_only(&mut self, pids: &[i32]) {
        let pids: BTreeSet<_> = pids.iter().collect();
        self.members.retain(|member| pids.contains(&member.pid) || member.is_leaving());
    }

    pub fn pids(&self) -> impl Iterator<Item = i32> {
        self.members.iter().map(|member| member.pid)
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// The I/O since the last poll, of the processes that did any.
    pub fn poll(&mut self) -> Vec<Growth> {
        let (mut grown, mut dead) = (Vec::new(), Vec::new());
        for member in &mut self.members {
            match member.counters.read().map(|text| (TaskIo::parse(&text), TaskIo::called_bytes(&text))) {
                Ok((total, called)) => {
                    let called_bytes =
                        [0, 1].map(|side| called[side].saturating_sub(member.called_bytes[side]));
                    grown.push(Growth { pid: member.pid, traffic: total.since(&member.total), called_bytes });
                    (member.total, member.called_bytes) = (total, called);
                }
                Err(error) if is_gone(&error) => dead.push(member.pid),
                Err(_) => self.newly_hidden = Some(member.pid),
            }
        }
        for member in self.members.iter().filter(|member| dead.contains(&member.pid)) {
            self.estates.push(Estate { heirs: self.ancestors(member), traffic: member.total, polls_left: 2 });
        }
        self.members.retain(|member| !dead.contains(&member.pid));
        settle(&mut self.estates, &mut grown);
        grown.retain(|growth| growth.traffic.bytes() > 0 || growth.called_bytes != [0; 2]);
        grown
    }

    fn ancestors(&self, member: &Member) -> Vec<i32> {
        let mut ancestors = vec![member.parent];
        while let Some(parent) = self.members.iter().find(|each| Some(&each.pid) == ancestors.last()) {
            if ancestors.contains(&parent.parent) {
                break;
            }
            ancestors.push(parent.parent);
        }
        // An orphan goes to the eldest: a subreaper, or a container's first process.
        ancestors.extend(self.members.first().map(|eldest| eldest.pid));
        ancestors
    }
}

impl Member {
    /// A zombie is no longer listed in its cgroup, but its parent has yet to inherit its counters.
    fn is_leaving(&self) -> bool {
        Identity::of(self.pid).is_none_or(|process| process.is_zombie)
    }
}

fn settle(estates: &mut Vec<Estate>, grown: &mut [Growth]) {
    estates.retain_mut(|estate| {
        // An heir inherits everything at once, which tells it from an ancestor with I/O of its own.
        let mut heirs = grown.iter_mut().filter(|growth| estate.heirs.contains(&growth.pid));
        if let Some(heir) = heirs.rfind(|heir| estate.traffic.since(&heir.traffic).is_empty()) {
            heir.traffic = heir.traffic.since(&estate.traffic);
            return false;
        }
        estate.polls_left -= 1;
        estate.polls_left > 0
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::PerFlow;

    fn wrote(pid: i32, bytes: u64) -> Growth {
        Growth { pid, traffic: PerFlow([0, bytes, 0, 0]), called_bytes: [0; 2] }
    }

    fn estate(bytes: u64) -> Vec<Estate> {
        vec![Estate { heirs: vec![2, 1], traffic: wrote(3, bytes).traffic, polls_left: 2 }]
    }

    #[test]
    fn a_parent_is_charged_only_for_what_its_child_had_not_been() {
        let (mut estates, mut grown) = (estate(100), [wrote(1, 5), wrote(2, 130), wrote(9, 500)]);
        settle(&mut estates, &mut grown);
        assert_eq!(grown.map(|growth| growth.traffic.bytes()), [5, 30, 500]);
        assert!(estates.is_empty());
    }

    #[test]
    fn a_child_that_nobody_inherits_from_hides_no_later_writes() {
        let mut estates = estate(100);
        settle(&mut estates, &mut []);
        settle(&mut estates, &mut []);
        let mut grown = [wrote(2, 100)];
        settle(&mut estates, &mut grown);
        assert_eq!(grown[0].traffic.bytes(), 100);
    }
}
