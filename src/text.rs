//! Text for people: safe to show on a terminal, and helpful about typos.

use std::io::{self, Write};

use unicode_normalization::UnicodeNormalization;

/// Escapes whatever a terminal would act on, so that a name stays text on one line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if acts(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// The same for HTML and XML.
pub fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(printable(text), |text, (symbol, entity)| text.replace(*symbol, entity))
}

/// Control characters, and those that break lines or reorder text.
fn acts(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes to standard output. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Writes one JSON value to standard output.
pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(&(printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

/// The same JSON value, with escapes for what a terminal would act on and JSON lets through.
pub fn printable_json(json: &str) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return json.to_owned();
    }
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && acts(c) { shown += &format!("\\u{:04x}", u32::from(c)) } else { shown.push(c) }
    }
    shown
}

/// The choice that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // The distance takes time in the product of the lengths.
    let typed: String = typed.to_lowercase().chars().take(256).collect();
    choices
        .into_iter()
        .map(|choice| (strsim::osa_distance(&typed, &choice.to_lowercase()), choice))
        .filter(|(distance, choice)| *distance <= choice.chars().count().div_ceil(3).min(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, choice)| choice)
}

/// The way out of an unknown word: the nearest choice, or else the first choices.
pub fn suggest(typed: &str, choices: &[&str]) -> String {
    const MOST_LISTED: usize = 20;
    if let Some(choice) = nearest(typed, choices.iter().copied()) {
        return format!("did you mean {choice:?}?");
    }
    match choices.len() {
        0 => "there are none".to_owned(),
        1..=MOST_LISTED => format!("the choices are {}", printable(&choices.join(", "))),
        _ => format!("the choices include {}", printable(&choices[..MOST_LISTED].join(", "))),
    }
}

/// One form for texts that look the same: an accent is part of its letter on some systems, and follows it
/// on others.
pub fn composed(text: &str) -> String {
    text.nfc().collect()
}

/// A keyword as it is matched: `Read_Max` is `read-max`.
pub fn keyword(typed: &str) -> String {
    typed.trim().to_lowercase().replace(['_', ' '], "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_terminal_acts_on_is_escaped() {
        assert_eq!(printable("café \"x\""), "café \"x\"");
        assert_eq!(printable("a\n\x1b[2J\u{9b}\u{202e}"), r"a\n\u{1b}[2J\u{9b}\u{202e}");
    }

    #[test]
    fn a_slip_gets_the_nearest_choice_and_nonsense_gets_all() {
        assert_eq!(suggest("wieght", &["max", "weight"]), "did you mean \"weight\"?");
        assert_eq!(suggest("colour", &["max", "weight"]), "the choices are max, weight");
    }
}
