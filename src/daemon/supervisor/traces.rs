//! Hands the workers' records to each `iofair trace`. They record only while there is one.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::ensure;
use iofair::Usage;
use iofair::control::trace::{Decision, DecisionLoss, Filter, Loss, Record};
use iofair::control::{Reply, encode};
use iofair::policy::{Policy, lineage};
use iofair::status::hold_name;
use iofair::text::{composed, suggest};
use iofair_engine::{Decided, DecisionRecord, HeldFor, TraceRecord};
use iofair_sched::Op;
use rustix::event::{PollFd, PollFlags};

use super::recorded::{Batch, Lost};
use super::view::View;

/// One more is refused.
const MOST_READERS: usize = 8;
/// A reader with this much unread loses further records, and is told how many.
const BACKLOG_BYTES: usize = 4 << 20;
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Traces {
    is_on: bool,
    readers: Vec<Reader>,
}

struct Reader {
    stream: UnixStream,
    filter: Filter,
    wants_decisions: bool,
    /// The groups of the filter's volumes.
    volume_groups: Vec<String>,
    /// On the records' clock.
    joined: Duration,
    backlog: VecDeque<u8>,
    lost: Lost,
    /// False once it wants no more than its backlog.
    is_listening: bool,
}

impl Traces {
    /// Takes over a control connection, unless it refuses.
    pub fn add(
        &mut self,
        view: &View,
        stream: &UnixStream,
        mut filter: Filter,
        wants_decisions: bool,
    ) -> anyhow::Result<()> {
        resolve(&mut filter, &view.policy)?;
        ensure!(
            self.readers.len() < MOST_READERS,
            "{MOST_READERS} traces are running; end one of them first"
        );
        let governed = view.policy.names_cgroups();
        let warnings =
            governed.then(|| "only volumes are traced: the kernel carries the I/O of cgroups".to_owned());
        let backlog = encode(&Reply::Done { warnings: warnings.into_iter().collect() })?.into();
        let stream = stream.try_clone()?;
        // What came before is not the new reader's.
        self.pass_on(view.workers.trace(wants_decisions || self.wants_decisions()));
        self.is_on = true;
        let volumes = view.policy.exports().filter(|(name, _)| filter.volumes.iter().any(|it| it == name));
        let volume_groups = volumes.map(|(_, group)| group.to_owned()).collect();
        let (joined, lost) = (iofair_engine::since_boot(), Lost::default());
        self.readers.push(Reader {
            stream,
            filter,
            wants_decisions,
            volume_groups,
            joined,
            backlog,
            lost,
            is_listening: true,
        });
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let behind = self.readers.iter().filter(|reader| !reader.backlog.is_empty());
        behind.map(|reader| PollFd::new(&reader.stream, PollFlags::OUT))
    }

    pub fn time_to_next_drain(&self) -> Option<Duration> {
        self.is_on.then_some(DRAIN_INTERVAL)
    }

    /// Never waits for a reader.
    pub fn serve(&mut self, view: &View) {
        // Found out before the drain, so that a reader gets all that was answered before it left.
        let leaving: Vec<_> = self.readers.iter().map(Reader::is_leaving).collect();
        if self.is_on {
            self.pass_on(view.workers.trace(self.wants_decisions()));
        }
        for (reader, _) in self.readers.iter_mut().zip(leaving).filter(|(_, leaving)| *leaving) {
            reader.is_listening = false;
            reader.report_losses();
        }
        self.readers.retain_mut(|reader| match reader.send() {
            Ok(()) => reader.is_listening,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        if self.is_on && self.readers.iter().all(|reader| !reader.is_listening) {
            self.is_on = false;
            view.workers.end_trace();
        }
    }

    fn wants_decisions(&self) -> bool {
        self.readers.iter().any(|reader| reader.is_listening && reader.wants_decisions)
    }

    fn pass_on(&mut self, mut batch: Batch) {
        batch.decisions.sort_by_key(|decision| decision.at);
        self.readers.iter_mut().filter(|reader| reader.is_listening).for_each(|reader| reader.take(&batch));
    }
}

impl Reader {
    /// It has nothing to say but its end.
    fn is_leaving(&self) -> bool {
        !(&self.stream).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn take(&mut self, batch: &Batch) {
        self.lost.requests += batch.lost.requests;
        self.lost.decisions += if self.wants_decisions { batch.lost.decisions } else { 0 };
        if self.backlog.len() < BACKLOG_BYTES / 2 {
            self.report_losses();
        }
        let mut decisions = if self.wants_decisions { &batch.decisions[..] } else { &[] }.iter().peekable();
        for record in &batch.requests {
            let answered = record.arrived + record.wait + record.disk_time;
            while let Some(decision) = decisions.next_if(|decision| decision.at <= answered) {
                self.take_decision(decision);
            }
            let record = describe(record, self.joined);
            if self.filter.passes(&record) {
                self.lost.requests += u64::from(!self.offer(&record));
            }
        }
        decisions.for_each(|decision| self.take_decision(decision));
    }

    fn take_decision(&mut self, record: &DecisionRecord) {
        let decision = describe_decision(record, self.joined);
        if self.filter.passes_decision(&decision, &self.volume_groups) {
            self.lost.decisions += u64::from(!self.offer(&decision));
        }
    }

    /// Returns whether there was room. After a loss there is none until that has been told.
    fn offer(&mut self, line: &impl serde::Serialize) -> bool {
        let has_room = self.lost == Lost::default() && self.backlog.len() < BACKLOG_BYTES;
        if has_room {
            self.push(line);
        }
        has_room
    }

    fn report_losses(&mut self) {
        let Lost { requests, decisions } = std::mem::take(&mut self.lost);
        if requests > 0 {
            self.push(&Loss { lost: requests });
        }
        if decisions > 0 {
            self.push(&DecisionLoss { lost_decisions: decisions });
        }
    }

    fn push(&mut self, line: &impl serde::Serialize) {
        // Memory takes every write, and the fields are plain.
        let _ = serde_json::to_writer(&mut self.backlog, line);
        self.backlog.push_back(b'\n');
    }

    fn send(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            let sent = self.stream.write(self.backlog.as_slices().0)?;
            self.backlog.drain(..sent);
        }
        Ok(())
    }
}

fn describe(record: &TraceRecord, joined: Duration) -> Record<'_> {
    let op = match record.op {
        Op::Read => "read",
        Op::Flush => "flush",
        Op::Trim => "trim",
        Op::Zero => "zero",
        _ => "write",
    };
    Record {
        time_seconds: seconds(record.arrived.saturating_sub(joined)),
        disk: record.place.disk.as_str().into(),
        group: record.place.group.as_str().into(),
        volume: record.place.volume.as_str().into(),
        op: op.into(),
        offset_bytes: record.offset,
        size_bytes: record.len,
        wait_seconds: seconds(record.wait),
        disk_seconds: seconds(record.disk_time),
        held_by: hold_name(record.hold).map(Into::into),
        failed: record.failed,
    }
}

fn describe_decision(record: &DecisionRecord, joined: Duration) -> Decision<'_> {
    let reason_name = |reason: &HeldFor| match reason {
        HeldFor::Order => "order",
        HeldFor::Cap => "cap",
        HeldFor::Share => "share",
        HeldFor::Turn => "turn",
        HeldFor::Probe => "probe",
        HeldFor::Pace => "pace",
    };
    let (kind, group, reason, sake) = match &record.what {
        Decided::Held { group, reason, sake } => {
            ("held", Some(&**group), Some(reason_name(reason)), sake.as_deref())
        }
        Decided::Probed { group } => ("probe", Some(&**group), None, None),
        Decided::Round => ("round", None, None, None),
    };
    Decision {
        decision: kind.into(),
        time_seconds: seconds(record.at.saturating_sub(joined)),
        disk: (*record.disk).into(),
        group: group.map(Into::into),
        seconds: seconds(record.time),
        reason: reason.map(Into::into),
        for_group: sake.map(Into::into),
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e9
}

/// Spells each name as the policy does. A filter that nothing can pass would look like an idle disk.
fn resolve(filter: &mut Filter, policy: &Policy) -> Result<(), Usage> {
    let volumes: Vec<&str> = policy.exports().map(|(name, _)| name).collect();
    let mut groups: Vec<&str> = policy.exports().flat_map(|(_, group)| lineage(group)).collect();
    groups.sort_unstable();
    groups.dedup();
    for (kind, wanted, known) in
        [("volume", &mut filter.volumes, volumes), ("group with volumes", &mut filter.groups, groups)]
    {
        for name in wanted {
            let Some(found) = known.iter().find(|known| composed(known) == composed(name)) else {
                return Err(Usage(format!("no {kind} is named {name:?}; {}", suggest(name, &known))));
            };
            *name = (*found).to_owned();
        }
    }
    Ok(())
}
