//! Characters that look like a space or like nothing. Text copied from a web page or a chat often has them.

use toml_parser::lexer::TokenKind;

/// Names the first of them in a line, and the way out. Those in a comment do no harm.
pub(super) fn describe(line: &str) -> Option<String> {
    if line.is_ascii() {
        return None;
    }
    let comment = toml_parser::Source::new(line).lex().find(|token| token.kind() == TokenKind::Comment);
    let code = &line[..comment.map_or(line.len(), |comment| comment.span().start())];
    code.chars().zip(1..).find_map(|(c, column)| {
        let (name, way_out) = match c {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a non-breaking space", "type a plain space in its place"),
            _ if c.is_whitespace() && !c.is_ascii() => {
                ("an unusual space", "type a plain space in its place")
            }
            '\u{200b}' | '\u{2060}' | '\u{feff}' => ("an invisible zero-width space", "remove it"),
            '\u{ad}'
            | '\u{180e}'
            | '\u{200c}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2061}'..='\u{2069}'
            | '\u{2800}'
            | '\u{3164}' => ("an invisible character", "remove it"),
            _ => return None,
        };
        Some(format!("{name} (U+{:04X}) at column {column}; {way_out}", u32::from(c)))
    })
}
