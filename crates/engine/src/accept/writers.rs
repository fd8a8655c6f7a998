//! Who writes to one volume, and whether one more may. Times count from the machine's start.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::peer::{Endpoint, Peer};

/// A second writer is refused only after this long, as the first may just have left.
const LEAVING_TIME: Duration = Duration::from_secs(1);
/// The same once the first one's process has ended. The disk may still have its requests.
const DRAINING_TIME: Duration = Duration::from_secs(10);
/// A writer that iofair has cut off keeps its place for this long. QEMU tries again at least every 16 s.
const RETURN_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Admit,
    Wait,
    /// With the rest of a sentence about the volume.
    Refuse(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Writers {
    /// By ticket.
    connected: BTreeMap<u64, Peer>,
    /// Those that were cut off, and may come back.
    expected: Vec<Peer>,
    /// Until when those are expected. `None` until the volume takes clients again.
    expected_until: Option<Duration>,
    /// A second one may come until then, for a move.
    second_until: Option<Duration>,
    /// The volume moves to another daemon with these, so nobody else may have it here.
    leaving_with: Vec<Peer>,
}

impl Writers {
    pub(super) fn judge(&self, peer: &Peer, waited: Duration, now: Duration) -> Verdict {
        let (present, room) = (self.present(), 1 + usize::from(self.takes_second(now)));
        if present.iter().copied().chain(self.expected(now)).any(|it| it.is_same(peer)) {
            return Verdict::Admit;
        }
        if !self.leaving_with.is_empty() && !self.leaving_with.iter().any(|it| it.is_same(peer)) {
            return Verdict::Refuse("is moving to another daemon; connect there".to_owned());
        }
        if present.len() < room {
            return if present.len() + self.expected(now).count() < room {
                Verdict::Admit
            } else {
                Verdict::Wait
            };
        }
        let is_draining = present.iter().any(|it| it.endpoint.has_ended());
        if waited < if is_draining { DRAINING_TIME } else { LEAVING_TIME } {
            return Verdict::Wait;
        }
        let holders = present.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
        let way_out = match peer.endpoint.is_known() {
            true => "end that first, or allow a move with `iofair volume migrate`",
            false => "iofair cannot tell which process this client is, so it may have only one connection",
        };
        Verdict::Refuse(format!("is exclusive, and is held by {holders}; {way_out}"))
    }

    /// Returns another process that writes too, unless a move has allowed that.
    pub(super) fn add(&mut self, id: u64, peer: &Peer, now: Duration) -> Option<Peer> {
        let was_expected = self.expected.extract_if(.., |it| it.is_same(peer)).count() > 0;
        let is_new = !was_expected && !self.connected.values().any(|it| it.is_same(peer));
        // Two connections over loopback are most likely one process's.
        let is_local = |it: &Peer| matches!(it.endpoint, Endpoint::Local { .. });
        let is_other = |it: &&Peer| !(it.endpoint.has_ended() || is_local(it) && is_local(peer));
        let other =
            self.connected.values().chain(self.expected(now)).filter(|_| is_new).find(is_other).cloned();
        self.connected.insert(id, peer.clone());
        other.filter(|_| self.second_until.take().is_none_or(|until| now >= until))
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.connected.remove(&id);
    }

    /// The connection has ended through no wish of the client's.
    pub(super) fn cut_off(&mut self, id: u64, now: Duration) {
        let Some(peer) = self.connected.remove(&id).filter(|it| it.endpoint.is_known()) else { return };
        self.expected = self.expected(now).filter(|it| !it.is_same(&peer)).chain([&peer]).cloned().collect();
        self.expected_until = None;
    }

    /// The same writers, as a daemon sees them that has none of their connections.
    pub(super) fn all_cut_off(mut self, now: Duration) -> Self {
        self.connected.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.cut_off(id, now));
        self
    }

    /// The connection was not cut off after all.
    pub(super) fn restore(&mut self, id: u64, peer: &Peer) {
        self.expected.retain(|it| !it.is_same(peer));
        self.connected.insert(id, peer.clone());
    }

    /// The volume takes clients.
    pub(super) fn on_served(&mut self, now: Duration) {
        if !self.expected.is_empty() {
            self.expected_until.get_or_insert(now + RETURN_TIME);
        }
    }

    /// The volume is kept for nobody.
    pub(super) fn release(&mut self) {
        self.expected.clear();
        self.leaving_with.clear();
    }

    pub(super) fn allow_second(&mut self, until: Option<Duration>) {
        self.second_until = until;
    }

    pub(super) fn takes_second(&self, now: Duration) -> bool {
        self.second_until.is_some_and(|until| now < until)
    }

    pub(super) fn set_leaving(&mut self, is_leaving: bool, now: Duration) {
        if !is_leaving || self.leaving_with.is_empty() {
            let holders = self.present().into_iter().chain(self.expected(now));
            self.leaving_with = holders.filter(|it| is_leaving && it.endpoint.is_known()).cloned().collect();
        }
    }

    pub(super) fn is_held(&self, now: Duration) -> bool {
        !self.connected.is_empty() || self.awaits_return(now)
    }

    pub(super) fn awaits_return(&self, now: Duration) -> bool {
        self.expected(now).next().is_some()
    }

    /// Whether there is nothing to remember.
    pub(super) fn is_blank(&self, now: Duration) -> bool {
        !self.is_held(now) && !self.takes_second(now) && self.leaving_with.is_empty()
    }

    /// One for each process.
    pub(super) fn present(&self) -> Vec<&Peer> {
        let mut present = Vec::<&Peer>::new();
        for peer in self.connected.values() {
            if !present.iter().any(|it| it.is_same(peer)) {
                present.push(peer);
            }
        }
        present
    }

    fn expected(&self, now: Duration) -> impl Iterator<Item = &Peer> {
        let is_due = self.expected_until.is_none_or(|until| now < until);
        self.expected.iter().filter(move |it| is_due && !it.endpoint.has_ended())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;
    const LONG: Duration = Duration::from_secs(25);

    fn peer(number: u8) -> Peer {
        Peer { endpoint: Endpoint::Remote([192, 0, 2, number].into()), ..Peer::default() }
    }

    fn held_by(peer: &Peer) -> Writers {
        let mut writers = Writers::default();
        assert!(writers.add(1, peer, NOW).is_none());
        writers
    }

    fn refusal(writers: &Writers, peer: &Peer, now: Duration) -> String {
        let Verdict::Refuse(why) = writers.judge(peer, LONG, now) else { panic!("not refused") };
        why
    }

    #[test]
    fn a_second_writer_waits_a_moment_and_is_then_told_who_holds_the_volume() {
        let mut writers = held_by(&peer(1));
        assert_eq!([1, 2].map(|it| writers.judge(&peer(it), NOW, NOW)), [Verdict::Admit, Verdict::Wait]);
        assert!(refusal(&writers, &peer(2), NOW).contains("held by a client at 192.0.2.1 over NBD"));
        refusal(&writers, &Peer { certificate: Some(vec!["other".into()]), ..peer(1) }, NOW);
        writers.remove(1);
        assert_eq!(writers.judge(&peer(2), NOW, NOW), Verdict::Admit);
    }

    #[test]
    fn clients_that_cannot_be_told_apart_count_as_two() {
        assert!(refusal(&held_by(&Peer::default()), &Peer::default(), NOW).contains("only one connection"));
    }

    #[test]
    fn a_writer_that_was_cut_off_keeps_its_place_for_a_while_after_the_volume_is_back() {
        let mut writers = held_by(&peer(1)).all_cut_off(NOW);
        writers.on_served(LONG);
        assert_eq!([1, 2].map(|it| writers.judge(&peer(it), LONG, LONG)), [Verdict::Admit, Verdict::Wait]);
        assert_eq!(writers.judge(&peer(2), NOW, LONG + RETURN_TIME), Verdict::Admit);
    }

    #[test]
    fn a_move_lets_in_one_more_once_and_only_until_its_deadline() {
        let mut writers = held_by(&peer(1));
        writers.allow_second(Some(LONG));
        refusal(&writers, &peer(2), LONG);
        assert_eq!(writers.judge(&peer(2), NOW, NOW), Verdict::Admit);
        assert!(writers.add(2, &peer(2), NOW).is_none());
        refusal(&writers, &peer(3), NOW);
        writers.remove(1);
        assert!(refusal(&writers, &peer(1), NOW).contains("192.0.2.2"));
    }

    #[test]
    fn a_volume_that_is_leaving_stays_with_its_writer() {
        let mut writers = held_by(&peer(1));
        writers.set_leaving(true, NOW);
        writers.remove(1);
        assert!(refusal(&writers, &peer(2), NOW).contains("another daemon"));
        assert_eq!(writers.judge(&peer(1), NOW, NOW), Verdict::Admit);
    }
}
