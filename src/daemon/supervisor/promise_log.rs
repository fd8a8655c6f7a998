//! Tells the log when a floor shrinks, a latency target is missed or a share gives way to either, and when that ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use iofair::policy::{Group, Policy};
use iofair::status::{Promise, Status};
use iofair_sched::{GroupSettings, Rates};

use super::view::View;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A promise must hold this long to count as mended, so that one on the edge does not fill the log.
const MENDED_AFTER: Duration = Duration::from_secs(10);

/// Looks a second after each sign of traffic, so an idle daemon never wakes for it.
#[derive(Default)]
pub struct PromiseLog {
    /// `None` while it waits for such a sign.
    next_look: Option<Instant>,
    was_woken: bool,
    /// When each group's promise on each disk was last seen broken.
    broken: BTreeMap<(String, String, Promise), Instant>,
}

impl PromiseLog {
    /// `None` while there is nothing to watch.
    pub fn time_to_next_look(&self, policy: &Policy) -> Option<Duration> {
        let promises =
            |settings: &GroupSettings| settings.latency.is_some() || settings.min != Rates::default();
        let watched = |group: &Group| {
            promises(&group.settings) || group.cgroups.as_ref().is_some_and(|cgroups| promises(&cgroups.each))
        };
        let next_look = self.next_look?;
        (!self.broken.is_empty() || policy.groups.values().any(watched))
            .then(|| next_look.saturating_duration_since(Instant::now()))
    }

    pub fn look(&mut self, view: &View) {
        let now = Instant::now();
        // The kernel carries the traffic of cgroups, so only the agent can tell of it.
        let governs = view.policy.names_cgroups();
        if self.time_to_next_look(&view.policy) == Some(Duration::ZERO) {
            // The status of many cgroups is costly.
            if std::mem::take(&mut self.was_woken) || view.agent.is_busy() || !self.broken.is_empty() {
                self.news(now, &view.status()).iter().for_each(|(level, line)| log::log!(*level, "{line}"));
            }
            self.next_look = None;
        }
        let woken = view.workers.busy.silence();
        self.was_woken |= woken;
        if woken || governs || !self.broken.is_empty() {
            self.next_look.get_or_insert(now + LOOK_INTERVAL);
        }
    }

    fn news(&mut self, now: Instant, status: &Status) -> Vec<(log::Level, String)> {
        let mut news = Vec::new();
        for (name, group) in &status.groups {
            for (disk, here) in &group.disks {
                let broken = here.broken_promises(group).into_iter();
                // A share also dips for a moment whenever a load changes.
                let gives_way = here.treatment.share_gave_way_to.is_some();
                for (promise, words) in broken.filter(|(promise, _)| *promise != Promise::Share || gives_way)
                {
                    if self.broken.insert((name.clone(), disk.clone(), promise), now).is_none() {
                        news.push((
                            log::Level::Warn,
                            format!("group {} on {disk}: {words}", group.title(name)),
                        ));
                    }
                }
            }
        }
        self.broken.retain(|(name, disk, promise), seen| {
            let mended = now - *seen >= MENDED_AFTER;
            if mended {
                let words = match promise {
                    Promise::Floor => "floor is no longer shrunk",
                    Promise::Latency => "latency target is no longer missed",
                    Promise::Share => "share no longer gives way",
                };
                news.push((log::Level::Info, format!("group {name:?} on {disk}: its {words}")));
            }
            !mended
        });
        news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_promise_is_logged_once_and_so_is_its_end() {
        let (mut watch, start) = (PromiseLog::default(), Instant::now());
        let mut log = Vec::new();
        for second in 0..30 {
            let mut status = Status::default();
            let here = status.groups.entry("db".into()).or_default().disks.entry("sda".into()).or_default();
            here.treatment.floor_scale = Some(if [2, 5, 9].contains(&second) { 0.625 } else { 1.0 });
            let news = watch.news(start + Duration::from_secs(second), &status);
            log.extend(news.into_iter().map(|(_, line)| format!("{second}: {line}")));
        }
        let shrunk =
            "2: group \"db\" on sda: its floor has shrunk to 62%, as the disk cannot meet all floors";
        assert_eq!(log, [shrunk, "19: group \"db\" on sda: its floor is no longer shrunk"]);
    }

    #[test]
    fn a_share_is_logged_only_while_it_gives_way() {
        let (mut watch, start) = (PromiseLog::default(), Instant::now());
        let mut look = |second, to: Option<&str>| {
            let mut status = Status::default();
            let here = status.groups.entry("a".into()).or_default().disks.entry("sda".into()).or_default();
            (here.treatment.share_kept, here.treatment.share_gave_way_to) = (Some(false), to.map(Into::into));
            watch.news(start + Duration::from_secs(second), &status).pop().map(|(_, line)| line)
        };
        assert_eq!(look(0, None), None);
        assert_eq!(
            look(1, Some("floor")).unwrap(),
            "group \"a\" on sda: its share gives way to another group's floor"
        );
        assert_eq!(look(11, None).unwrap(), "group \"a\" on sda: its share no longer gives way");
    }
}
