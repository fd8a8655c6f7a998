//! When to ask a source that tells only what it is asked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::shared::SourceHandle;
use crate::{Key, Owner};

/// A name that is not found is asked for again after this long, and then ever more seldom.
const FIRST_RETRY: Duration = Duration::from_millis(50);
/// A source that has failed is tried this often, so that what it starts when it is back is governed within a second.
const RECONNECT: Duration = Duration::from_millis(500);
/// Names can be changed, so all are asked for again: within these bounds, and for this part of the time.
const REFRESH: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(600));
const REST_PER_REFRESH: u32 = 300;

pub type Answer = Result<Vec<(Key, Owner)>, String>;

pub trait Source {
    fn knows(&self, key: &Key) -> bool;

    /// With no keys it gives all that are running. It may give more than it is asked for.
    fn ask(&self, keys: &[Key]) -> Answer;

    /// Finds a fault while there is nothing to ask.
    fn check(&self) -> Answer {
        self.ask(&[])
    }

    /// Whether its faults are worth telling.
    fn is_expected(&self, _has_keys: bool) -> bool {
        true
    }
}

/// Returns when the directory has gone. The faults of one that `is_needed` are told before it has ever answered.
pub fn poll(handle: &SourceHandle, source: &impl Source, mut is_needed: bool) {
    // When each key without a name is asked for next, and the pause before that.
    let mut missing = BTreeMap::<Key, (Instant, Duration)>::new();
    let (mut wanted, mut refresh_at, mut pause) = (Arc::default(), Instant::now(), Duration::ZERO);
    while let Some(now_wanted) = handle.wanted(&wanted, pause) {
        wanted = now_wanted;
        let (now, known) = (Instant::now(), handle.directory());
        let ours = || wanted.iter().filter(|key| source.knows(key));
        let timed = |key: &Key| (key.clone(), missing.get(key).copied().unwrap_or((now, FIRST_RETRY / 2)));
        missing = ours().filter(|key| !known.owners.contains_key(key)).map(timed).collect();
        drop(known);
        let due: Vec<_> =
            missing.iter().filter(|(_, (at, _))| *at <= now).map(|(key, _)| key.clone()).collect();
        let is_refresh = due.is_empty() && now >= refresh_at;
        let answer = match ours().next() {
            Some(_) if is_refresh || !due.is_empty() => Some(source.ask(&due)),
            None if is_refresh && is_needed => Some(source.check()),
            _ => None,
        };
        let has_failed = answer.as_ref().is_some_and(Result::is_err);
        for (at, retry) in missing.values_mut().filter(|(at, _)| *at <= now) {
            *retry = if has_failed { RECONNECT } else { (*retry * 2).min(REFRESH.1) };
            *at = Instant::now() + *retry;
        }
        if is_refresh {
            let rest = if has_failed { Duration::ZERO } else { now.elapsed() * REST_PER_REFRESH };
            refresh_at = Instant::now() + rest.clamp(REFRESH.0, REFRESH.1);
        }
        if let Some(answer) = answer {
            is_needed |= !has_failed;
            let is_told = is_needed && source.is_expected(ours().next().is_some());
            handle.tell(is_told.then(|| answer.as_ref().err().cloned()));
            handle.enter(answer.into_iter().flatten());
        }
        let next = missing.values().map(|(at, _)| *at).fold(refresh_at, Instant::min);
        pause = next.saturating_duration_since(Instant::now());
    }
}
