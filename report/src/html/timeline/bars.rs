//! One row of the timeline as SVG: a bar for each step, whose lower part is the runs that failed.
//!
//! The picture is stretched to the width of its row, so it holds no text but its tooltips.

use fleet_diagnosis::TimelineRow;
use fleet_proto::text::{count, printable};
use maud::{Markup, html};

use super::axis::Axis;
use crate::analysis::times;

/// The picture's own units. It is as wide as its steps.
const HEIGHT: f64 = 100.0;
const STEP_WIDTH: usize = 10;
const BAR_WIDTH: usize = 9;
/// One crash among a hundred runs must still show. This is a pixel or more.
const LEAST_HEIGHT: f64 = 3.0;

/// The runs of one step.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub runs: u32,
    pub failed: u32,
}

/// A row's steps. If its lists are of unequal length, only the steps that both have.
pub(super) fn steps(row: &TimelineRow) -> impl Iterator<Item = Step> {
    let counts = row.runs.iter().zip(&row.failed);
    counts.map(|(&runs, &failed)| Step {
        runs,
        failed: failed.min(runs),
    })
}

/// How many runs the row's tallest bar stands for.
pub(super) fn most_runs(row: &TimelineRow) -> u32 {
    steps(row).map(|step| step.runs).max().unwrap_or(0)
}

/// What befell the runs that a row counts as failed, as in "3 of 20 runs timed out".
pub(super) fn tally(row: &TimelineRow, failed: u64, runs: u64) -> String {
    let befell = match &*row.counts {
        "timeouts" => "timed out",
        "crashes" => "crashed",
        _ => "failed",
    };
    format!("{failed} of {} {befell}", count(runs, "run"))
}

fn rectangle(class: &str, index: usize, height: f64) -> Markup {
    let height = height.max(LEAST_HEIGHT).round();
    html! {
        rect class=(class) x=(index * STEP_WIDTH) y=(HEIGHT - height)
            width=(BAR_WIDTH) height=(height) {}
    }
}

fn bar(index: usize, step: Step, most_runs: u32) -> Markup {
    // On a linear scale, one storm of retries would flatten every other bar.
    let height = HEIGHT * (f64::from(step.runs) / f64::from(most_runs)).sqrt();
    let failed_share = f64::from(step.failed) / f64::from(step.runs);
    html! {
        (rectangle("ran", index, height))
        @if step.failed > 0 { (rectangle("failed", index, height * failed_share)) }
    }
}

/// Draws a row. `description` stands for it to a reader who cannot see it.
pub(super) fn picture(row: &TimelineRow, axis: &Axis, description: &str) -> Markup {
    let most_runs = most_runs(row);
    let view = format!("0 0 {} {HEIGHT}", axis.steps * STEP_WIDTH);
    html! {
        svg.bars viewBox=(view) preserveAspectRatio="none" role="img"
            aria-label=(printable(description)) {
            @for (index, step) in steps(row).enumerate().filter(|(_, step)| step.runs > 0) {
                g {
                    title {
                        "From " (times::moment(axis.start_of(index))) ": "
                        (tally(row, step.failed.into(), step.runs.into()))
                    }
                    (bar(index, step, most_runs))
                }
            }
        }
    }
}
