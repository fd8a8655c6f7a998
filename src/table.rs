//! Aligned columns for a terminal.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use crate::text::printable;

/// One very long name must not push every row's other cells off the screen.
const WIDEST_PADDING: usize = 48;

pub struct Table {
    right_aligned: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new(headings: &[&str]) -> Self {
        Self {
            right_aligned: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            rows: vec![headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect()],
        }
    }

    /// Cells are made [`printable`].
    pub fn row(&mut self, cells: Vec<String>) {
        self.rows.push(cells.iter().map(|cell| printable(cell)).collect());
    }
}

/// The cell for a figure that may not be known.
pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".to_owned())
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |column: usize| self.rows.iter().filter_map(|row| Some(row.get(column)?.width())).max();
        let widths: Vec<usize> = (0..self.right_aligned.len())
            .map(|column| widest(column).unwrap_or(0).min(WIDEST_PADDING))
            .collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(&self.right_aligned).map(|((cell, width), right)| {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if *right { padding + cell } else { format!("{cell}{padding}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_whatever_the_names_hold() {
        let mut table = super::Table::new(&["NAME", ">IOPS"]);
        table.row(vec!["日本語".into(), "5".into()]);
        table.row(vec!["a\nb".into(), "12345".into()]);
        assert_eq!(table.to_string(), "NAME     IOPS\n日本語      5\na\\nb    12345\n");
    }
}
