//! What a modelled disk is like.

/// A disk made of one link and some lanes (flash dies, or a single head), as in `lab/slowdisk.c`.
///
/// The fields up to `metered` are that program's settings. The rest go beyond it, and are off by default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceModel {
    /// Scales seek distances. Offsets beyond it are served too.
    pub size_mib: f64,
    /// Stretches every time by this factor.
    pub slow: f64,
    pub lanes: usize,
    /// Lane time to read a stripe of 32 KiB.
    pub read_us: f64,
    /// Lane time to write a stripe.
    pub write_us: f64,
    /// Link time for each command.
    pub command_us: f64,
    pub link_mbps: f64,
    /// A write is answered once the lanes lag by no more than this.
    pub cache_us: f64,
    /// Above 0: a rotating disk with this mean access time.
    pub seek_us: f64,
    /// The link charges the larger of its two terms, not their sum.
    pub metered: bool,
    /// A rotating disk serves first the waiting read that it can reach soonest.
    pub reorders: bool,
    /// Lane times vary at random by up to this part.
    pub noise: f64,
    pub stalls: Option<Stalls>,
    pub credits: Option<Credits>,
    pub favours: Option<Favour>,
    pub freezes: Option<Freezes>,
}

/// Which waiting command an unfair disk gives its link to. It passes over none for longer than 100 ms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Favour {
    Reads,
    Large,
    LowOffsets,
}

/// The host of a virtual disk stops it now and then, whatever it is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Freezes {
    pub every_seconds: f64,
    pub length_seconds: f64,
}

/// Garbage collection: now and then, writing stops every lane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stalls {
    /// The mean amount written between two stalls.
    pub every_mib: f64,
    pub length_us: f64,
}

/// Burst credits: the link runs at its full speed only while they last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Credits {
    /// How long a full balance keeps the link at full speed, without new credits.
    pub seconds: f64,
    /// The part of the full speed at which credits are earned, and so the speed without them.
    pub baseline: f64,
    /// Without credits, the link waits for the next multiple of this, as behind a token bucket with a timer.
    pub refill_seconds: f64,
}

/// A few measurements of a real disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    /// With large sequential requests, several at once.
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    /// With random 4 KiB reads, many at once.
    pub read_iops: f64,
    /// The mean for random 4 KiB reads, one at a time.
    pub read_latency_seconds: f64,
    /// The same for sequential ones.
    pub sequential_latency_seconds: f64,
}

pub(crate) const STRIPE_BYTES: u64 = 32 << 10;

impl DeviceModel {
    /// What [`named`](Self::named) accepts.
    pub const NAMES: [&str; 5] = ["sata-ssd", "nvme", "hdd", "hdd-ncq", "cloud"];

    /// The SSD of Valente's 2018 article: the lab's `ssd` at full speed.
    pub const SATA_SSD: Self = Self {
        size_mib: 4096.0,
        slow: 1.0,
        lanes: 8,
        read_us: 153.0,
        write_us: 650.0,
        command_us: 17.0,
        link_mbps: 530.0,
        cache_us: 5000.0,
        seek_us: 0.0,
        metered: false,
        reorders: false,
        noise: 0.0,
        stalls: None,
        credits: None,
        favours: None,
        freezes: None,
    };

    /// The lab's `ssd`.
    pub const SLOW_SSD: Self = Self { slow: 10.0, ..Self::SATA_SSD };

    pub const NVME: Self = Self {
        lanes: 64,
        read_us: 75.0,
        write_us: 1000.0,
        command_us: 1.2,
        link_mbps: 3400.0,
        cache_us: 4000.0,
        noise: 0.2,
        stalls: Some(Stalls { every_mib: 512.0, length_us: 4000.0 }),
        ..Self::SATA_SSD
    };

    /// The lab's `hdd`, which serves commands in the order of their arrival.
    pub const HDD: Self = Self {
        lanes: 1,
        seek_us: 8000.0,
        read_us: 220.0,
        write_us: 220.0,
        command_us: 20.0,
        link_mbps: 550.0,
        cache_us: 40_000.0,
        ..Self::SATA_SSD
    };

    /// The lab's `cloud`: a metered volume of 1,500 IOPS.
    pub const CLOUD: Self = Self {
        slow: 2.0,
        metered: true,
        lanes: 256,
        read_us: 600.0,
        write_us: 900.0,
        command_us: 333.0,
        link_mbps: 125.0,
        cache_us: 0.0,
        ..Self::SATA_SSD
    };

    pub fn named(name: &str) -> Option<Self> {
        let reordering = Self { reorders: true, ..Self::HDD };
        let models = [Self::SATA_SSD, Self::NVME, Self::HDD, reordering, Self::CLOUD];
        Self::NAMES.iter().position(|&known| known == name).map(|index| models[index])
    }

    /// A model that gives about these figures. `None` unless all are positive and finite.
    pub fn fitted(figures: Figures) -> Option<Self> {
        let Figures {
            read_bytes_per_second, write_bytes_per_second, read_iops, read_latency_seconds, ..
        } = figures;
        let all = [read_bytes_per_second, write_bytes_per_second, read_iops, read_latency_seconds];
        if !all
            .iter()
            .chain([&figures.sequential_latency_seconds])
            .all(|figure| figure.is_finite() && *figure > 0.0)
        {
            return None;
        }
        let stripe_us = |bytes_per_second: f64| STRIPE_BYTES as f64 / bytes_per_second * 1e6;
        let (read_us, write_us) = (stripe_us(read_bytes_per_second), stripe_us(write_bytes_per_second));
        let (latency_us, request_us) = (read_latency_seconds * 1e6, 1e6 / read_iops);
        // Slow, with little to gain from depth, yet quick when sequential: it seeks.
        let sequential_us = figures.sequential_latency_seconds * 1e6;
        if latency_us > 2000.0 && latency_us < 4.0 * request_us && latency_us > 4.0 * sequential_us {
            let link_mbps = 4e-6 * read_bytes_per_second.max(write_bytes_per_second);
            let reorders = latency_us > 1.3 * request_us;
            return Some(Self { seek_us: latency_us, read_us, write_us, link_mbps, reorders, ..Self::HDD });
        }
        // The link sets both read speeds, and there are lanes enough to keep it busy.
        let command_us = request_us.max(read_us / 8.0);
        let lane_us = (latency_us - command_us).max(latency_us / 100.0);
        let lanes = (4.0 * lane_us / command_us.min(read_us)).ceil().clamp(1.0, 256.0);
        Some(Self {
            lanes: lanes as usize,
            read_us: lane_us,
            write_us: write_us * lanes,
            command_us,
            link_mbps: read_bytes_per_second / 1e6,
            cache_us: write_us * lanes,
            metered: true,
            ..Self::SATA_SSD
        })
    }
}
