//! Every constant that shapes the scheduler's behaviour. None describes a particular disk.
//!
//! Here and elsewhere, "Test" names what fails without a mechanism, in `crates/sim/tests/promises`.

use crate::units::{DeviceTime, SoloTime, Time, VirtualTime};

/// The planner runs this often, and more rarely with many tenants, so that it stays cheap.
pub const REVIEW: Time = Time::millis(10.0);
pub const REVIEW_PER_TENANT: Time = Time::millis(0.03);
/// The least time, and the fewest commands, from which a rate means anything.
pub const PERIOD: Time = Time::millis(100.0);
pub const PERIOD_COMMANDS: f64 = 32.0;
/// Means of what a tenant wants, of what it is promised each second, and of what the status reports.
pub const DEMAND_SPAN: Time = Time::millis(400.0);
pub const RATE_SPAN: Time = Time::seconds(1.0);
pub const RECENT: Time = Time::seconds(3.0);
/// A tenant that is silent for longer has left.
pub const PRESENT: Time = Time::millis(200.0);
/// The weight of one sample in a running mean, and a change too small to act on.
pub const SMOOTHING: f64 = 0.125;

/// A request counts as this many bytes more than it moves.
pub const REQUEST_UNITS: f64 = 16384.0;
/// This many trimmed or zeroed bytes count as one that is moved.
pub const TRIMMED_PER_UNIT: u64 = 256;
/// With this much out at once, a load can fill most disks.
pub const BULK_UNITS: f64 = 250_000.0;
/// The sequential streams that are followed in one tenant.
pub const STREAMS: usize = 4;
/// A shape is the mean of this many requests, and two that differ by less than this part share a profile.
pub const SHAPE_ARRIVALS: f64 = 128.0;
pub const SHAPE_TOLERANCE: f64 = 0.25;
/// The cost of a command before any has ended. It is high, so that a crowd's first requests cannot flood a slow disk.
pub const FIRST_GUESS: DeviceTime = DeviceTime::millis(1.0);
/// Commands that take this many times their unloaded latency have queued inside the disk.
pub const QUEUEING: f64 = 1.5;
/// A disk is taken to have stored its answered writes after this long.
pub const HIDDEN_WRITES_LAST: Time = Time::millis(500.0);
/// The kinds of load that are told apart, and the samples that are kept of each.
pub const MOST_PROFILES: usize = 64;
pub const PROFILE_SAMPLES: usize = 12;
/// With a larger likely error a speed is hardly known. Age adds all of the speed to its error in this time.
pub const FIRST_DOUBT: f64 = 0.1;
pub const DOUBT_GROWS: Time = Time::seconds(150.0);
/// A sample that is off by this factor was disturbed, or the disk has changed.
pub const SURPRISE: f64 = 1.5;

/// A speed that is known this well is not probed.
pub const ACCURACY: f64 = 0.03;
/// A probe needs this many commands. It is long enough to outlast a timer's jitter, and too short to be a stall.
pub const PROBE_COMMANDS: u32 = 8;
pub const SHORTEST_PROBE: Time = Time::millis(5.0);
pub const LONGEST_PROBE: Time = Time::millis(25.0);
/// The part of the time that probes may take in the long run, and how much of it they can save up.
pub const PROBE_PART: f64 = 0.02;
pub const PROBE_CREDIT: Time = Time::seconds(2.0);

/// How far a tenant may lag, and then catch up.
pub const SLACK: VirtualTime = VirtualTime::millis(10.0);
/// A tenant sends this much at once, so that its replies share system calls.
pub const BATCH: SoloTime = SoloTime::millis(0.1);
/// A command that stays in the disk stops the others for no longer.
pub const LONGEST_HOLD: Time = Time::millis(30.0);
/// How long a client's next request is awaited.
pub const PATIENCE: Time = Time::millis(4.0);
/// A tenant keeps this many times its due before others get leeway, and more if its requests are large.
/// Test: the total of the lab's `cloud` seq-rand.
pub const SHARE_MARGIN: f64 = 1.04;
pub const BULK_MARGIN: f64 = 1.5;
/// Each time this much surplus adds one to the root of its leeway, up to four times. Twice that can be saved.
pub const LEEWAY_SCALE: Time = Time::millis(80.0);
/// The part of its weight's share that a tenant keeps whatever the others are promised.
pub const LIFELINE: f64 = 0.02;
/// With this part of a promise, it counts as kept.
pub const KEPT: f64 = 0.9;

/// The part of the disk that changes of tenant may cost.
pub const SWITCHING_LOSS: f64 = 0.02;
/// The shortfall, summed over periods, that ends mixing. One bad period is not enough.
pub const TOLERANCE: f64 = 0.3;
/// What a rotating disk takes to move. Less than half of it is not a seek.
pub const SEEK: Time = Time::millis(5.5);
/// The wait that turns may cause on any disk, and on one that seeks.
pub const UNNOTICED_WAIT: Time = Time::millis(40.0);
pub const LONGEST_WAIT: Time = Time::millis(560.0);
/// Any span of this length should hold equally many turns of each tenant.
pub const BEAT: Time = Time::seconds(5.0);
/// Mixing is tried again, and soft caps are lifted, at least this often.
pub const LONGEST_SPELL: Time = Time::seconds(60.0);

/// The disk is full with this much work, and this many commands. They bound a newcomer's wait. Test: all targets.
pub const WINDOW: DeviceTime = DeviceTime::millis(20.0);
pub const WINDOW_COMMANDS: u32 = 4;
/// Smaller pieces cost most disks more than they save.
pub const SMALLEST_PIECE: u64 = 128 << 10;
/// A piece is doubled if that raises its cost by less than this factor. Test: a volume that charges small pieces.
pub const THRIFT: f64 = 1.25;
/// Within a tenant, reads get this many times what writes get while both wait.
pub const READ_PREFERENCE: f64 = 3.0;

/// The lateness that a smooth cap makes good. More would break it in the next second.
pub const CAP_CREDIT: Time = Time::millis(15.0);
/// For how long soft caps are lifted, so that the disk's capacity shows.
pub const LIFT: Time = Time::millis(1500.0);
/// A floor is aimed this far above, so that it holds in every second. Feedback adds up to this many times its need.
pub const FLOOR_MARGIN: f64 = 1.06;
pub const MOST_BOOST: f64 = 3.0;
/// The range of the pace. The top is above 1, because device times are estimates.
pub const SLOWEST_PACE: f64 = 0.25;
pub const FREE_PACE: f64 = 1.3;
/// A late request cuts the pace by this part. In balance, that part of the requests are late.
pub const PACE_CUT: f64 = 0.14;
pub const LATE_PART: f64 = 0.002;
/// The part of a request's time, and of a latency target, that is left for the way to the scheduler and back.
pub const WAY: f64 = 0.08;
/// The lateness of a timer that a pace makes good.
pub const PACE_CREDIT: Time = Time::millis(0.5);
