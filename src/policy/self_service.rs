//! A match's settings: its group's `each`, then what it asks for by itself, then its own table in the policy.

use iofair_cgroup::govern::{MatchTable, Rule};
use iofair_names::{Kind, Owner};
use iofair_sched::{GroupSettings, Rate};

use super::{GroupKey, contradiction, has_cap};
use crate::text::suggest;

const MOST_KEYS: usize = 32;
const LONGEST_TEXT_CHARS: usize = 80;

/// Also says which of its own settings are turned down, and why.
pub fn match_settings(
    rule: &Rule,
    table: Option<&MatchTable>,
    owner: Option<&Owner>,
) -> (GroupSettings, Vec<String>) {
    let ruled: Vec<_> = table.iter().flat_map(|it| &it.keys).filter_map(|key| GroupKey::find(key)).collect();
    let base = table.map_or(rule.each, |it| it.settings);
    let Some(owner) = owner else { return (base, Vec::new()) };
    let prefix = if owner.kind == Kind::Pod { "annotation iofair/" } else { "label iofair." };
    let (settings, faults) = grant(&base, &ruled, owner.requested_settings());
    (settings, faults.into_iter().map(|fault| format!("its {prefix}{fault}")).collect())
}

/// The `ruled` keys stay as they are in `base`. Each fault starts with its key.
fn grant<'a>(
    base: &GroupSettings,
    ruled: &[GroupKey],
    requested: impl Iterator<Item = (&'a str, &'a str)>,
) -> (GroupSettings, Vec<String>) {
    let cut = |text: &str| text.chars().take(LONGEST_TEXT_CHARS).collect::<String>();
    let mut requested: Vec<_> =
        requested.take(MOST_KEYS).map(|(key, value)| (GroupKey::find(key), key, value)).collect();
    // A cap must come before the burst that rests on it.
    requested.sort();
    let (mut settings, mut faults) = (*base, Vec::new());
    for (key, typed, value) in requested {
        let granted = match key {
            None => Err(format!("it is not a key; {}", suggest(typed, &GroupKey::ALL.map(GroupKey::name)))),
            Some(key) if ruled.contains(&key) => Err("the policy sets that for it".to_owned()),
            Some(_) if cut(value) != value => Err("it is too long for a value".to_owned()),
            Some(key) => grant_one(base, settings, key, value),
        };
        match granted {
            Ok(granted) => settings = granted,
            Err(why) => faults.push(format!("{} = {:?} is ignored: {why}", cut(typed), cut(value))),
        }
    }
    (settings, faults)
}

fn grant_one(
    base: &GroupSettings,
    mut wanted: GroupSettings,
    key: GroupKey,
    value: &str,
) -> Result<GroupSettings, String> {
    key.apply(&mut wanted, &[value]).map_err(|error| error.0)?;
    let parts = |rate: Rate| [rate.bytes_per_second, rate.iops];
    let rates = key
        .rate(base)
        .zip(key.rate(&wanted))
        .map(|(given, asked)| parts(given).into_iter().zip(parts(asked)));
    let mut rates = rates.into_iter().flatten();
    let has = || key.show(base).join(" and ");
    let refusal = match key {
        GroupKey::Max | GroupKey::ReadMax | GroupKey::WriteMax | GroupKey::BurstMax => {
            let is_lifted = key.show(&wanted).is_empty() && !key.show(base).is_empty();
            let is_looser = is_lifted || rates.any(|(given, asked)| given.is_some() && asked > given);
            // A cap in one unit leaves that in the other.
            let kept = key
                .show(base)
                .into_iter()
                .filter(|it| !key.show(&wanted).iter().any(|own| is_same_unit(it, own)));
            let values: Vec<_> = kept.chain(key.show(&wanted)).collect();
            key.apply(&mut wanted, &values).map_err(|error| error.0)?;
            is_looser.then(|| format!("it would loosen the policy's {}", has()))
        }
        GroupKey::Burst | GroupKey::Watermark => {
            let is_looser = wanted.burst > base.burst || wanted.watermark > base.watermark;
            (is_looser && has_cap(base)).then(|| "it would loosen the policy's cap".to_owned())
        }
        GroupKey::Min | GroupKey::ReadMin | GroupKey::WriteMin | GroupKey::Latency => {
            let is_tighter =
                wanted.latency.is_some_and(|asked| base.latency.is_none_or(|given| asked < given));
            (is_tighter || rates.any(|(given, asked)| asked > given))
                .then(|| "it would take from other groups, so only the policy can give it".to_owned())
        }
        GroupKey::Weight | GroupKey::Priority => None,
    };
    refusal.or_else(|| contradiction(&wanted).map(|(_, why)| why)).map_or(Ok(wanted), Err)
}

fn is_same_unit(one: &str, other: &str) -> bool {
    one.ends_with("iops") == other.ends_with("iops")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::Settings;

    fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
        text.split_whitespace().filter_map(|word| word.split_once('='))
    }

    /// The settings, and the keys that were turned down.
    fn granted(each: &str, requested: &str) -> (String, String) {
        let mut base = GroupSettings::default();
        pairs(each).for_each(|(key, value)| GroupKey::find(key).unwrap().apply(&mut base, &[value]).unwrap());
        let (settings, faults) = grant(&base, &[GroupKey::WriteMax], pairs(requested));
        let keys: Vec<_> = faults.iter().filter_map(|fault| fault.split(' ').next()).collect();
        (Settings::from(&settings).to_string().replace("weight=100", "").trim().into(), keys.join(" "))
    }

    #[test]
    fn a_tenant_can_tighten_its_caps_and_stand_among_its_siblings() {
        for (each, requested, settings) in [
            ("", "burst=2s max=20MB/s", "max=20MB/s burst=2s"),
            ("max=50MB/s", "max=20MB/s weight=300 priority=idle", "weight=300 max=20MB/s priority=idle"),
            ("max=50MB/s", "max=500iops", "max=50MB/s,500iops"),
            ("min=5MB/s latency=5ms", "min=1MB/s latency=9ms", "min=1MB/s latency=9ms"),
        ] {
            assert_eq!(granted(each, requested), (settings.into(), String::new()), "{requested}");
        }
    }

    #[test]
    fn an_own_setting_that_is_wrong_or_would_gain_is_turned_down_alone() {
        for wanted in [
            "max=51MB/s",
            "max=unlimited",
            "max=",
            "max=fast",
            "max=1MB/s",
            "burst=1s",
            "watermark=100%",
            "min=3MB/s",
            "min=9iops",
            "read-min=1MB/s",
            "latency=1ms",
            "mode=watch",
            "write-max=9MB/s",
            "weight=0",
        ] {
            let expected =
                ("max=50MB/s read-max=40MB/s min=2MB/s".into(), wanted.split('=').next().unwrap().into());
            assert_eq!(granted("max=50MB/s min=2MB/s", &format!("{wanted} read-max=40MB/s")), expected);
        }
    }
}
