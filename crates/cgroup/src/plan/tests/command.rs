//! The pace of one command that is held whenever the plan says so.

use std::time::Duration;

use iofair_sched::{GroupSettings, Priority};

use super::{assert_near, capped, free, rate};
use crate::plan::{Company, Load, Pace};
use crate::traffic::{Flow, PerFlow, Traffic};

const POLL_SECONDS: f64 = 0.002;

/// The bytes a second of a command that does `each_poll` while it is not held.
fn speed(pace: &mut Pace, each_poll: Traffic, seconds: f64) -> f64 {
    let poll = |_| {
        let traffic = if pace.wait_seconds() > 0.0 { Traffic::default() } else { each_poll };
        pace.charge(POLL_SECONDS, &traffic);
        traffic.bytes()
    };
    (0..(seconds / POLL_SECONDS) as u64).map(poll).sum::<u64>() as f64 / seconds
}

#[test]
fn holding_keeps_a_cap_at_any_request_size() {
    for bytes in [16 << 10, 1 << 20, 8 << 20] {
        let copy = PerFlow([bytes, bytes, 1, 1]);
        assert_near(speed(&mut Pace::new(&capped(4e6), false), copy, 400.0), 4e6, 0.02);
    }
}

#[test]
fn the_tighter_of_bytes_and_requests_holds() {
    let mut settings = capped(4e6);
    settings.max.read.iops = rate(10.0);
    assert_near(speed(&mut Pace::new(&settings, false), PerFlow([4096, 0, 1, 0]), 60.0), 40960.0, 0.02);
    assert_near(speed(&mut Pace::new(&settings, false), PerFlow([0, 65536, 0, 1]), 60.0), 4e6, 0.02);
}

#[test]
fn the_kernel_takes_over_once_a_burst_is_spent() {
    let mut settings: GroupSettings = capped(4e6);
    settings.burst = Duration::from_secs(5);
    let mut pace = Pace::new(&settings, true);
    assert_eq!(pace.limits()[Flow::ReadBytes], None);
    assert!(speed(&mut pace, PerFlow([100_000, 0, 1, 0]), 1.0) > 20e6);
    assert_eq!(pace.limits()[Flow::ReadBytes], Some(4_000_000));
}

#[test]
fn an_idle_command_yields_only_to_somebody_else() {
    let mut settings = free();
    settings.priority = Priority::Idle;
    let (mut pace, mut company) = (Pace::new(&settings, false), Company::default());
    let (own, more) = (PerFlow([4096, 0, 1, 0]), PerFlow([409_600, 0, 100, 0]));
    for (disk, least, most) in [(own, 2e6, 3e6), (more, 2e4, 5e4)] {
        company.update(0.05, &disk, &own, true);
        pace.steer(0.05, &Load::default(), company.is_present());
        assert!((least..most).contains(&speed(&mut pace, own, 10.0)));
    }
}
