//! Values with several fields. In a number's place, fio takes `,`, `:` and `-` alike as separators.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::value::{Numbers, Parsed};

/// Where the fields of a text end. In brackets and among other arithmetic, `-` subtracts.
fn separators(text: &str) -> Vec<(usize, char)> {
    let mut depth = 0;
    let outside = text.char_indices().filter(|(_, c)| {
        depth += i32::from(*c == '(') - i32::from(*c == ')');
        depth == 0
    });
    let outside: Vec<(usize, char)> = outside.collect();
    let subtracts = outside.iter().any(|(_, c)| "$*+^".contains(*c));
    outside
        .into_iter()
        .filter(|&(at, c)| c == ',' || c == ':' || (c == '-' && at > 0 && !subtracts))
        .collect()
}

/// The fields as fio finds them: the next starts after a comma if one is left, or else after a colon, or else
/// after a dash. What that jumps over is lost.
fn fields<'a>(numbers: &mut Numbers, text: &'a str) -> Parsed<Vec<&'a str>> {
    let (separators, mut fields) = (separators(text), Vec::new());
    let (mut start, mut left) = (0, &separators[..]);
    while let Some(&(end, _)) = left.first() {
        fields.push(text[start..end].trim());
        let next = [',', ':', '-'].iter().find_map(|wanted| left.iter().position(|(_, c)| c == wanted));
        let next = next.unwrap_or(0);
        if next > 0 {
            numbers.remarks.push(format!("loses the {}, as in fio", &text[end..left[next].0]));
        }
        (start, left) = (left[next].0 + 1, &left[next + 1..]);
    }
    fields.push(text[start..].trim());
    let has_unit =
        |text: &str| text.starts_with(|c: char| c.is_ascii_digit()) && text.ends_with(char::is_alphabetic);
    let is_slip = |field: &&str| !field.contains('(') && field.split('/').skip(1).any(has_unit);
    if fields.iter().any(is_slip) {
        return Err("a / divides here; put a comma between values".to_owned());
    }
    Ok(fields)
}

/// Whether a comma seems to stand inside one number, as in `1,5g` or `100,000`.
fn is_one_number(text: &str) -> bool {
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    text.split_once(',').is_some_and(|(before, after)| {
        let has_unit = after[digits(after)..].starts_with(char::is_alphabetic);
        digits(before) == before.len() && (1..=3).contains(&before.len()) && (has_unit || digits(after) == 3)
    })
}

fn filled_fields<'a>(numbers: &mut Numbers, text: &'a str) -> Parsed<Vec<&'a str>> {
    if is_one_number(text) {
        return Err(
            "a comma separates values; write one number such as 16, 4k or 1.5g, with no separators".into()
        );
    }
    let filled: Vec<&str> = fields(numbers, text)?.into_iter().filter(|field| !field.is_empty()).collect();
    if filled.is_empty() { Err("a number is missing".to_owned()) } else { Ok(filled) }
}

/// For an option that takes one value.
pub fn first<'a>(numbers: &mut Numbers, text: &'a str) -> Parsed<&'a str> {
    let fields = filled_fields(numbers, text)?;
    if fields.len() > 1 {
        numbers.remarks.push(format!("is {}, as in fio, since it takes no list or range", fields[0]));
    }
    Ok(fields[0])
}

/// The [`first`] value as a count or a size.
pub fn amount(numbers: &mut Numbers, text: &str, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    first(numbers, text).and_then(|text| numbers.amount(text, allowed))
}

/// The [`first`] value as a time, in `unit` if it names none.
pub fn time(numbers: &mut Numbers, text: &str, unit: Duration) -> Parsed<Duration> {
    first(numbers, text).and_then(|text| numbers.time(text, unit))
}

/// The ends of a range, the lower first. One value is both.
pub fn range<T: Ord + Copy>(
    numbers: &mut Numbers,
    text: &str,
    parse: impl Fn(&mut Numbers, &str) -> Parsed<T>,
) -> Parsed<(T, T)> {
    let fields = filled_fields(numbers, text)?;
    let one = parse(numbers, fields[0])?;
    let other = parse(numbers, fields[fields.len() - 1])?;
    Ok((one.min(other), one.max(other)))
}

/// A number each for reads, writes and trims.
pub fn by_direction<T>(
    numbers: &mut Numbers,
    text: &str,
    table: &mut [T; 3],
    parse: impl Fn(&mut Numbers, &str) -> Parsed<T>,
) -> Parsed<()> {
    let fields = fields(numbers, text)?;
    if let [reads, writes, ..] = fields[..]
        && reads != writes
        && (is_one_number(text) || !text.contains(','))
    {
        let mistake = if text.contains(',') { "one number" } else { "a range" };
        numbers
            .remarks
            .push(format!("is {reads} for reads and {writes} for writes, as in fio, not {mistake}"));
    }
    fill(numbers, &fields, table, parse)
}

/// The same for values that have colons and dashes of their own, so that only commas part them.
pub fn by_direction_at_commas<T>(
    numbers: &mut Numbers,
    text: &str,
    table: &mut [T; 3],
    parse: impl Fn(&mut Numbers, &str) -> Parsed<T>,
) -> Parsed<()> {
    fill(numbers, &text.split(',').map(str::trim).collect::<Vec<_>>(), table, parse)
}

/// The last field holds for the directions after it, and an empty one changes nothing.
fn fill<T>(
    numbers: &mut Numbers,
    fields: &[&str],
    table: &mut [T; 3],
    parse: impl Fn(&mut Numbers, &str) -> Parsed<T>,
) -> Parsed<()> {
    if fields.iter().all(|field| field.is_empty()) {
        return Err("a number is missing".to_owned());
    }
    if fields.iter().skip(table.len()).any(|field| !field.is_empty()) {
        numbers
            .remarks
            .push("counts only up to its third value, as in fio: reads, writes and trims".to_owned());
    }
    for (index, entry) in table.iter_mut().enumerate() {
        let field = fields[index.min(fields.len() - 1)];
        if !field.is_empty() {
            *entry = parse(numbers, field)?;
        }
    }
    Ok(())
}
