//! Prints values: exactly, so that they can be typed again, or roughly for tables.

use std::time::Duration;

const BYTE_UNITS: [(&str, u64); 8] = [
    ("TiB", 1 << 40),
    ("TB", 1_000_000_000_000),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1_000),
];

/// The exact size in the largest unit that divides it. It parses back to the same number.
pub fn show_size(bytes: u64) -> String {
    let unit = BYTE_UNITS.into_iter().find(|(_, factor)| bytes > 0 && bytes.is_multiple_of(*factor));
    let (name, factor) = unit.unwrap_or(("B", 1));
    format!("{}{name}", bytes / factor)
}

/// The exact time in the largest unit that divides it.
pub fn show_time(time: Duration) -> String {
    let units = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000)];
    let unit = units.into_iter().find(|(_, factor)| time.as_nanos().is_multiple_of(*factor));
    let (name, factor) = unit.unwrap_or(("ns", 1));
    format!("{}{name}", time.as_nanos() / factor)
}

/// 0.9 as `90%`.
pub fn show_percent(fraction: f64) -> String {
    format!("{}%", (fraction * 1e6).round() / 1e4)
}

/// 1234567 as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Bytes to three figures, in decimal units.
pub fn rough_bytes(bytes: f64) -> String {
    rough(bytes, &["B", "kB", "MB", "GB", "TB", "PB"])
}

/// A count in at most five characters.
pub fn rough_count(count: f64) -> String {
    if count < 9999.5 { format!("{count:.0}") } else { rough(count / 1000.0, &["k", "M", "G"]) }
}

/// Seconds to three figures.
pub fn rough_time(seconds: f64) -> String {
    if seconds == 0.0 { "0s".to_owned() } else { rough(seconds * 1e6, &["us", "ms", "s"]) }
}

fn rough(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => rough(value / 1000.0, larger),
        _ => {
            let decimals =
                if value == 0.0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
            format!("{value:.decimals$}{}", units.first().unwrap_or(&""))
        }
    }
}
