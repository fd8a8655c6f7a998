//! A worker's images and engine, and the changes to what they serve.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use iofair::os::{cache_folders, runtime};
use iofair_disk::{History, ImageError, Images, Patience};
use iofair_engine::{Disks, Engine, Handover, Layout, Shortfalls, Volume};
use iofair_link::Link;
use serde::{Deserialize, Serialize};

use super::STATS_PATIENCE;
use super::messages::{Change, News, Outcome, Setup};
use super::watchdog::Watchdog;
use crate::daemon::process::Outbox;

/// At its start, a worker may follow one that was killed a moment ago.
const FIRST_PATIENCE: Patience = Patience { locks: Duration::from_secs(2), writes: Duration::from_secs(10) };
const LATER_PATIENCE: Patience = Patience { locks: Duration::ZERO, writes: Duration::from_millis(500) };
/// Clients wait for no longer if a successor is stuck.
const SUCCESSOR_PATIENCE: Duration = Duration::from_secs(5);
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// What goes from a worker to its successor.
#[derive(Serialize, Deserialize)]
struct WorkerState {
    engine: Handover,
    images: Images,
}

pub struct Changes {
    engine: Engine,
    images: Images,
    patience: Patience,
    disks: Arc<Disks>,
    watchdog: Arc<Watchdog>,
    outbox: Outbox<News>,
}

impl Changes {
    pub fn new(disks: Arc<Disks>, watchdog: Arc<Watchdog>, outbox: Outbox<News>) -> Self {
        let engine = Engine::new(Arc::clone(&disks), runtime::folder(), cache_folders::of_user);
        Self { engine, images: Images::default(), patience: FIRST_PATIENCE, disks, watchdog, outbox }
    }

    pub fn run(mut self, queue: &Receiver<Change>) {
        let mut next = None;
        while let Some(change) = next.take().or_else(|| queue.recv().ok()) {
            match change {
                Change::Prepare(setup) => self.apply(&setup, &mut |outbox, prepared| {
                    outbox.send(News::Prepared(prepared));
                    next = queue.recv().ok();
                    matches!(next, Some(Change::Decide(true)))
                }),
                Change::Decide(_) => {}
                Change::Apply(setup) => self.apply(&setup, &mut |_, _| true),
                Change::Regroup(number, groups) => {
                    self.engine.regroup(Arc::unwrap_or_clone(groups));
                    self.outbox.send(News::Done(number, None));
                }
                Change::HandOver(successor) => self.hand_over(&successor),
                Change::TakeOver(predecessor) => self.take_over(&predecessor),
                Change::Stop => {
                    self.outbox.send(News::Learned(self.disks.learned(STATS_PATIENCE)));
                    let flushed = self.engine.shutdown().map_err(|error| error.to_string());
                    self.disks.wait_timer.during(|| self.images = Images::default());
                    self.outbox.send(News::Stopped(flushed));
                    self.exit(0);
                }
            }
        }
    }

    fn apply(&mut self, setup: &Setup, goes_on: &mut dyn FnMut(&Outbox<News>, Prepared) -> bool) {
        let outcome = self.try_apply(setup, goes_on);
        self.outbox.send(News::Done(setup.number, outcome));
    }

    fn try_apply(
        &mut self,
        setup: &Setup,
        goes_on: &mut dyn FnMut(&Outbox<News>, Prepared) -> bool,
    ) -> Option<Outcome> {
        let (wait_timer, plans) =
            (&self.disks.wait_timer, setup.volumes.iter().map(|it| it.plan.clone()).collect());
        let mut opening =
            wait_timer.during(|| self.images.open(plans, self.patience, &|| wait_timer.note_progress()));
        let images = opening.images();
        let volumes = setup.volumes.iter().filter_map(|it| {
            let (name, image) = images.get_key_value(it.plan.spec.name.as_str())?;
            Some(Volume {
                cache_bytes: it.cache_bytes,
                ublk: it.ublk,
                ..Volume::new(*name, &it.group, image.clone())
            })
        });
        let (groups, volumes_elsewhere, number) =
            (setup.groups.to_vec(), setup.volumes_elsewhere, setup.number);
        let change = self.engine.prepare(Layout {
            groups,
            volumes: volumes.collect(),
            snapshots: setup.snapshots.clone(),
            volumes_elsewhere,
            number,
        });
        let (change, mut failures) =
            (change.map_err(|error| error.to_string()), texts(std::mem::take(&mut opening.failures)));
        if !goes_on(&self.outbox, change.as_ref().map(|_| failures.clone()).map_err(String::clone)) {
            wait_timer.during(|| drop((change, opening)));
            return None;
        }
        let change = match change {
            Ok(change) => change,
            Err(error) => {
                let refuse = |it: &super::messages::Volume| {
                    (
                        it.plan.spec.name.clone(),
                        format!("volume {:?} takes no new client, as {error}", it.plan.spec.name),
                    )
                };
                return Some(Outcome {
                    failures: setup.volumes.iter().map(refuse).collect(),
                    ..Outcome::default()
                });
            }
        };
        let mut gone =
            change.removes_any.then(|| self.disks.stats(STATS_PATIENCE)).flatten().unwrap_or_default();
        self.engine.recalled.clone_from(&setup.learned);
        let Shortfalls { failures: more, warnings } = self
            .engine
            .commit(change, &mut |is_wanted| texts(opening.grow(is_wanted, &|| wait_timer.note_progress())));
        failures.extend(more);
        let volumes = self.engine.volumes();
        let served: BTreeMap<_, _> =
            volumes.iter().map(|volume| (volume.name.clone(), volume.image.size)).collect();
        let plans =
            wait_timer.during(|| opening.commit(&History::standard(), &|name| served.get(name).copied()));
        self.watchdog.watch(volumes);
        self.patience = LATER_PATIENCE;
        let disks: BTreeSet<_> = volumes.iter().flat_map(Volume::disks).collect();
        let groups: BTreeSet<_> = setup.groups.iter().map(|group| &group.name).collect();
        gone.iter_mut().for_each(|disk| {
            disk.volumes.clear();
            disk.groups.retain(|name, _| !(disks.contains(disk.name.as_str()) && groups.contains(name)));
        });
        Some(Outcome { served, failures, warnings, plans, gone })
    }

    fn hand_over(&mut self, successor: &Link) {
        let Some(engine) = self.engine.hand_over() else { return drop(successor.send(&None::<WorkerState>)) };
        let state = WorkerState { engine, images: std::mem::take(&mut self.images) };
        let sent =
            successor.set_patience(Some(SUCCESSOR_PATIENCE)).and_then(|()| successor.send(&Some(&state)));
        // Once we take no more messages the successor cannot confirm, and so only one of us ever serves.
        let last_chance =
            |error| successor.refuse_more().and_then(|()| successor.receive()).map_err(|_| error);
        match sent.and_then(|()| successor.receive().or_else(last_chance)) {
            Ok(()) => self.exit(0),
            Err(error) => log::error!("a new worker has not taken over, so the old one carries on: {error}"),
        }
        self.images = state.images;
        if let Err(error) = self.engine.take_over(state.engine, || Ok(())) {
            log::error!("a worker cannot carry on: {error}");
            self.exit(1);
        }
    }

    fn take_over(&mut self, predecessor: &Link) {
        let taken = match predecessor.receive().transpose() {
            // It has died, so this one starts as after any death.
            Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return self.outbox.send(News::TookOver(BTreeSet::new(), Vec::new()));
            }
            None => {
                self.outbox.send(News::Declined);
                self.exit(0);
            }
            Some(received) => received.and_then(|WorkerState { engine, images }| {
                let news = News::TookOver(engine.tickets(), engine.last_stats());
                (self.images, self.patience) = (images, LATER_PATIENCE);
                // A device that does not start is reported with the next setup, which tries it again.
                self.engine.take_over(engine, || predecessor.send(&()).map(|()| self.outbox.send(news)))
            }),
        };
        match taken {
            Ok(_) => self.images.take_over(),
            Err(error) => {
                log::error!("a new worker cannot take over: {error}");
                self.exit(1);
            }
        }
    }

    /// Nothing is dropped, as another process may have it now.
    fn exit(&self, status: i32) -> ! {
        self.outbox.flush(EXIT_PATIENCE);
        std::process::exit(status)
    }
}

type Prepared = Result<BTreeMap<String, String>, String>;

fn texts(errors: BTreeMap<String, ImageError>) -> BTreeMap<String, String> {
    errors.into_iter().map(|(name, error)| (name, error.message)).collect()
}
