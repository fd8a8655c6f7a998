//! The processes of one cgroup: which disk each one's I/O goes to, and when they must wait.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;

use super::Terms;
use crate::hold::Order;
use crate::kernel::Disk;
use crate::tasks::{Family, Host, Meter, Reading, Storage, Throttle, Use, Wait};
use crate::traffic::{Amount, Bound, Flow, Limits, PerFlow, Traffic};

/// A cgroup is followed closely for this long after its last write or hold.
const ACTIVE: Duration = Duration::from_secs(2);
/// It is listed this often meanwhile, for processes whose parents are outside it.
const RELIST: Duration = Duration::from_millis(50);
/// So much of a ceiling can be written at once, which leaves most writers alone.
const CEILING_BURST_SECONDS: f64 = 1.0;
const UNLIMITED_POLL: Duration = Duration::from_millis(50);

/// What a cgroup's processes are held for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// No limit covers the root cgroup.
    All,
    /// On v1 none covers write-back.
    Writes,
    /// On v2 the kernel counts and limits it all, but not where a buffered write is made.
    Dirtying,
    /// The kernel counts nothing, and is not made to. They are never held.
    Uncounted,
}

impl Scope {
    fn covers(self, it: &Use) -> bool {
        !self.has_counters() || it.side == 1 && (self == Scope::Writes || it.tasks.direct.bytes() == 0.0)
    }

    pub fn has_counters(self) -> bool {
        matches!(self, Scope::Writes | Scope::Dirtying)
    }

    fn under(self, terms: &Terms) -> Scope {
        if self == Scope::Writes && !terms.is_counted { Scope::Uncounted } else { self }
    }
}

/// A cgroup's I/O on one disk.
struct Account {
    scope: Scope,
    throttle: Throttle,
    /// `None` while it is not followed closely.
    disk: Option<Disk>,
    /// What the plan has been told of the ledger's total, and of the bytes that passed.
    told: (Amount, f64),
    widened: Limits,
    active_at: Option<Instant>,
}

pub struct Processes {
    pub scope: Scope,
    pub meter: Meter,
    pub due: Option<Instant>,
    /// The CPU time that a look at it takes.
    pub mean_work: Duration,
    /// The disks on which its limits need writing anew.
    pub widened: Vec<DeviceNumber>,
    accounts: BTreeMap<DeviceNumber, Account>,
    counted_at: Instant,
    listed_at: Instant,
}

impl Processes {
    pub fn new(path: &Path, scope: Scope) -> Processes {
        // On v2 a cgroup covers those below it.
        let family = Family::Cgroup { path: path.into(), is_deep: scope == Scope::Uncounted };
        let (meter, now) = (Meter::new(family, false), Instant::now());
        Processes {
            scope,
            meter,
            due: None,
            mean_work: Duration::ZERO,
            widened: Vec::new(),
            accounts: BTreeMap::new(),
            counted_at: now,
            listed_at: now,
        }
    }

    pub fn is_active(&self, now: Instant) -> bool {
        self.accounts.values().any(|account| account.is_active(now))
    }

    /// Its account on a disk, while that is followed closely.
    pub fn throttle(&self, disk: DeviceNumber) -> Option<&Throttle> {
        self.accounts.get(&disk).filter(|it| it.is_active(Instant::now())).map(|it| &it.throttle)
    }

    fn account(
        accounts: &mut BTreeMap<DeviceNumber, Account>,
        disk: DeviceNumber,
        scope: Scope,
    ) -> &mut Account {
        let throttle = || Throttle::new(scope == Scope::Writes);
        let new = || Account {
            scope,
            throttle: throttle(),
            disk: None,
            told: Default::default(),
            widened: Limits::default(),
            active_at: None,
        };
        let account = accounts.entry(disk).or_insert_with(new);
        if account.scope != scope {
            *account = new();
        }
        account
    }

    pub fn expect_writes(&mut self, disk: DeviceNumber) {
        Processes::account(&mut self.accounts, disk, self.scope).active_at = Some(Instant::now());
    }

    pub fn reconcile(&mut self, disk: DeviceNumber, counted: Traffic) -> Traffic {
        if self.scope == Scope::Dirtying {
            return counted;
        }
        let account = Processes::account(&mut self.accounts, disk, self.scope);
        let news = account.throttle.ledger.count_kernel(&counted.amount());
        account.told.0 += news;
        // It may be flushing small writes, and so filling the journal.
        if counted[Flow::Writes] > 0 && !account.throttle.allowance.buckets.is_empty() {
            account.active_at = Some(Instant::now());
        }
        Traffic::from_fn(|flow| news[flow].round() as u64)
    }

    pub fn take_traffic(&mut self) -> impl Iterator<Item = (DeviceNumber, Traffic, u64)> {
        let is_counted = self.scope == Scope::Dirtying;
        let taken = self.accounts.iter_mut().filter(move |_| !is_counted).map(
            |(disk, Account { throttle, told, .. })| {
                let traffic = Traffic::from_fn(|flow| (throttle.ledger.total[flow] - told.0[flow]) as u64);
                told.0 += traffic.amount();
                (
                    *disk,
                    traffic,
                    (throttle.passed_bytes - std::mem::replace(&mut told.1, throttle.passed_bytes)) as u64,
                )
            },
        );
        taken.filter(|(_, traffic, passed)| !traffic.is_empty() || *passed > 0)
    }

    pub fn widen(&self, disk: DeviceNumber, limits: Limits) -> Limits {
        self.accounts
            .get(&disk)
            .filter(|_| self.scope != Scope::Dirtying)
            .map_or(limits, |account| account.throttle.widen(limits))
    }

    /// Reads the processes' counters, and charges them.
    pub fn count<'a>(
        &mut self,
        now: Instant,
        host: &mut Host,
        terms: &dyn Fn(DeviceNumber) -> Option<Terms<'a>>,
        is_search: bool,
        machine_dirty_bytes: Option<f64>,
    ) {
        let seconds = (now - std::mem::replace(&mut self.counted_at, now)).as_secs_f64();
        let is_thorough = is_search || now - self.listed_at > RELIST;
        self.listed_at = if is_thorough { now } else { self.listed_at };
        let own_scope = self.scope;
        let scope_on = |disk| Some((disk, own_scope.under(&terms(disk)?)));
        self.accounts.retain(|disk, account| scope_on(*disk) == Some((*disk, account.scope)));
        let sample = |account: &mut Account| {
            let mut sample = account.disk.as_mut()?.sample().ok()?;
            // It only bounds the guess at its reads, since others' write-back could not be told from its own.
            if account.scope == Scope::Uncounted {
                (sample.traffic[Flow::WriteBytes], sample.traffic[Flow::Writes]) = (0, 0);
            }
            Some(sample)
        };
        let samples: BTreeMap<_, _> =
            self.accounts.iter_mut().map(|(disk, it)| (*disk, sample(it))).collect();
        self.meter.is_eager = self.accounts.values().any(|it| it.throttle.writeout.is_eager());
        let accounts = &mut self.accounts;
        let uses = self.meter.poll(now, host, is_thorough, &mut |file| {
            if let Some((disk, scope)) = file.storage.disk.and_then(scope_on) {
                Processes::account(accounts, disk, scope).throttle.writeout.note(now, file);
            }
        });
        // The kernel counts and limits every other cgroup's reads.
        for it in &uses {
            let placed = self.place(now, it, host).and_then(scope_on);
            let Some((disk, scope)) = placed.filter(|(_, scope)| scope.covers(it)) else { continue };
            let account = Processes::account(&mut self.accounts, disk, scope);
            account.throttle.add(it, self.meter.is_refused(now, it));
            account.active_at = Some(now);
        }
        let mut ownerless_bytes = self.meter.ownerless_bytes.filter(|_| own_scope == Scope::Writes);
        if let Some((disk, scope)) =
            ownerless_bytes.and_then(|_| self.likely_disk(now, host)).and_then(scope_on)
        {
            Processes::account(&mut self.accounts, disk, scope).active_at = Some(now);
        }
        for (&disk, account) in &mut self.accounts {
            let Some(Terms { device, limits, dirtying_rate, ceiling, .. }) = terms(disk) else { continue };
            let scope = account.scope;
            let ceiling = ceiling.map(|per_second| Bound { flows: &[Flow::WriteBytes], per_second });
            account.throttle.rank(dirtying_rate.is_some(), ceiling.is_some());
            let is_followed = account.is_active(now) && scope == Scope::Writes;
            let mut held = if scope == Scope::Dirtying { Limits::default() } else { limits };
            held =
                held.tightest(&PerFlow([None, dirtying_rate.map(|rate| (rate as u64).max(1)), None, None]));
            let mut bounds = Bound::of_limits(&held);
            bounds.retain(|bound| scope == Scope::All || bound.sides()[1]);
            account.throttle.allowance.set(ceiling.as_slice(), CEILING_BURST_SECONDS, &bounds);
            let reading = Reading {
                seconds,
                disk: samples.get(&disk).copied().flatten(),
                ownerless_bytes: ownerless_bytes.take_if(|_| is_followed),
                machine_dirty_bytes,
                has_run: self.meter.has_run,
                ..Reading::default()
            };
            account.throttle.unlinked_bytes =
                self.meter.unlinked_bytes(&|storage| storage.disk == Some(disk));
            account.throttle.enter(now, reading);
            account.throttle.pauses(false);
            if account.throttle.wait().is_some() || account.throttle.is_sending() {
                account.active_at = Some(now);
            }
            // A stream adds little to the journal, and would be blamed for the write-back of those it yields to.
            let is_charged_for_overhead =
                is_followed && !bounds.is_empty() && !account.throttle.is_writing_out_eagerly();
            account.disk = (is_charged_for_overhead || scope == Scope::Uncounted && account.is_active(now))
                .then(|| account.disk.take().or_else(|| Disk::open(device).ok()))
                .flatten();
            let widened = if scope == Scope::Dirtying { limits } else { account.throttle.widen(limits) };
            let widened = if widened == limits { Limits::default() } else { widened };
            if std::mem::replace(&mut account.widened, widened).change_from(&widened) > 2_f64.ln() {
                self.widened.push(disk);
            }
        }
    }

    fn place(&self, now: Instant, it: &Use, host: &Host) -> Option<DeviceNumber> {
        match it.storage {
            Some(storage) => storage.disk,
            // A process of the root cgroup is held only on the evidence of an open file.
            None if self.scope == Scope::All => None,
            None => self.busy_disk(now).or_else(|| host.filesystems.working_disk(it.pid)),
        }
    }

    fn busy_disk(&self, now: Instant) -> Option<DeviceNumber> {
        self.accounts.iter().find(|(_, account)| account.is_active(now)).map(|(disk, _)| *disk)
    }

    /// For children that were never seen.
    fn likely_disk(&self, now: Instant, host: &Host) -> Option<DeviceNumber> {
        self.busy_disk(now).or_else(|| host.filesystems.working_disk(self.meter.losing_parent?))
    }

    pub fn orders(&mut self, now: Instant) -> Vec<Order> {
        let unplaced = self.busy_disk(now).filter(|_| self.scope != Scope::All);
        let wait_on = |storage: Option<Storage>| {
            self.accounts.get(&storage.map_or(unplaced, |storage| storage.disk)?)?.throttle.wait()
        };
        self.meter.orders(now, &|storage| {
            let waits = [0, 1].map(|side| wait_on(storage[side]).filter(|wait| wait.sides[side]));
            let longest = waits.into_iter().flatten().max_by_key(|wait| wait.time)?;
            Some(Wait { sides: waits.map(|wait| wait.is_some()), ..longest })
        })
    }

    /// Sets when it is next looked at: soon enough that it cannot get far ahead, but after `rest` if that can be.
    pub fn plan_poll(&mut self, now: Instant, rest: Duration) {
        let pause = |Account { throttle, .. }: &Account| {
            let wanted =
                if throttle.allowance.buckets.is_empty() { UNLIMITED_POLL } else { throttle.next_poll() };
            wanted.max(rest.min(throttle.longest_rest()))
        };
        self.due = self.accounts.values().filter(|it| it.is_active(now)).map(pause).min().map(|it| now + it);
    }
}

impl Account {
    fn is_active(&self, now: Instant) -> bool {
        self.active_at.is_some_and(|time| now.saturating_duration_since(time) < ACTIVE)
    }
}
