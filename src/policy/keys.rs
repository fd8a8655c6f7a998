//! The keys that set a group's promises: the same in a policy file, in `set` and as flags.

use std::num::NonZeroU64;

use iofair_sched::{GroupSettings, Priority, Rate};
use serde::{Deserialize, Serialize};

use crate::text::{keyword, suggest};
use crate::units::{self, Speed, ValueError};

const PRIORITIES: [(&str, Priority); 3] =
    [("realtime", Priority::Realtime), ("best-effort", Priority::BestEffort), ("idle", Priority::Idle)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GroupKey {
    Weight,
    Max,
    ReadMax,
    WriteMax,
    Burst,
    BurstMax,
    Watermark,
    Min,
    ReadMin,
    WriteMin,
    Latency,
    Priority,
}

impl GroupKey {
    pub const ALL: [Self; 12] = [
        Self::Weight,
        Self::Max,
        Self::ReadMax,
        Self::WriteMax,
        Self::Burst,
        Self::BurstMax,
        Self::Watermark,
        Self::Min,
        Self::ReadMin,
        Self::WriteMin,
        Self::Latency,
        Self::Priority,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Weight => "weight",
            Self::Max => "max",
            Self::ReadMax => "read-max",
            Self::WriteMax => "write-max",
            Self::Burst => "burst",
            Self::BurstMax => "burst-max",
            Self::Watermark => "watermark",
            Self::Min => "min",
            Self::ReadMin => "read-min",
            Self::WriteMin => "write-min",
            Self::Latency => "latency",
            Self::Priority => "priority",
        }
    }

    /// Finds a key, in any letter case and with `_` for `-`.
    pub fn find(typed: &str) -> Option<Self> {
        let typed = keyword(typed);
        Self::ALL.into_iter().find(|key| key.name() == typed)
    }

    /// Replaces this key's setting. No values mean the default.
    ///
    /// A cap or floor takes a rate in bytes and one in IOPS, as two values or joined by a comma.
    pub fn apply(self, settings: &mut GroupSettings, values: &[impl AsRef<str>]) -> Result<(), ValueError> {
        let values: Vec<&str> = values.iter().map(AsRef::as_ref).collect();
        let default = GroupSettings::default();
        let only = || match values[..] {
            [] => Ok(None),
            [value] => Ok(Some(value)),
            _ => Err(ValueError(format!("takes one value, not {values:?}"))),
        };
        match self {
            Self::Weight => settings.weight = only()?.map_or(Ok(default.weight), parse_weight)?,
            Self::Max => settings.max.total = parse_rate(&values, parse_cap)?,
            Self::ReadMax => settings.max.read = parse_rate(&values, parse_cap)?,
            Self::WriteMax => settings.max.write = parse_rate(&values, parse_cap)?,
            Self::Burst => settings.burst = only()?.map_or(Ok(default.burst), units::parse_time)?,
            Self::BurstMax => settings.burst_max = parse_rate(&values, parse_cap)?,
            Self::Watermark => settings.watermark = only()?.map_or(Ok(0.0), units::parse_percent)?,
            Self::Min => settings.min.total = parse_rate(&values, parse_floor)?,
            Self::ReadMin => settings.min.read = parse_rate(&values, parse_floor)?,
            Self::WriteMin => settings.min.write = parse_rate(&values, parse_floor)?,
            Self::Latency => settings.latency = only()?.map_or(Ok(None), parse_latency)?,
            Self::Priority => settings.priority = only()?.map_or(Ok(default.priority), parse_priority)?,
        }
        Ok(())
    }

    /// Restores this key's default.
    pub fn clear(self, settings: &mut GroupSettings) {
        // Only values can be refused, and there are none.
        let _ = self.apply(settings, &[""; 0]);
    }

    pub fn copy(self, from: &GroupSettings, to: &mut GroupSettings) {
        // What is shown can always be applied.
        let _ = self.apply(to, &self.show(from));
    }

    /// The value that spells out this key's default.
    pub(super) fn default_word(self) -> &'static str {
        match self {
            Self::Weight => "100",
            Self::Max | Self::ReadMax | Self::WriteMax | Self::BurstMax => "unlimited",
            Self::Burst => "0s",
            Self::Watermark => "0%",
            Self::Min | Self::ReadMin | Self::WriteMin | Self::Latency => "none",
            Self::Priority => "best-effort",
        }
    }

    /// The rate that this key sets, if it is a cap or a floor.
    pub fn rate(self, settings: &GroupSettings) -> Option<Rate> {
        match self {
            Self::Max => Some(settings.max.total),
            Self::ReadMax => Some(settings.max.read),
            Self::WriteMax => Some(settings.max.write),
            Self::BurstMax => Some(settings.burst_max),
            Self::Min => Some(settings.min.total),
            Self::ReadMin => Some(settings.min.read),
            Self::WriteMin => Some(settings.min.write),
            _ => None,
        }
    }

    /// The values that [`apply`](Self::apply) would need to give this setting. None if it is not set.
    pub fn show(self, settings: &GroupSettings) -> Vec<String> {
        let value = match self {
            Self::Weight => Some(settings.weight.to_string()),
            Self::Burst => (!settings.burst.is_zero()).then(|| units::show_time(settings.burst)),
            Self::Watermark => (settings.watermark > 0.0).then(|| units::show_percent(settings.watermark)),
            Self::Latency => settings.latency.map(units::show_time),
            Self::Priority => {
                let class = PRIORITIES.iter().find(|(_, class)| *class == settings.priority);
                class.filter(|(_, class)| *class != Priority::default()).map(|(name, _)| (*name).to_owned())
            }
            _ => return self.rate(settings).map(show_rate).unwrap_or_default(),
        };
        value.into_iter().collect()
    }
}

/// Each part of a rate that is set, exactly.
pub fn show_rate(rate: Rate) -> Vec<String> {
    let bytes = rate.bytes_per_second.map(|bytes| units::show_size(bytes.get()) + "/s");
    bytes.into_iter().chain(rate.iops.map(|iops| format!("{iops}iops"))).collect()
}

fn parse_rate(values: &[&str], parse: fn(&str) -> Result<Speed, ValueError>) -> Result<Rate, ValueError> {
    let mut rate = Rate::default();
    let parts: Vec<_> = values.iter().flat_map(|value| split_list(value)).collect();
    for &typed in &parts {
        let (slot, number, kind) = match parse(typed)? {
            Speed::BytesPerSecond(number) => (&mut rate.bytes_per_second, number, "bytes"),
            Speed::Iops(number) => (&mut rate.iops, number, "IOPS"),
            Speed::Zero if parts.len() == 1 => continue,
            Speed::Zero => {
                return Err(ValueError::new(typed, "contradicts the value beside it; keep one of them"));
            }
        };
        if std::mem::replace(slot, NonZeroU64::new(number)).is_some() {
            let complaint = format!("is a second rate in {kind}; give at most one in bytes and one in IOPS");
            return Err(ValueError::new(typed, complaint));
        }
    }
    Ok(rate)
}

/// Splits at commas, except those inside a number, which the number's parser explains.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut previous = ' ';
    text.split(move |c| !std::mem::replace(&mut previous, c).is_ascii_digit() && c == ',')
}

fn parse_cap(typed: &str) -> Result<Speed, ValueError> {
    let speed = match keyword(typed).as_str() {
        "unlimited" => return Ok(Speed::Zero),
        "none" | "off" | "max" | "-1" => Speed::Zero,
        _ => units::parse_speed(typed)?,
    };
    if speed == Speed::Zero {
        let complaint = "is ambiguous as a cap: it could mean no I/O or no cap; \
                         write \"unlimited\", or a rate such as \"10MB/s\" or \"500iops\"";
        return Err(ValueError::new(typed, complaint));
    }
    Ok(speed)
}

fn parse_floor(typed: &str) -> Result<Speed, ValueError> {
    if keyword(typed) == "none" { Ok(Speed::Zero) } else { units::parse_speed(typed) }
}

fn parse_latency(typed: &str) -> Result<Option<std::time::Duration>, ValueError> {
    if keyword(typed) == "none" {
        return Ok(None);
    }
    match units::parse_time(typed)? {
        time if time.is_zero() => {
            Err(ValueError::new(typed, r#"can never be met; write a time such as "5ms", or "none""#))
        }
        time => Ok(Some(time)),
    }
}

fn parse_weight(typed: &str) -> Result<u32, ValueError> {
    let weight = typed.trim().parse().ok().filter(|weight| (1..=10_000).contains(weight));
    weight.ok_or_else(|| ValueError::new(typed, "is not a whole number from 1 to 10000"))
}

fn parse_priority(typed: &str) -> Result<Priority, ValueError> {
    let word = keyword(typed).replace('-', "");
    let class = PRIORITIES.iter().find(|(name, _)| name.replace('-', "") == word);
    class.map(|(_, class)| *class).ok_or_else(|| {
        let advice = suggest(typed, &PRIORITIES.map(|(name, _)| name));
        ValueError::new(typed, format!("is not a priority; {advice}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(key: &str, values: &[&str]) -> Result<Vec<String>, ValueError> {
        let (key, mut settings) = (GroupKey::find(key).unwrap(), GroupSettings::default());
        key.apply(&mut settings, values).map(|()| key.show(&settings))
    }

    #[test]
    fn values_are_shown_as_they_were_understood() {
        assert_eq!(applied("Read_Max", &["2k iops", "50m"]).unwrap(), ["50MiB/s", "2000iops"]);
        assert_eq!(applied("min", &["50MB/s, 2000iops"]).unwrap(), ["50MB/s", "2000iops"]);
        assert_eq!(applied("priority", &["Real-Time"]).unwrap(), ["realtime"]);
        assert_eq!(applied("latency", &["1.5s"]).unwrap(), ["1500ms"]);
        assert_eq!(applied("weight", &[]).unwrap(), ["100"]);
        for (key, value) in [("max", "Unlimited"), ("min", "0"), ("latency", "none"), ("watermark", "0%")] {
            assert_eq!(applied(key, &[value]), Ok(vec![]), "{key}");
        }
    }

    #[test]
    fn bad_values_say_what_would_work() {
        for (key, values, advice) in [
            ("max", &["0"][..], "unlimited"),
            ("max", &["0MB/s"], "unlimited"),
            ("max", &["1,5M"], "1.5M"),
            ("max", &["1M", "2M"], "second rate"),
            ("max", &["unlimited,5M"], "contradicts"),
            ("weight", &["0"], "1 to 10000"),
            ("weight", &["10001"], "1 to 10000"),
            ("weight", &["1", "2"], "one value"),
            ("latency", &["0ms"], "never"),
            ("priority", &["idel"], "\"idle\""),
        ] {
            let error = applied(key, values).unwrap_err().0;
            assert!(error.contains(advice), "{key}: {error}");
        }
    }
}
