//! For messages that offer a command to paste.

/// The text as one word for a shell.
pub fn shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
