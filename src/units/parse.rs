//! Reads typed values, and refuses those that could mean two things.

use std::time::Duration;

use super::ValueError;
use super::number::Quantity;

const RATES: &str = r#""10MB/s", "10MiB/s" or "500iops""#;
const SIZES: &str = r#""20GiB", "512MiB" or "20GB""#;
const TIMES: &str = r#""250us", "5ms" or "1.5s""#;
const PREFIXES: &str = "kmgtp";

/// One typed rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speed {
    BytesPerSecond(u64),
    Iops(u64),
    /// Zero, in any unit or none.
    Zero,
}

/// Reads `10MB/s`, `10M` or `10k iops`.
pub fn parse_speed(typed: &str) -> Result<Speed, ValueError> {
    let quantity = Quantity::parse(typed, RATES)?;
    let number = quantity.number;
    let per_second = |suffix| strip_suffix_in_any_case(&quantity.unit, suffix);
    let unit = ["/s", "/sec", "/second"].into_iter().find_map(per_second).unwrap_or(&quantity.unit);
    let speed = if let Some(prefix) = strip_suffix_in_any_case(unit, "iops") {
        let factor = match prefix {
            "" => 1,
            "k" | "K" => 1_000,
            "m" | "M" => 1_000_000,
            _ => return Err(unknown_unit(&quantity, RATES)),
        };
        if !quantity.is_whole(factor) {
            return Err(quantity.refuse(r#"is not a whole number of requests, such as "500iops""#));
        }
        Speed::Iops(quantity.times(factor)?)
    } else if unit.is_empty() && !quantity.is_zero() {
        return Err(quantity.refuse(format!(
            r#"is ambiguous: it has no unit; write "{number}B/s", "{number}MB/s" or "{number}iops""#
        )));
    } else {
        let unit = unit.strip_suffix("ps").filter(|unit| unit.ends_with('B')).unwrap_or(unit);
        Speed::BytesPerSecond(quantity.times(bytes_in(unit, &quantity, "/s", RATES)?)?)
    };
    Ok(if quantity.is_zero() { Speed::Zero } else { speed })
}

/// Reads `20GiB`, `1.5G` or a plain number of bytes.
pub fn parse_size(typed: &str) -> Result<u64, ValueError> {
    let quantity = Quantity::parse(typed, SIZES)?;
    quantity.times(bytes_in(&quantity.unit, &quantity, "", SIZES)?)
}

/// Reads `250us`, `5ms` or `1.5s`.
pub fn parse_time(typed: &str) -> Result<Duration, ValueError> {
    let quantity = Quantity::parse(typed, TIMES)?;
    let number = quantity.number;
    let nanoseconds = match quantity.unit.to_lowercase().as_str() {
        "" if quantity.is_zero() => 1,
        "" => {
            let forms = format!(r#""{number}us", "{number}ms" or "{number}s""#);
            return Err(quantity.refuse(format!("is ambiguous: it has no unit; write {forms}")));
        }
        "m" => return Err(quantity.refuse(format!(r#"is ambiguous; write "{number}ms" or "{number}min""#))),
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "microsecond" | "microseconds" => 1_000,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hour" | "hours" => 3_600_000_000_000,
        _ => return Err(unknown_unit(&quantity, TIMES)),
    };
    quantity.times(nanoseconds).map(Duration::from_nanos)
}

/// Reads `90%` as 0.9.
pub fn parse_percent(typed: &str) -> Result<f64, ValueError> {
    let quantity = Quantity::parse(typed, r#""90%""#)?;
    if quantity.unit != "%" && !(quantity.unit.is_empty() && quantity.is_zero()) {
        return Err(quantity.refuse(r#"needs a percent sign: write "0%" to "100%", such as "90%""#));
    }
    match quantity.times(10_000)? {
        millionths @ ..=1_000_000 => Ok(millionths as f64 / 1e6),
        _ => Err(quantity.refuse(r#"is out of range: write "0%" to "100%""#)),
    }
}

/// `MB` is decimal. `MiB`, `Mi` and `M` are binary, as in dd.
fn bytes_in(unit: &str, quantity: &Quantity, per: &str, examples: &str) -> Result<u64, ValueError> {
    let lower = unit.to_ascii_lowercase();
    let power = lower.chars().next().and_then(|c| PREFIXES.find(c)).map_or(0, |index| index as u32 + 1);
    let (prefix, rest) = lower.split_at(usize::from(power > 0));
    let (base, infix, rest) = match rest.strip_prefix('i') {
        Some(rest) if power > 0 => (1024u64, "i", rest),
        _ => (if rest.is_empty() { 1024 } else { 1000 }, "", rest),
    };
    // A small b means bits where the writer minds letter case, as in Mb, and not in mb.
    let small_b = unit.ends_with('b') && (power == 0 || unit != lower);
    match rest {
        "" | "byte" | "bytes" => Ok(base.pow(power)),
        "b" if !small_b => Ok(base.pow(power)),
        "b" | "bps" | "bit" | "bits" => {
            let (number, unit) = (quantity.number, format!("{}{infix}B{per}", prefix.to_uppercase()));
            let eighth = quantity.times(1000)? as f64 / 8000.0;
            Err(quantity.refuse(format!(
                r#"is ambiguous: it may count bits; write "{number}{unit}" for bytes, or "{eighth}{unit}" for that many bits"#
            )))
        }
        _ => Err(unknown_unit(quantity, examples)),
    }
}

fn unknown_unit(quantity: &Quantity, examples: &str) -> ValueError {
    quantity.refuse(format!("has an unknown unit {:?}; write a value such as {examples}", quantity.unit))
}

fn strip_suffix_in_any_case<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (head, tail) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    tail.eq_ignore_ascii_case(suffix).then_some(head)
}
