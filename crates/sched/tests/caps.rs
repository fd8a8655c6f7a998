//! Caps against a disk that answers at once.
#![cfg(test)]

use std::num::NonZeroU64;

use iofair_sched::{Fair, GroupSettings, Instant, Op, Request, Schedule};

/// Requests a second that a synchronous client gets when every timer is 3 ms late.
fn speed(settings: &GroupSettings, len: u64) -> f64 {
    let (mut fair, mut now, mut requests) = (Fair::new(), Instant::default(), 0);
    let group = fair.add_group(now, None, settings).unwrap();
    while now.as_nanos() < 100_000_000_000 {
        fair.enqueue(now, Request::new(0, group, Op::Write, 0, len)).unwrap();
        let mut left = len;
        while left > 0 {
            if let Some(dispatch) = fair.poll(now) {
                left -= dispatch.parts[0].len;
                let ticket = dispatch.ticket;
                now = Instant::from_nanos(now.as_nanos() + 20_000);
                fair.complete(now, ticket);
            } else {
                now = Instant::from_nanos(fair.next_deadline().unwrap().as_nanos() + 3_000_000);
            }
        }
        requests += 1;
    }
    f64::from(requests) * 1e9 / now.as_nanos() as f64
}

#[test]
fn caps_hold_within_two_percent_despite_late_timers() {
    for len in [512, 4096, 1 << 20, 32 << 20] {
        let mut settings = GroupSettings::default();
        settings.max.total.iops = NonZeroU64::new(10);
        assert!((speed(&settings, len) / 10.0 - 1.0).abs() < 0.02, "{len}");
        settings.max.total.iops = None;
        settings.max.write.bytes_per_second = NonZeroU64::new(2_000_000);
        assert!((speed(&settings, len) * len as f64 / 2e6 - 1.0).abs() < 0.02, "{len}");
    }
}
