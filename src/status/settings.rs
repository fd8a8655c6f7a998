//! A group's settings as JSON shows them.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use crate::policy::GroupKey;

/// A group's settings in JSON, for `check` and `stat` alike.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub weight: u32,
    pub max: Rate,
    pub read_max: Rate,
    pub write_max: Rate,
    pub burst_seconds: f64,
    pub burst_max: Rate,
    /// From 0 to 1.
    pub watermark: f64,
    pub min: Rate,
    pub read_min: Rate,
    pub write_min: Rate,
    pub latency_target_seconds: Option<f64>,
    pub priority: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rate {
    pub bytes_per_second: Option<NonZeroU64>,
    pub iops: Option<NonZeroU64>,
}

impl From<&GroupSettings> for Settings {
    fn from(settings: &GroupSettings) -> Self {
        let rate =
            |rate: iofair_sched::Rate| Rate { bytes_per_second: rate.bytes_per_second, iops: rate.iops };
        Self {
            weight: settings.weight,
            max: rate(settings.max.total),
            read_max: rate(settings.max.read),
            write_max: rate(settings.max.write),
            burst_seconds: settings.burst.as_secs_f64(),
            burst_max: rate(settings.burst_max),
            watermark: settings.watermark,
            min: rate(settings.min.total),
            read_min: rate(settings.min.read),
            write_min: rate(settings.min.write),
            latency_target_seconds: settings.latency.map(|target| target.as_secs_f64()),
            priority: GroupKey::Priority.show(settings).pop().unwrap_or_else(|| "best-effort".to_owned()),
        }
    }
}

/// As `iofair set` would take them.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = GroupSettings::from(self);
        let all = GroupKey::ALL.into_iter().map(|key| (key.name(), key.show(&settings).join(",")));
        let set = all.filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}={value}"));
        f.write_str(&set.collect::<Vec<_>>().join(" "))
    }
}

impl From<&Settings> for GroupSettings {
    fn from(json: &Settings) -> Self {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let mut settings = Self::default();
        for (rate, json) in [
            (&mut settings.max.total, json.max),
            (&mut settings.max.read, json.read_max),
            (&mut settings.max.write, json.write_max),
            (&mut settings.burst_max, json.burst_max),
            (&mut settings.min.total, json.min),
            (&mut settings.min.read, json.read_min),
            (&mut settings.min.write, json.write_min),
        ] {
            (rate.bytes_per_second, rate.iops) = (json.bytes_per_second, json.iops);
        }
        (settings.weight, settings.watermark) = (json.weight, json.watermark);
        (settings.burst, settings.latency) =
            (time(json.burst_seconds), json.latency_target_seconds.map(time));
        // A class that only a newer daemon knows is left at the default.
        let _ = GroupKey::Priority.apply(&mut settings, &[&json.priority]);
        settings
    }
}
