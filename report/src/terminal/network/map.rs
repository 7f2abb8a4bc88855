//! The map of ports, in characters.

use std::ops::Range;

use console::Alignment;
use fleet_diagnosis::{Report, Verdict};

use super::{fitted, painted, widest};
use crate::layout::Style;
use crate::network::map::{Block, Map, Room, Row};

const ROOM: Room = Room {
    nodes: 16,
    leaves: 8,
};
const COLUMN_GAP: usize = 2;
const WIDEST_COLUMN: usize = 18;
/// How far the nodes of a leaf stand in from its name.
const INDENT: &str = "  ";

/// A map with the widths of its columns.
struct Drawing<'a> {
    map: Map<'a>,
    label_width: usize,
    widths: Vec<usize>,
    style: Style,
}

fn row_label(block: &Block<'_>, row: &Row<'_>) -> String {
    let indent = if block.title.is_empty() { "" } else { INDENT };
    format!("{indent}{}", row.label())
}

impl<'a> Drawing<'a> {
    fn of(map: Map<'a>, style: Style) -> Self {
        let mut label_width = 0;
        let titles = map.columns.iter().map(|column| widest([&column.title]));
        let mut widths: Vec<usize> = titles.collect();
        for block in &map.blocks {
            for row in &block.rows {
                label_width = label_width.max(widest([row_label(block, row)]));
                for (width, cell) in widths.iter_mut().zip(&row.cells) {
                    *width = cell.text().len().max(*width);
                }
            }
        }
        let half_the_window = usize::from(style.width) / 2;
        let widest_column = WIDEST_COLUMN.min(half_the_window.saturating_sub(COLUMN_GAP));
        let widths = widths.into_iter().map(|width| width.min(widest_column));
        Self {
            map,
            label_width: label_width.min(half_the_window),
            widths: widths.collect(),
            style,
        }
    }

    /// Cuts the columns into runs that fit the window.
    fn runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut used = 0;
        for (column, width) in self.widths.iter().enumerate() {
            used += COLUMN_GAP + width;
            match runs.last_mut() {
                Some(run) if self.label_width + used <= self.style.width.into() => run.end += 1,
                _ => {
                    runs.push(column..column + 1);
                    used = COLUMN_GAP + width;
                }
            }
        }
        runs
    }

    fn cell(&self, column: usize, text: &str) -> String {
        " ".repeat(COLUMN_GAP) + &fitted(text, self.widths[column], Alignment::Right)
    }

    fn block(&self, block: &Block<'_>, columns: &Range<usize>) -> String {
        let mut out = match block.finding {
            Some(code) => {
                let title = format!("{} <- {code}", block.title);
                painted(self.style.paragraph("", &title), Verdict::Fail, self.style)
            }
            None if block.title.is_empty() => String::new(),
            None => self.style.paragraph("", &block.title),
        };
        for row in &block.rows {
            out += &fitted(&row_label(block, row), self.label_width, Alignment::Left);
            for column in columns.clone() {
                let cell = &row.cells[column];
                let verdict = cell.verdict().unwrap_or(Verdict::Pass);
                out += &painted(self.cell(column, &cell.text()), verdict, self.style);
            }
            out += "\n";
        }
        out
    }

    fn draw(&self, columns: Range<usize>) -> String {
        let mut out = " ".repeat(self.label_width);
        for column in columns.clone() {
            out += &self.cell(column, &self.map.columns[column].title);
        }
        out += "\n";
        for block in &self.map.blocks {
            out += &self.block(block, &columns);
        }
        out
    }
}

/// The map. Rails that do not fit the window go on below.
pub(super) fn section(report: &Report, style: Style) -> String {
    let Some(map) = Map::of(report, ROOM) else {
        return String::new();
    };
    let caption = style.paragraph("", &format!("Nodes by rail. {}", map.caption(report)));
    let drawing = Drawing::of(map, style);
    let parts = drawing.runs().into_iter().map(|run| drawing.draw(run));
    caption + &parts.collect::<Vec<_>>().join("\n")
}
