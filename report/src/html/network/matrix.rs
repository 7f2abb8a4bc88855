//! The matrix of pairs, as a grid for each rail. Only the cells that had a flow are in the markup.

use std::ops::Range;

use fleet_diagnosis::{FlowOutcome, Report, Verdict};
use fleet_proto::text::{count, printable};
use maud::{Markup, html};

use crate::html::badge;
use crate::network::axis::{Line, Room};
use crate::network::is_culprit;
use crate::network::matrix::{self, Cell, Matrix, WEAK_PERCENT};

const ROOM: Room = Room {
    ports: 32,
    troubled: 12,
    named_leaves: 6,
    sound: 10,
};
const MOST_RAILS: usize = 32;
/// With more rails than this, those with nothing to show are folded away.
const MOST_RAILS_UNFOLDED: usize = 2;
/// A direction at this share of the usual speed, or more, is not what made its flow slow.
const FULL_SPEED_PERCENT: u32 = 90;
/// A slow direction under this share of the usual speed gets the strongest colour.
const VERY_SLOW_PERCENT: u32 = 60;
/// The grid's track of the first line. Tracks count from 1, and leaves and names take two.
const FIRST_TRACK: usize = 3;

/// The grid's tracks that some lines take, as CSS writes them.
fn tracks(lines: &Range<usize>) -> String {
    format!("{}/{}", lines.start + FIRST_TRACK, lines.end + FIRST_TRACK)
}

/// The class that gives a cell its colour.
fn shade(cell: &Cell<'_>) -> &'static str {
    match (cell.outcome, cell.percent) {
        (FlowOutcome::Clean, Some(..WEAK_PERCENT)) => "clean weak",
        (FlowOutcome::Clean, _) => "clean",
        (FlowOutcome::NotRun, _) => "not-run",
        (FlowOutcome::Slow, Some(FULL_SPEED_PERCENT..)) => "slow other-way",
        (FlowOutcome::Slow, Some(..VERY_SLOW_PERCENT)) => "slow very",
        (FlowOutcome::Slow, _) => "slow",
        (FlowOutcome::Blocked | FlowOutcome::OnlySmallPackets, _) => "kept-out",
        _ => "broken",
    }
}

/// A cell's sign. A full stop would sit at the foot of its square.
fn sign(cell: &Cell<'_>) -> String {
    cell.sign().0.replace('.', "·")
}

fn cell(matrix: &Matrix<'_>, (from, to): (usize, usize), cell: &Cell<'_>) -> Markup {
    let sender = matrix.lines[from].description();
    let pair = if from == to {
        format!("Among {sender}")
    } else {
        format!("{sender} to {}", matrix.lines[to].description())
    };
    // The Tab key stops only at bad cells. Any cell takes the focus from a click or a tap.
    let tab_index = if cell.is_bad() { 0 } else { -1 };
    html! {
        b class={ "flow " (shade(cell)) } tabindex=(tab_index)
            style={ "grid-area:" (from + FIRST_TRACK) "/" (to + FIRST_TRACK) }
            title={ (printable(&pair)) ": " (cell.details()) } { (sign(cell)) }
    }
}

/// A line's names at its row and its column, and for a blamed port a band along both.
fn line(index: usize, line: &Line<'_>) -> Markup {
    let track = index + FIRST_TRACK;
    let is_blamed = is_culprit(line.verdict);
    let name = html! {
        span { (printable(&line.name)) }
        @if line.verdict != Verdict::Pass { (badge(line.verdict)) }
    };
    let title = format!("{}: {}", printable(&line.description()), line.verdict);
    html! {
        div.sender.blamed[is_blamed] style={ "grid-row:" (track) } title=(title) { (name) }
        div.receiver.blamed[is_blamed] style={ "grid-column:" (track) } title=(title) { (name) }
        @if is_blamed {
            i.stripe style={ "grid-row:" (track) ";grid-column:" (FIRST_TRACK) "/-1" } {}
            i.stripe style={ "grid-column:" (track) ";grid-row:" (FIRST_TRACK) "/-1" } {}
        }
    }
}

/// A leaf's name, and the frame of the flows within it. A named leaf has its bands hatched.
fn leaf(matrix: &Matrix<'_>, lines: &Range<usize>) -> Markup {
    let first = &matrix.lines[lines.start];
    let is_named = matrix.shows_fault_of_leaf(first);
    let own = tracks(lines);
    let all = tracks(&(0..matrix.lines.len()));
    let name = printable(&first.leaf);
    let finding = first.leaf_finding.filter(|_| is_named);
    let title = finding.map_or(name.clone(), |code| format!("{name}: {}", printable(code)));
    html! {
        div.switch.named[is_named] style={ "grid-row:" (own) } title=(title) { span { (name) } }
        div.switch.above.named[is_named] style={ "grid-column:" (own) } title=(title) {
            span { (name) }
        }
        @if is_named {
            i.hatch style={ "grid-row:" (own) ";grid-column:" (all) } {}
            i.hatch style={ "grid-column:" (own) ";grid-row:" (all) } {}
        }
        i.within style={ "grid-row:" (own) ";grid-column:" (own) } {}
    }
}

/// The runs of lines that have the same leaf, where that is known.
fn leaves(lines: &[Line<'_>]) -> Vec<Range<usize>> {
    let is_same = |left: &Line<'_>, right: &Line<'_>| {
        // Two groups of "30 leaves" have one label, and are not the same.
        let is_one_leaf = crate::network::leaf(left.ports[0]) == Some(&left.leaf);
        is_one_leaf && left.leaf == right.leaf
    };
    let mut runs = Vec::new();
    let mut start = 0;
    for run in lines.chunk_by(is_same) {
        if !run[0].leaf.is_empty() {
            runs.push(start..start + run.len());
        }
        start += run.len();
    }
    runs
}

fn figure(matrix: &Matrix<'_>) -> Markup {
    html! {
        figure.scroll {
            figcaption {
                (printable(&matrix.rail.name)) " " small { (printable(&matrix.facts())) }
            }
            div.matrix style={ "--lines:" (matrix.lines.len()) } {
                i.ground {}
                @for lines in leaves(&matrix.lines) { (leaf(matrix, &lines)) }
                @for (index, each) in matrix.lines.iter().enumerate() { (line(index, each)) }
                @for (&pair, each) in &matrix.cells { (cell(matrix, pair, each)) }
            }
        }
    }
}

fn legend(matrices: &[Matrix<'_>]) -> Markup {
    let has_line = |test: fn(&Matrix<'_>, &Line<'_>) -> bool| {
        let mut matrices = matrices.iter();
        matrices.any(|matrix| matrix.lines.iter().any(|line| test(matrix, line)))
    };
    html! {
        ul.legend {
            @for sample in matrix::samples(matrices) {
                li { b class={ "flow " (shade(sample)) } { (sign(sample)) } (sample.sign().1) }
            }
            @if has_line(|_, line| is_culprit(line.verdict)) { li { i.stripe {} "a blamed port" } }
            @if has_line(|matrix, line| matrix.shows_fault_of_leaf(line)) {
                li { i.hatch {} "to or from a leaf that a finding names" }
            }
        }
    }
}

/// The matrices, if there were flows.
pub(super) fn figures(report: &Report) -> Markup {
    let matrices = matrix::matrices(report, ROOM);
    let (drawn, others) = matrices.split_at(matrices.len().min(MOST_RAILS));
    let troubled = drawn.iter().filter(|matrix| matrix.is_troubled()).count();
    let (unfolded, folded) = drawn.split_at(troubled.max(MOST_RAILS_UNFOLDED).min(drawn.len()));
    html! {
        @if !drawn.is_empty() {
            div #pairs {
                h3 { "Pairs" }
                p { small { (matrix::caption(drawn)) " Point at a cell for its figures." } }
                (legend(drawn))
                div.tiles { @for each in unfolded { (figure(each)) } }
                @if !folded.is_empty() {
                    details {
                        summary { (count(folded.len(), "more rail")) ", where every port passed" }
                        div.tiles { @for each in folded { (figure(each)) } }
                    }
                }
                @if !others.is_empty() { p { (printable(&matrix::left_out(others))) } }
            }
        }
    }
}
