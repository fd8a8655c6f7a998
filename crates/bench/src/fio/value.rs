//! The values in a job file: variables, sizes, times and flags.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::arithmetic::evaluate;
use crate::input::MAX_TIME;

const MAX_VALUE_BYTES: usize = 4096;
/// The largest that the arithmetic keeps exact.
pub const MAX_COUNT: u64 = 1 << 53;

pub type Parsed<T> = Result<T, String>;

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Replaces `${NAME}`.
pub fn expand(text: &str, variables: Variables) -> Parsed<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or("the ${ has no }")?;
        let value = variables(name).filter(|value| !value.is_empty());
        expanded += before;
        expanded += &value.ok_or_else(|| format!("the environment variable {name} is not set"))?;
        rest = after;
        if expanded.len() > MAX_VALUE_BYTES {
            break;
        }
    }
    expanded += rest;
    if expanded.len() > MAX_VALUE_BYTES {
        return Err(format!("the limit for a value is {MAX_VALUE_BYTES} bytes"));
    }
    Ok(expanded.trim().to_owned())
}

pub fn required(value: Option<&str>) -> Parsed<&str> {
    value.filter(|text| !text.is_empty()).ok_or_else(|| "it needs a value".to_owned())
}

pub fn flag(text: Option<&str>) -> Parsed<bool> {
    match text.map(str::to_lowercase).as_deref() {
        None | Some("1" | "true" | "yes" | "on") => Ok(true),
        Some("0" | "false" | "no" | "off") => Ok(false),
        Some(_) => Err("use 1 or 0".to_owned()),
    }
}

/// Reads numbers, and collects remarks on those that may not mean what they seem to.
#[derive(Clone, Default)]
pub struct Numbers {
    /// `kb_base=1000`: `k` is 1000 and `Ki` is 1024. By default fio has them the other way round.
    pub standard_units: bool,
    pub remarks: Vec<String>,
}

impl Numbers {
    /// A count or a size.
    pub fn amount(&mut self, text: &str, range: RangeInclusive<u64>) -> Parsed<u64> {
        let value = self.signed(text)?;
        if value < *range.start() as f64 || value > *range.end() as f64 {
            let show = |bound: u64| match bound.trailing_zeros() {
                40..64 => format!("{}t", bound >> 40),
                20..40 => format!("{}m", bound >> 20),
                _ => bound.to_string(),
            };
            return Err(format!(
                "it must be from {} to the limit of {}",
                show(*range.start()),
                show(*range.end())
            ));
        }
        Ok(value as u64)
    }

    pub fn signed(&mut self, text: &str) -> Parsed<f64> {
        let standard_units = self.standard_units;
        let mut decimal_iec = false;
        let value = evaluate(text, &mut |unit| {
            let prefix = unit.trim_end_matches('b');
            let (letter, iec) = prefix.strip_suffix('i').map_or((prefix, false), |letter| (letter, true));
            let Some(power) = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == letter) else {
                return Err(format!(
                    "{unit:?} is not a unit here; write a number such as 16, 4k, 512m or 2g"
                ));
            };
            // fio knows `KiB`, but takes `Ki` for `k`.
            let iec = iec && (standard_units || unit.ends_with('b'));
            decimal_iec |= iec && !standard_units;
            Ok(if iec == standard_units { 1024f64 } else { 1000f64 }.powi(power as i32))
        })?;
        if value.fract() != 0.0 && !text.contains(|c: char| c.is_alphabetic() || c == '/') {
            return Err("it must be a whole number".to_owned());
        }
        let value = value.trunc();
        if decimal_iec {
            self.remarks
                .push(format!("is {value}, as in fio, where KiB is 1000 and k is 1024 unless kb_base=1000"));
        } else if text.contains('.') {
            self.remarks.push(format!("is read as {value}; fio itself stops at the point"));
        }
        Ok(value)
    }

    /// A time, in `unit` if it names none.
    pub fn time(&mut self, text: &str, unit: Duration) -> Parsed<Duration> {
        // In brackets, fio takes plain numbers for microseconds.
        let default = if text.contains('(') { 1e-6 } else { unit.as_secs_f64() };
        let mut misread = text.contains('.');
        let count = evaluate(text, &mut |unit| {
            misread |= !["", "us", "usec", "ms", "msec", "s", "m", "h", "d"].contains(&unit);
            let seconds = match unit {
                "" => default,
                "us" | "usec" | "usecs" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
                "ms" | "msec" | "msecs" => 1e-3,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86_400.0,
                _ => return Err(format!("{unit:?} is not a unit of time; use us, ms, s, m, h or d")),
            };
            Ok(seconds / default)
        })?;
        let time = Duration::try_from_secs_f64(count * default).ok().filter(|time| *time <= MAX_TIME);
        let time = time.ok_or("it must be from 0 to the limit of 365d")?;
        if misread {
            self.remarks.push(format!("is read as {time:?}; fio itself may misread this form"));
        }
        Ok(time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_fio() {
        let cases = [
            ("4k", 4096),
            ("4KB", 4096),
            ("4 K", 4096),
            ("4KiB", 4000),
            ("4Ki", 4096),
            ("0x1000", 4096),
            ("512b", 512),
            ("1.5g", 3 << 29),
            ("10MB/s", 10 << 20),
            ("(2^10+2*512)*2", 4096),
            ("8*1m-4m", 4 << 20),
        ];
        for (text, bytes) in cases {
            assert_eq!(Numbers::default().amount(text, 0..=u64::MAX), Ok(bytes), "{text}");
        }
        let mut standard = Numbers { standard_units: true, ..Numbers::default() };
        assert_eq!(standard.amount("4k", 0..=9999), Ok(4000));
        assert_eq!(standard.amount("4KiB", 0..=9999), Ok(4096));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["", "k", "4x", "1,5g", "1.5", "1 000", "-1", "1/0", "9^9^9^9", "(1", "1e9", &"(".repeat(4000)]
        {
            assert!(Numbers::default().amount(text, 0..=1 << 50).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_read_as_meant() {
        let second = Duration::from_secs(1);
        for (text, micros, remarks) in
            [("30", 30_000_000, 0), ("30sec", 30_000_000, 1), ("2m", 120_000_000, 0), ("(5*100)", 500, 0)]
        {
            let mut numbers = Numbers::default();
            assert_eq!(numbers.time(text, second), Ok(Duration::from_micros(micros)), "{text}");
            assert_eq!(numbers.remarks.len(), remarks, "{text}");
        }
    }
}
