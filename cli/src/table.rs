//! Tables with aligned columns.

use console::{Alignment, measure_text_width, pad_str, style};

use crate::terminal::{format_bytes, sanitize};

pub struct Cell {
    heading: &'static str,
    alignment: Alignment,
    text: String,
}

impl Cell {
    /// For text from outside, which is sanitized.
    pub fn text(heading: &'static str, text: &str) -> Self {
        Self {
            heading,
            alignment: Alignment::Left,
            text: sanitize(text),
        }
    }

    /// For a bar or a note, which has colours and no heading.
    pub fn styled(text: String) -> Self {
        Self {
            heading: "",
            alignment: Alignment::Left,
            text,
        }
    }

    pub fn number(heading: &'static str, text: String) -> Self {
        Self {
            heading,
            alignment: Alignment::Right,
            text,
        }
    }

    pub fn bytes(heading: &'static str, bytes: Option<u64>) -> Self {
        Self::number(heading, bytes.map_or("-".into(), format_bytes))
    }

    pub fn problem(problem: &str) -> Self {
        Self::styled(style(sanitize(problem)).red().to_string())
    }

    pub fn empty() -> Self {
        Self::styled(String::new())
    }
}

/// Aligns rows under the headings of the first. Without rows it is empty.
pub fn table(rows: impl Iterator<Item = Vec<Cell>>) -> String {
    let mut rows: Vec<_> = rows.collect();
    let Some(first) = rows.first() else {
        return String::new();
    };
    let headings = first.iter().map(|cell| Cell {
        text: match cell.heading {
            "" => String::new(),
            heading => style(heading).bold().to_string(),
        },
        ..*cell
    });
    rows.insert(0, headings.collect());

    let width_of_column = |column| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells
            .map(|cell: &Cell| measure_text_width(&cell.text))
            .max()
    };
    let widths: Vec<usize> = (0..).map_while(width_of_column).collect();
    let mut text = String::new();
    for row in &rows {
        let padded: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| pad_str(&cell.text, *width, cell.alignment, None))
            .collect();
        text += padded.join("  ").trim_end();
        text += "\n";
    }
    text
}
