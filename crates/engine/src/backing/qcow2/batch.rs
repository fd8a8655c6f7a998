//! Changes of the tables, one batch at a time. Those that come meanwhile share the next one, and its flush.
//!
//! The data goes first, then the tables in the order of their [`Commit`]. Until the end, readers see the old state.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::chain::BackingChain;
use super::commit::Commit;
use super::map::{Chunk, Source};
use super::tables::TableEdit;
use crate::backing::waiting::{Condition, let_others_run};
use crate::backing::work::all;
use crate::backing::{Io, TaskResult, Work};
use crate::memory::{PAGE, Span};
use crate::request::{Failure, Kind};

/// A batch takes changes until they cover this much.
const BATCH_BYTES: u64 = 16 << 20;
const MAX_CHANGES: usize = 256;

/// A cluster's bytes before, in and after a write, each with their number. `None` stands for zeroes.
pub(super) type Contents = [(u64, Option<Vec<Span>>); 3];

/// The map keeps a chunk that a change has, so it is never looked up in tables that are ahead of the file.
pub(super) enum TableChange {
    /// Gives one cluster a place of its own.
    Fill(Rc<Chunk>, Range<u64>, Contents),
    /// Marks whole clusters of one table as zero, and trims or zeroes their places.
    Clear(Rc<Chunk>, Range<u64>, Kind),
    Grow(u64),
    SetSize(u64),
}

struct Member {
    change: TableChange,
    io: Io,
    /// False if it was not done, and must be planned again.
    outcome: Cell<Option<Result<bool, Failure>>>,
}

/// Its queue holds pieces of the clients' requests, which the front ends bound. No two have the same cluster.
#[derive(Default)]
pub(super) struct Batches {
    waiting: RefCell<VecDeque<Rc<Member>>>,
    is_running: Cell<bool>,
    ended: Condition,
}

impl Batches {
    /// Whoever finds no batch running runs the next. Returns false if the change must be planned again.
    pub(super) async fn join(
        &self,
        chain: &BackingChain,
        io: &Io,
        change: TableChange,
    ) -> Result<bool, Failure> {
        let member = Rc::new(Member { change, io: io.lend(), outcome: None.into() });
        self.waiting.borrow_mut().push_back(Rc::clone(&member));
        let_others_run().await;
        loop {
            self.ended.until(|| member.outcome.get().is_some() || !self.is_running.get()).await;
            if let Some(outcome) = member.outcome.get() {
                io.take_back(&member.io);
                return outcome;
            }
            self.is_running.set(true);
            let left = Batch { chain, io: io.shared(), members: self.gather(chain) }.run().await;
            left.into_iter().rev().for_each(|member| self.waiting.borrow_mut().push_front(member));
            self.is_running.set(false);
            self.ended.notify();
        }
    }

    fn gather(&self, chain: &BackingChain) -> Vec<Rc<Member>> {
        let most = MAX_CHANGES.min((BATCH_BYTES / chain.clusters.bytes) as usize);
        let (mut waiting, mut members) = (self.waiting.borrow_mut(), Vec::new());
        while let Some(member) = (members.len() < most).then(|| waiting.pop_front()).flatten() {
            match &member.change {
                _ if member.io.is_cancelled() => member.outcome.set(Some(Err(Failure::Cancelled))),
                TableChange::Fill(chunk, ..) | TableChange::Clear(chunk, ..) if !chain.map.has(chunk) => {
                    member.outcome.set(Some(Ok(false)));
                }
                _ => members.push(member),
            }
        }
        self.ended.notify();
        members
    }
}

struct Batch<'a> {
    chain: &'a BackingChain,
    io: Io,
    members: Vec<Rc<Member>>,
}

impl Batch<'_> {
    /// Returns the members that have no outcome: the tables had no room for them, or another has failed by itself.
    async fn run(mut self) -> Vec<Rc<Member>> {
        let chain = self.chain;
        if self.members.is_empty() {
            return self.members;
        }
        chain.is_editing.set(true);
        let edited = self.edit().await;
        if edited.is_ok() {
            chain.tables.tell(|tables| tables.settle())
        } else {
            chain.forget()
        }
        chain.is_editing.set(false);
        chain.edited.notify();
        if let Some(failure) =
            edited.err().filter(|_| self.members.iter().all(|it| it.outcome.get().is_none()))
        {
            self.members.iter().for_each(|member| member.outcome.set(Some(Err(failure))));
        }
        self.members.retain(|member| member.outcome.get().is_none());
        self.members
    }

    async fn edit(&self) -> TaskResult {
        let chain = self.chain;
        let edit = |member: &Rc<Member>| match &member.change {
            TableChange::Fill(_, cluster, _) => TableEdit::Allocate(cluster.start),
            TableChange::Clear(_, range, _) => TableEdit::Zero(range.clone()),
            TableChange::Grow(size) => TableEdit::Grow(*size),
            TableChange::SetSize(size) => TableEdit::SetSize(*size),
        };
        let edits: Vec<_> = self.members.iter().map(edit).collect();
        let (places, commit) = chain.tables.call(move |tables| tables.edit(&edits)).await?;
        let members = || self.members.iter().zip(&places);
        let are_blank = self.make_room(places.iter().flatten().copied().collect()).await?;
        let data = members().map(async |(member, place)| {
            let written = match (&member.change, place) {
                (TableChange::Fill(.., contents), Some(place)) => {
                    self.fill(&member.io, *place, contents, are_blank).await
                }
                (TableChange::Clear(chunk, range, kind), _) => {
                    self.clear(&member.io, chunk, range.clone(), *kind).await
                }
                _ => Ok(0),
            };
            written.inspect_err(|&failure| member.outcome.set(Some(Err(failure))))
        });
        all(data).await?;
        self.io.commit(self.write_tables(commit, places.iter().any(Option::is_some))).await?;
        for (member, place) in members() {
            match &member.change {
                TableChange::Fill(chunk, range, _) | TableChange::Clear(chunk, range, _) => {
                    chunk.set(range.clone(), place.map_or(Source::Zero, Source::Own));
                }
                TableChange::Grow(size) => {
                    chain.size.set(*size);
                    chain.map.clear();
                }
                TableChange::SetSize(_) => {}
            }
            member.outcome.set(Some(Ok(true)));
        }
        Ok(0)
    }

    /// Has the filesystem allocate the new clusters as zeroes, if it can. Then only the rest needs writing.
    async fn make_room(&self, mut places: Vec<u64>) -> Result<bool, Failure> {
        let (unit, kind) = (self.chain.clusters.bytes, Kind::Zero { keep_allocated: true, fast: true });
        if unit < PAGE as u64 {
            return Ok(false);
        }
        places.sort_unstable();
        let runs =
            places.chunk_by(|one, next| one + unit == *next).map(|run| run[0]..run[run.len() - 1] + unit);
        match all(runs.map(|run| self.io.run(self.chain.top(), Work::bare(kind, run)))).await {
            Err(Failure::Unsupported) => Ok(false),
            zeroed => zeroed.map(|_| true),
        }
    }

    async fn fill(&self, io: &Io, mut place: u64, contents: &Contents, is_blank: bool) -> TaskResult {
        let is_needed = |(len, bytes): &(u64, Option<_>)| *len > 0 && (bytes.is_some() || !is_blank);
        let Some((first, last)) =
            contents.iter().position(is_needed).zip(contents.iter().rposition(is_needed))
        else {
            return Ok(0);
        };
        place += contents[..first].iter().map(|(len, _)| len).sum::<u64>();
        let mut work = Work::bare(Kind::Write, place..place);
        for (len, bytes) in &contents[first..=last] {
            work.range.end += len;
            work.memory.extend(bytes.clone().unwrap_or_else(|| io.zeroes(*len)));
        }
        io.run(self.chain.top(), work).await
    }

    /// Gives the room of cleared clusters back. The tables hide whatever stays.
    async fn clear(&self, io: &Io, chunk: &Chunk, range: Range<u64>, kind: Kind) -> TaskResult {
        let runs = chunk.runs(range);
        // Later writes wait for the mark, which may come after its client has gone and must not hide them.
        for (range, source) in &runs {
            if let Source::Own(offset) = source {
                chunk.set(range.clone(), Source::Shared(0, *offset));
            }
        }
        let kind = if kind == Kind::Trim {
            kind
        } else {
            Kind::Zero { keep_allocated: kind.keeps_room(), fast: true }
        };
        match all(self.chain.own(runs).map(|own| io.run(self.chain.top(), Work::bare(kind, own)))).await {
            Err(Failure::Unsupported) => Ok(0),
            cleared => cleared,
        }
    }

    async fn write_tables(&self, Commit(stages): Commit, mut needs_flush: bool) -> TaskResult {
        for (index, stage) in stages.into_iter().enumerate().filter(|(_, stage)| !stage.is_empty()) {
            if index > 0 && needs_flush {
                self.io.run(self.chain.top(), Work::flush()).await?;
            }
            all(stage.into_iter().map(|write| self.io.run(self.chain.top(), write))).await?;
            needs_flush = true;
        }
        Ok(0)
    }
}
