//! Changes of the tables, one batch at a time. Those that come meanwhile share the next one, and its flush.
//!
//! The data goes first, then the tables in the order of their [`Commit`]. Until the end, readers see the old state.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use futures::future::join_all;

use super::chain::Chain;
use super::commit::Commit;
use super::map::{Chunk, Source};
use super::tables::Edit;
use crate::backing::waiting::Signal;
use crate::backing::work::{all, scratch};
use crate::backing::{Io, Served, Work};
use crate::memory::{PAGE, Span};
use crate::request::{Failure, Kind};

/// For the clusters that a batch fills, which is also the memory for their old bytes.
const BATCH_BYTES: u64 = 4 << 20;
const MAX_CHANGES: usize = 256;

pub(super) enum Change {
    /// Gives one cluster a place of its own, and writes or zeroes a part of it.
    Fill(Work),
    /// Marks whole clusters of one table as zero, and trims or zeroes their places.
    Clear(Kind, Range<u64>),
    Grow(u64),
}

struct Member {
    change: Change,
    /// The map keeps it meanwhile, so it is never looked up in tables that are ahead of the file.
    chunk: Option<Rc<Chunk>>,
    era: u64,
    io: Io,
    /// False if it was not done, and must be planned again.
    outcome: Cell<Option<Result<bool, Failure>>>,
}

/// Its queue holds pieces of the clients' requests, which the front ends bound.
#[derive(Default)]
pub(super) struct Batches {
    waiting: RefCell<VecDeque<Rc<Member>>>,
    is_running: Cell<bool>,
    ended: Signal,
    /// Kept while one batch follows another.
    memory: RefCell<Option<Span>>,
}

impl Batches {
    /// Whoever finds no batch running runs the next. Returns false if the change must be planned again.
    pub(super) async fn join(
        &self,
        chain: &Chain,
        io: &Io,
        chunk: Option<Rc<Chunk>>,
        change: Change,
    ) -> Result<bool, Failure> {
        let member =
            Rc::new(Member { change, chunk, era: chain.map.era.get(), io: io.lend(), outcome: None.into() });
        self.waiting.borrow_mut().push_back(Rc::clone(&member));
        // Those that came in the same turn get to join.
        yield_once().await;
        loop {
            self.ended.until(|| member.outcome.get().is_some() || !self.is_running.get()).await;
            if let Some(outcome) = member.outcome.get() {
                io.take_back(&member.io);
                return outcome;
            }
            self.is_running.set(true);
            let batch = Batch { chain, io: io.shared(), members: self.gather(chain) };
            batch.run(&self.memory).await;
            self.memory.borrow_mut().take_if(|_| self.waiting.borrow().is_empty());
            self.is_running.set(false);
            self.ended.notify();
        }
    }

    fn gather(&self, chain: &Chain) -> Vec<Rc<Member>> {
        let most = MAX_CHANGES.min((BATCH_BYTES / chain.clusters.bytes) as usize);
        let (mut waiting, mut members) = (self.waiting.borrow_mut(), Vec::<Rc<Member>>::new());
        let mut later = Vec::new();
        while let Some(member) = (members.len() < most).then(|| waiting.pop_front()).flatten() {
            let range = member.range(chain);
            let source = member.chunk.as_ref().map(|chunk| chunk.run(range.clone()).1);
            let is_filled = matches!((&member.change, source), (Change::Fill(_), Some(Source::Own(_))));
            let meets = |other: Range<u64>| other.start < range.end && range.start < other.end;
            if member.io.is_cancelled() {
                member.outcome.set(Some(Err(Failure::Cancelled)));
            } else if member.era != chain.map.era.get() || is_filled {
                member.outcome.set(Some(Ok(false)));
            } else if members.iter().any(|other| meets(other.range(chain))) {
                later.push(member);
            } else {
                members.push(member);
                // The tables would stop here, since its room is freed.
                if source == Some(Source::Compressed(0)) {
                    break;
                }
            }
        }
        later.into_iter().rev().for_each(|member| waiting.push_front(member));
        self.ended.notify();
        members
    }
}

impl Member {
    /// Its clusters.
    fn range(&self, chain: &Chain) -> Range<u64> {
        match &self.change {
            Change::Fill(work) => {
                let start = work.range.start / chain.clusters.bytes * chain.clusters.bytes;
                start..start + chain.clusters.bytes
            }
            Change::Clear(_, range) => range.clone(),
            Change::Grow(_) => 0..u64::MAX,
        }
    }

    fn fail(&self, failure: Failure) {
        self.outcome.set(Some(Err(failure)));
    }
}

/// A cluster's bytes before, in and after a write. `None` stands for zeroes.
type Contents = [(u64, Option<Vec<Span>>); 3];

struct Batch<'a> {
    chain: &'a Chain,
    io: Io,
    members: Vec<Rc<Member>>,
}

impl Batch<'_> {
    /// Gives every member its outcome. Where one has failed by itself, the others try again.
    async fn run(&self, memory: &RefCell<Option<Span>>) {
        let result = self.try_run(memory).await;
        let is_one_to_blame =
            self.members.iter().any(|member| member.outcome.get().is_some_and(|it| it.is_err()));
        for member in self.members.iter().filter(|member| member.outcome.get().is_none()) {
            member.outcome.set(Some(
                result.or_else(|failure| if is_one_to_blame { Ok(0) } else { Err(failure) }).map(|_| false),
            ));
        }
    }

    async fn try_run(&self, memory: &RefCell<Option<Span>>) -> Served {
        let chain = self.chain;
        let reads =
            self.members.iter().enumerate().map(|(index, member)| self.contents(member, index, memory));
        let contents: Vec<_> = join_all(reads).await.into_iter().collect::<Result<_, _>>()?;
        if contents.is_empty() {
            return Ok(0);
        }
        chain.is_editing.set(true);
        let edited = self.edit(contents).await;
        if edited.is_ok() {
            chain.tables.tell(|tables| tables.settle())
        } else {
            chain.forget()
        }
        chain.is_editing.set(false);
        chain.edited.notify();
        edited
    }

    /// Reads what a write leaves of its cluster.
    async fn contents(
        &self,
        member: &Member,
        index: usize,
        memory: &RefCell<Option<Span>>,
    ) -> Result<Contents, Failure> {
        let (Change::Fill(work), Some(chunk)) = (&member.change, &member.chunk) else {
            return Ok(Contents::default());
        };
        let (cluster, io) = (member.range(self.chain), member.io.uncounted());
        let old = async |range: Range<u64>| {
            let len = range.end - range.start;
            if chunk.runs(range.clone()).iter().all(|(_, source)| *source == Source::Zero) {
                return Ok((len, None));
            }
            let all = memory.take().map_or_else(|| scratch(BATCH_BYTES), Ok)?;
            let skip = index as u64 * self.chain.clusters.bytes + range.start - cluster.start;
            let bytes = all.part(skip as usize, len as usize);
            memory.replace(Some(all));
            self.chain.read(&io, Work::transfer(Kind::Read, range.start, bytes.clone())).await?;
            Ok((len, Some(vec![bytes])))
        };
        let (before, after) =
            futures::future::join(old(cluster.start..work.range.start), old(work.range.end..cluster.end))
                .await;
        let new = (work.len(), (work.kind == Kind::Write).then(|| work.memory.clone()));
        before.and_then(|before| Ok([before, new, after?])).inspect_err(|&failure| member.fail(failure))
    }

    async fn edit(&self, contents: Vec<Contents>) -> Served {
        let chain = self.chain;
        let edit = |member: &Rc<Member>| match &member.change {
            Change::Fill(_) => Edit::Allocate(member.range(chain).start),
            Change::Clear(_, range) => Edit::Zero(range.clone()),
            Change::Grow(size) => Edit::Grow(*size),
        };
        let edits: Vec<_> = self.members.iter().map(edit).collect();
        let (places, commit) = chain.tables.call(move |tables| tables.edit(&edits)).await?;
        let members = || self.members.iter().zip(&places);
        let are_blank = self.make_room(places.iter().flatten().copied().collect()).await?;
        let data = members().zip(contents).map(async |((member, place), contents)| {
            let written = match place {
                Some(place) => self.fill(member, *place, contents, are_blank).await,
                None => self.clear(member).await,
            };
            written.inspect_err(|&failure| member.fail(failure))
        });
        all(data).await?;
        self.io.commit(self.write_tables(commit, places.iter().any(Option::is_some))).await?;
        for (member, place) in members() {
            match (&member.change, &member.chunk) {
                (Change::Grow(size), _) => {
                    chain.size.set(*size);
                    chain.forget();
                }
                (_, Some(chunk)) => chunk.set(member.range(chain), place.map_or(Source::Zero, Source::Own)),
                (_, None) => {}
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

    async fn fill(&self, member: &Member, mut place: u64, contents: Contents, is_blank: bool) -> Served {
        let is_needed = |(len, bytes): &(u64, Option<_>)| *len > 0 && (bytes.is_some() || !is_blank);
        let Some((first, last)) =
            contents.iter().position(is_needed).zip(contents.iter().rposition(is_needed))
        else {
            return Ok(0);
        };
        place += contents[..first].iter().map(|(len, _)| len).sum::<u64>();
        let mut work = Work::bare(Kind::Write, place..place);
        for (len, bytes) in contents.into_iter().take(last + 1).skip(first) {
            work.range.end += len;
            work.memory.extend(bytes.unwrap_or_else(|| self.io.zeroes(len)));
        }
        member.io.run(self.chain.top(), work).await
    }

    /// Gives the room of cleared clusters back. The tables hide whatever stays.
    async fn clear(&self, member: &Member) -> Served {
        let (Change::Clear(kind, range), Some(chunk)) = (&member.change, &member.chunk) else { return Ok(0) };
        let runs = chunk.runs(range.clone());
        // Later writes wait for the mark, which may come after its client has gone and must not hide them.
        for (range, source) in &runs {
            if let Source::Own(offset) = source {
                chunk.set(range.clone(), Source::Shared(0, *offset));
            }
        }
        let kind = if *kind == Kind::Trim {
            *kind
        } else {
            Kind::Zero { keep_allocated: kind.keeps_room(), fast: true }
        };
        match all(self.chain.own(runs).map(|own| member.io.run(self.chain.top(), Work::bare(kind, own))))
            .await
        {
            Err(Failure::Unsupported) => Ok(0),
            cleared => cleared,
        }
    }

    async fn write_tables(&self, Commit(stages): Commit, mut needs_flush: bool) -> Served {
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

async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return std::task::Poll::Ready(());
        }
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}
