//! Lays out tables, paragraphs and commands for a terminal or a pipe.

use comfy_table::{Attribute, Cell, Color, ColumnConstraint, ContentArrangement, presets};
use fleet_proto::text::printable;

use crate::wording::{self, Span};

/// The width given to a pipe, which is enough for a table's row to stay on one line.
const PIPE_WIDTH: u16 = 200;
const NARROWEST_TERMINAL: u16 = 30;
/// Longer lines of prose are hard to read, however wide the window is.
const WIDEST_PARAGRAPH: u16 = 100;
/// In a narrow terminal only columns wider than this wrap, so that codes and figures stay whole.
const WIDEST_UNWRAPPED_COLUMN: u16 = 23;
const NARROWEST_WRAPPED_COLUMN: u16 = 8;
const COLUMN_GAP: u16 = 2;
/// Stands for a space at which a paragraph must not wrap.
const NO_BREAK_SPACE: &str = "\u{a0}";
/// Tells a shell that the command goes on in the next line.
const CONTINUATION: &str = " \\";

/// What the output can show.
#[derive(Clone, Copy)]
pub struct Style {
    /// How many columns a line may take.
    pub width: u16,
    /// Whether colour and bold text may be used.
    pub colour: bool,
}

impl Style {
    /// Finds the style that suits standard output.
    pub fn of_stdout() -> Self {
        let width = match console::Term::stdout().size_checked() {
            Some((_rows, columns)) => columns.max(NARROWEST_TERMINAL),
            None => PIPE_WIDTH,
        };
        Self {
            width,
            colour: console::colors_enabled(),
        }
    }

    /// Wraps text that follows `lead`, and indents the later lines to match.
    ///
    /// Words are never split, and neither is a command between backticks, so both can be copied.
    pub(crate) fn paragraph(self, lead: &str, text: &str) -> String {
        let mut protected = String::new();
        for span in wording::spans(&printable(text)) {
            match span {
                Span::Prose(prose) => protected += prose,
                Span::Code(code) => {
                    protected += &format!("`{}`", code.replace(' ', NO_BREAK_SPACE))
                }
            }
        }
        let indent = " ".repeat(lead.len());
        let options = textwrap::Options::new(self.width.min(WIDEST_PARAGRAPH).into())
            .initial_indent(lead)
            .subsequent_indent(&indent)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::fill(&protected, options).replace(NO_BREAK_SPACE, " ") + "\n"
    }

    /// Writes a shell command after `lead`. If it is too long for the window, it is continued
    /// between two arguments with a backslash, so that it can still be pasted.
    pub fn command(self, lead: &str, command: &str) -> String {
        let command = printable(command);
        let arguments = shell_arguments(&command);
        let mut out = String::new();
        let mut line = lead.to_owned();
        for (index, argument) in arguments.iter().enumerate() {
            let is_last = index + 1 == arguments.len();
            let reserved = if is_last { 0 } else { CONTINUATION.len() };
            let needed = line.chars().count() + 1 + argument.chars().count() + reserved;
            if index > 0 && needed > self.width.into() {
                out += &format!("{line}{CONTINUATION}\n");
                line = " ".repeat(lead.len());
            } else if index > 0 {
                line.push(' ');
            }
            line += argument;
        }
        out + &line + "\n"
    }

    /// Writes a paragraph in bold.
    pub(crate) fn heading(self, lead: &str, text: &str) -> String {
        console::style(self.paragraph(lead, text))
            .bold()
            .force_styling(self.colour)
            .to_string()
    }
}

/// Whether `argument` is a long option on its own, and what comes after it is not another option.
fn is_option_before_value(argument: &str, after: &str) -> bool {
    argument.starts_with("--") && !argument.contains([' ', '=']) && !after.starts_with('-')
}

/// Splits a command at the spaces that a shell would split it at, except that an option keeps its
/// value. Quotes stay in the arguments.
fn shell_arguments(command: &str) -> Vec<&str> {
    let mut arguments = Vec::new();
    let mut start = 0;
    let mut open_quote = None;
    let mut characters = command.char_indices();
    while let Some((index, character)) = characters.next() {
        match (character, open_quote) {
            ('\\', None | Some('"')) => {
                // The next character is escaped, so it is neither a quote nor a separator.
                characters.next();
            }
            ('\'' | '"', None) => open_quote = Some(character),
            (_, Some(quote)) if character == quote => open_quote = None,
            (' ', None)
                if !is_option_before_value(&command[start..index], &command[index + 1..]) =>
            {
                arguments.push(&command[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    arguments.push(&command[start..]);
    arguments
}

/// A table of `N` columns, which becomes a list when the window is too narrow for it.
pub(crate) struct Table<const N: usize> {
    header: [&'static str; N],
    /// The title of the column whose cells take their row's colour.
    coloured_column: Option<&'static str>,
    /// The title of a column that is left out if all its cells are empty.
    optional_column: Option<&'static str>,
    /// The title of a column that is left out if the table does not fit with it.
    expendable_column: Option<&'static str>,
    rows: Vec<Row<N>>,
}

struct Row<const N: usize> {
    cells: [String; N],
    colour: Option<Color>,
}

impl<const N: usize> Table<N> {
    /// Starts a table with these titles, which are shown in capitals.
    pub fn new(header: [&'static str; N]) -> Self {
        Self {
            header,
            coloured_column: None,
            optional_column: None,
            expendable_column: None,
            rows: Vec::new(),
        }
    }

    /// Chooses, by its title, the column that shows each row's colour.
    pub fn colouring(mut self, title: &'static str) -> Self {
        self.coloured_column = Some(title);
        self
    }

    /// Chooses, by its title, a column to leave out if all its cells are empty.
    pub fn optional(mut self, title: &'static str) -> Self {
        self.optional_column = Some(title);
        self
    }

    /// Chooses, by its title, a column to leave out rather than make the table a list.
    pub fn expendable(mut self, title: &'static str) -> Self {
        self.expendable_column = Some(title);
        self
    }

    fn index_of(&self, title: &str) -> Option<usize> {
        self.header.iter().position(|&known| known == title)
    }

    /// Keeps those of a row's cells whose columns are shown.
    fn shown<T>(cells: impl IntoIterator<Item = T>, hidden: &[usize]) -> Vec<T> {
        let cells = cells.into_iter().enumerate();
        let shown = cells.filter(|(column, _)| !hidden.contains(column));
        shown.map(|(_, cell)| cell).collect()
    }

    /// The index of the optional column, if it is empty.
    fn hidden_column(&self) -> Option<usize> {
        let column = self.index_of(self.optional_column?)?;
        let is_empty = self.rows.iter().all(|row| row.cells[column].is_empty());
        is_empty.then_some(column)
    }

    /// Adds a row with no colour.
    pub fn add_row(&mut self, cells: [String; N]) {
        self.add_coloured_row(cells, None);
    }

    /// Adds a row whose colour, if it has one, goes to the column chosen by [`Self::colouring`].
    pub fn add_coloured_row(&mut self, cells: [String; N], colour: Option<Color>) {
        self.rows.push(Row { cells, colour });
    }

    /// Lays the table out for that output. If it is too wide, each word of its titles gets a line
    /// of its own. If that is not enough it loses its expendable column, and then becomes a list.
    pub fn render(&self, style: Style) -> String {
        let titles = self.header.map(str::to_uppercase);
        let stacked_titles = titles.each_ref().map(|title| title.replace(' ', "\n"));
        let without = |hidden: &[usize]| {
            self.render_as_grid(&titles, hidden, style)
                .or_else(|| self.render_as_grid(&stacked_titles, hidden, style))
        };
        let mut hidden = Vec::from_iter(self.hidden_column());
        without(&hidden)
            .or_else(|| {
                hidden.push(self.index_of(self.expendable_column?)?);
                without(&hidden)
            })
            .unwrap_or_else(|| self.render_as_list(style))
    }

    /// Gives nothing if the columns do not fit the window.
    fn render_as_grid(
        &self,
        titles: &[String; N],
        hidden: &[usize],
        style: Style,
    ) -> Option<String> {
        let mut grid = self.grid(titles, hidden, style);
        let widths = grid.column_max_content_widths();
        let least_width: u16 = widths.iter().copied().map(least_column_width).sum();
        if least_width > style.width {
            return None;
        }
        for (column, width) in grid.column_iter_mut().zip(widths) {
            column.set_padding((0, COLUMN_GAP));
            if width <= WIDEST_UNWRAPPED_COLUMN {
                column.set_constraint(ColumnConstraint::ContentWidth);
            }
        }
        Some(grid.trim_fmt() + "\n")
    }

    fn grid(&self, titles: &[String; N], hidden: &[usize], style: Style) -> comfy_table::Table {
        let mut grid = comfy_table::Table::new();
        grid.load_style(presets::NOTHING)
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(style.width)
            .force_no_tty();
        if style.colour {
            grid.enforce_styling().style_text_only();
        }
        let titles = titles
            .iter()
            .map(|title| Cell::new(title).add_attribute(Attribute::Bold));
        grid.set_header(Self::shown(titles, hidden));
        for row in &self.rows {
            let cells = self.header.iter().zip(&row.cells).map(|(&title, text)| {
                let cell = Cell::new(printable(text));
                match row.colour {
                    Some(colour) if self.coloured_column == Some(title) => cell.fg(colour),
                    _ => cell,
                }
            });
            grid.add_row(Self::shown(cells, hidden));
        }
        grid
    }

    /// Gives each cell a line of its own, and indents all but the first of each row.
    fn render_as_list(&self, style: Style) -> String {
        let mut out = String::new();
        for row in &self.rows {
            let mut lead = "";
            for (title, text) in self.header.iter().zip(&row.cells) {
                if !text.is_empty() {
                    out += &style.paragraph(lead, &format!("{}: {text}", title.to_lowercase()));
                    lead = "  ";
                }
            }
        }
        out
    }
}

/// The room that a column needs once it is wrapped as far as it may be.
fn least_column_width(content_width: u16) -> u16 {
    if content_width <= WIDEST_UNWRAPPED_COLUMN {
        content_width + COLUMN_GAP
    } else {
        NARROWEST_WRAPPED_COLUMN + COLUMN_GAP
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::columns;

    #[test]
    fn a_long_command_is_continued_only_where_a_shell_would_split_it() {
        let command = r#"run 'it'\''s one word' "and \" so" this\ too 12345"#;
        let expected = [
            r"Job: run \",
            r"     'it'\''s one word' \",
            r#"     "and \" so" \"#,
            r"     this\ too 12345",
        ];
        let out = columns(20).command("Job: ", command);
        assert_eq!(out.lines().collect::<Vec<_>>(), expected);
        let out = columns(80).command("Job: ", command);
        assert_eq!(out, format!("Job: {command}\n"));
    }

    #[test]
    fn a_command_in_a_sentence_stays_on_one_line() {
        let text = "Check the clocks with `nvidia-smi -q -d CLOCK`, then the power.";
        assert_eq!(
            columns(40).paragraph("- ", text),
            "- Check the clocks with\n  `nvidia-smi -q -d CLOCK`, then the\n  power.\n"
        );
    }
}
