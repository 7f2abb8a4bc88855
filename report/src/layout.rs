//! Tables and paragraphs for a terminal or a pipe.

use comfy_table::{Attribute, Cell, Color, ColumnConstraint, ContentArrangement, Table, presets};
use fleet_proto::text::printable;

/// In a narrow terminal only columns wider than this wrap, so that codes and figures stay whole.
const WIDEST_UNWRAPPED: u16 = 23;
const NARROWEST_WRAPPED: u16 = 8;

#[derive(Clone, Copy)]
pub struct Style {
    pub width: u16,
    pub colour: bool,
}

impl Style {
    /// A pipe gets no colour, and lines wide enough that a table row stays whole.
    pub fn of_stdout() -> Self {
        let width = console::Term::stdout()
            .size_checked()
            .map_or(200, |(_, columns)| columns.max(30));
        Self {
            width,
            colour: console::colors_enabled(),
        }
    }

    /// The cell at `coloured`, in each row, takes the row's colour.
    pub(crate) fn table<const N: usize>(
        self,
        header: [&str; N],
        coloured: usize,
        rows: impl IntoIterator<Item = ([String; N], Option<Color>)>,
    ) -> String {
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(self.width)
            .force_no_tty();
        if self.colour {
            table.enforce_styling().style_text_only();
        }
        table.set_header(header.map(|title| Cell::new(title).add_attribute(Attribute::Bold)));
        let rows: Vec<_> = rows.into_iter().collect();
        for &(ref texts, colour) in &rows {
            let cell =
                |(column, text): (usize, &String)| match colour.filter(|_| column == coloured) {
                    Some(colour) => Cell::new(printable(text)).fg(colour),
                    None => Cell::new(printable(text)),
                };
            table.add_row(texts.iter().enumerate().map(cell));
        }
        let widths = table.column_max_content_widths();
        let least = |&width: &u16| {
            if width <= WIDEST_UNWRAPPED {
                width + 2
            } else {
                NARROWEST_WRAPPED + 2
            }
        };
        if widths.iter().map(least).sum::<u16>() > self.width {
            return rows
                .iter()
                .map(|(texts, _)| self.record(&header, texts))
                .collect();
        }
        for (column, width) in table.column_iter_mut().zip(widths) {
            column.set_padding((0, 2));
            if width <= WIDEST_UNWRAPPED {
                column.set_constraint(ColumnConstraint::ContentWidth);
            }
        }
        table.trim_fmt() + "\n"
    }

    /// A row, where the window is too narrow for a table.
    fn record(self, header: &[&str], texts: &[String]) -> String {
        let cells = header
            .iter()
            .zip(texts)
            .filter(|(_, text)| !text.is_empty());
        let line = |(number, (title, text)): (usize, (&&str, _))| {
            self.paragraph(
                if number == 0 { "" } else { "  " },
                &format!("{}: {text}", title.to_lowercase()),
            )
        };
        cells.enumerate().map(line).collect()
    }

    /// Lines after the first are indented as far as `lead` is long. Words stay whole, so hostlists can be copied.
    pub(crate) fn paragraph(self, lead: &str, text: &str) -> String {
        let indent = " ".repeat(lead.len());
        let options = textwrap::Options::new(self.width.min(100).into())
            .initial_indent(lead)
            .subsequent_indent(&indent);
        textwrap::fill(
            &printable(text),
            options
                .break_words(false)
                .word_splitter(textwrap::WordSplitter::NoHyphenation),
        ) + "\n"
    }

    pub(crate) fn bold(self, text: &str) -> String {
        console::style(text)
            .bold()
            .force_styling(self.colour)
            .to_string()
    }
}

/// "2 x GeForce RTX 3060, 1 x TITAN Xp".
pub(crate) fn counted_models<'a>(models: impl IntoIterator<Item = &'a str>) -> String {
    let mut counts = std::collections::BTreeMap::<_, usize>::new();
    models
        .into_iter()
        .for_each(|model| *counts.entry(short_model(model)).or_default() += 1);
    counts
        .into_iter()
        .map(|(model, count)| format!("{count} x {model}"))
        .collect::<Vec<_>>()
        .join(", ")
}

pub(crate) fn short_model(model: &str) -> &str {
    if model.is_empty() {
        "unknown GPU"
    } else {
        model.trim_start_matches("NVIDIA ")
    }
}
