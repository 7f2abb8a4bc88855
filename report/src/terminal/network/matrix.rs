//! The matrix of pairs, in characters. Only rails with something wrong are drawn.

use console::Alignment;
use fleet_diagnosis::{Report, Verdict};

use super::{fitted, painted, widest};
use crate::layout::Style;
use crate::network::axis::{Line, Room};
use crate::network::matrix::{self, Matrix};
use crate::network::{self, is_culprit};
use crate::wording::{comma_list, sign};

const MOST_RAILS: usize = 4;
const ROOM: Room = Room {
    ports: 16,
    troubled: 6,
    named_leaves: 3,
    sound: 4,
};
const NARROW_ROOM: Room = Room {
    ports: 6,
    troubled: 2,
    named_leaves: 1,
    sound: 2,
};
/// A narrower window gets [`NARROW_ROOM`].
const LEAST_WIDTH_FOR_ROOM: u16 = 72;
const CELL_WIDTH: usize = 3;
/// What a row has besides its label and cells: its number and its mark, with their spaces.
const ROW_MARGIN: usize = "16  X".len();
/// Marks the lines of a leaf that a finding names.
const LEAF_MARK: &str = "*";

fn label(line: &Line<'_>) -> String {
    format!("{} {}", line.leaf, line.name).trim_start().into()
}

/// The mark that a line has beside its row and above its column, and the verdict to paint it as.
fn mark(matrix: &Matrix<'_>, line: &Line<'_>) -> (&'static str, Verdict) {
    if !is_culprit(line.verdict) && matrix.is_blamed(line) {
        (LEAF_MARK, Verdict::Fail)
    } else {
        (sign(line.verdict), line.verdict)
    }
}

fn draw(matrix: &Matrix<'_>, style: Style) -> String {
    let lines = &matrix.lines;
    let room = usize::from(style.width).saturating_sub(ROW_MARGIN + CELL_WIDTH * lines.len());
    let label_width = widest(lines.iter().map(label)).min(room.max(1));
    let marks: Vec<_> = lines.iter().map(|line| mark(matrix, line)).collect();
    let cell = |text: &str, verdict| match text {
        "" => " ".repeat(CELL_WIDTH),
        _ => painted(format!("{text:>CELL_WIDTH$}"), verdict, style),
    };

    let margin = " ".repeat(ROW_MARGIN + label_width);
    let mut numbers = margin.clone();
    let mut column_marks = margin;
    for (number, &(mark, verdict)) in (1..).zip(&marks) {
        numbers += &cell(&format!("{number}"), verdict);
        column_marks += &cell(mark, verdict);
    }
    let mut rows = vec![numbers, column_marks];
    for (from, (line, &(mark, verdict))) in lines.iter().zip(&marks).enumerate() {
        let label = fitted(&label(line), label_width, Alignment::Left);
        let mut row = painted(format!("{:>2} {label} {mark:1}", from + 1), verdict, style);
        for to in 0..lines.len() {
            row += &match matrix.cells.get(&(from, to)) {
                Some(flows) if flows.is_bad() => cell(&flows.sign().0, Verdict::Suspect),
                Some(flows) => cell(&flows.sign().0, Verdict::Pass),
                None => cell("", Verdict::Pass),
            };
        }
        rows.push(row);
    }

    let title = format!("Rail {} ({})", matrix.rail.name, matrix.facts());
    let mut out = style.paragraph("", &title);
    for row in rows.iter().filter(|row| !row.trim().is_empty()) {
        out += row.trim_end();
        out += "\n";
    }
    out
}

fn legend(matrices: &[Matrix<'_>]) -> String {
    let mut entries = Vec::new();
    for sample in matrix::samples(matrices) {
        let (sign, meaning) = sample.sign();
        entries.push(format!("[{sign}] {meaning}"));
    }
    let has_leaf_mark = |matrix: &Matrix<'_>| {
        let mut lines = matrix.lines.iter();
        lines.any(|line| mark(matrix, line).0 == LEAF_MARK)
    };
    if matrices.iter().any(has_leaf_mark) {
        entries.push(format!("[{LEAF_MARK}] on a leaf that a finding names"));
    }
    comma_list(entries)
}

/// How much traffic there was, and the matrices of the first few troubled rails.
pub(super) fn section(report: &Report, style: Style) -> String {
    let Some(summary) = network::traffic_summary(report) else {
        return String::new();
    };
    let is_narrow = style.width < LEAST_WIDTH_FOR_ROOM;
    let matrices = matrix::matrices(report, if is_narrow { NARROW_ROOM } else { ROOM });
    let troubled = matrices.iter().filter(|matrix| matrix.is_troubled());
    let (drawn, others) = matrices.split_at(troubled.count().min(MOST_RAILS));
    if drawn.is_empty() {
        return style.paragraph("", &summary);
    }
    let mut out = style.paragraph("", &format!("{summary} {}", matrix::caption(drawn)));
    out += &style.paragraph("Key: ", &legend(drawn));
    for matrix in drawn {
        out += "\n";
        out += &draw(matrix, style);
    }
    if !others.is_empty() {
        out += "\n";
        out += &style.paragraph("", &matrix::left_out(others));
    }
    out
}
