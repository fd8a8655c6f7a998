//! Tells the log when a floor shrinks or a latency target is missed, and when that ends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use iofair::snapshot::{Promise, Snapshot};
use iofair_sched::Rates;

use super::Daemon;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A promise must hold this long to count as mended, so that one on the edge does not fill the log.
const MENDED_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watch {
    last_look: Option<Instant>,
    /// When each group's promise on each disk was last seen broken.
    broken: BTreeMap<(String, String, Promise), Instant>,
}

impl Watch {
    /// `None` while there is nothing to watch.
    pub fn time_to_next_look(&self, daemon: &Daemon) -> Option<Duration> {
        let mut settings = daemon.policy().groups.values().map(|group| &group.settings);
        let promises =
            settings.any(|settings| settings.latency.is_some() || settings.min != Rates::default());
        let since = self.last_look.map_or(LOOK_INTERVAL, |last| last.elapsed());
        (promises || !self.broken.is_empty()).then(|| LOOK_INTERVAL.saturating_sub(since))
    }

    pub fn look(&mut self, daemon: &Daemon) {
        if self.time_to_next_look(daemon) == Some(Duration::ZERO) {
            let now = *self.last_look.insert(Instant::now());
            self.news(now, &daemon.snapshot()).iter().for_each(|(level, line)| log::log!(*level, "{line}"));
        }
    }

    fn news(&mut self, now: Instant, snapshot: &Snapshot) -> Vec<(log::Level, String)> {
        let mut news = Vec::new();
        for (name, group) in &snapshot.groups {
            for (disk, here) in &group.disks {
                let broken = here.broken_promises(&group.settings).into_iter();
                for (promise, words) in broken.filter(|(promise, _)| *promise != Promise::Share) {
                    if self.broken.insert((name.clone(), disk.clone(), promise), now).is_none() {
                        news.push((log::Level::Warn, format!("group {name:?} on {disk}: {words}")));
                    }
                }
            }
        }
        self.broken.retain(|(name, disk, promise), seen| {
            let mended = now - *seen >= MENDED_AFTER;
            if mended {
                let words = if *promise == Promise::Floor {
                    "floor is no longer shrunk"
                } else {
                    "latency target is no longer missed"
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
        let (mut watch, start) = (Watch::default(), Instant::now());
        let mut log = Vec::new();
        for second in 0..30 {
            let mut snapshot = Snapshot::default();
            let here = snapshot.groups.entry("db".into()).or_default().disks.entry("sda".into()).or_default();
            here.treatment.floor_scale = Some(if [2, 5, 9].contains(&second) { 0.625 } else { 1.0 });
            let news = watch.news(start + Duration::from_secs(second), &snapshot);
            log.extend(news.into_iter().map(|(_, line)| format!("{second}: {line}")));
        }
        let shrunk =
            "2: group \"db\" on sda: its floor has shrunk to 62%, as the disk cannot meet all floors";
        assert_eq!(log, [shrunk, "19: group \"db\" on sda: its floor is no longer shrunk"]);
    }
}
