//! The timeline: runs and failures over time, for the fleet and for each named node or card.
//!
//! The bars are SVG. The labels and marks are HTML, so that they keep their size at any width.

mod axis;
mod bars;

use fleet_diagnosis::{Report, TimelineRow};
use fleet_proto::text::{count, printable, shorten};
use maud::{Markup, html};

use self::axis::{Axis, Period, Tick};
use super::analysis::standing_link;
use crate::analysis::standing::{Standing, Standings};
use crate::analysis::{left_out, times};
use crate::wording::first_few;

const MOST_ROWS: usize = 64;
/// The axis is repeated after so many rows, so that every screen and every sheet has one.
const ROWS_TO_AN_AXIS: usize = 12;
const MOST_MARKS_IN_A_ROW: usize = 120;
const MOST_OUTAGES_LISTED: usize = 10;
const MOST_NAME_CHARACTERS: usize = 60;
/// A tick's label stands to its right. Past the first of these it has no room in a narrow
/// window, and past the second in any.
const LAST_NARROW_LABEL_PERCENT: f64 = 80.0;
const LAST_LABEL_PERCENT: f64 = 91.0;
/// A narrow window shows every other label if there are more than these.
const MOST_NARROW_LABELS: usize = 4;

/// What a row is of, which decides how its marks look.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Fleet,
    Finding,
    PastFault,
    Watched,
}

impl Subject {
    const ALL: [Self; 4] = [Self::Fleet, Self::Finding, Self::PastFault, Self::Watched];

    /// A word of a later version is drawn as the weakest claim.
    fn of(row: &TimelineRow) -> Self {
        match &*row.shown_as {
            "fleet" => Self::Fleet,
            "finding" => Self::Finding,
            "past-fault" => Self::PastFault,
            _ => Self::Watched,
        }
    }

    /// The CSS class of its marks.
    fn class(self) -> &'static str {
        match self {
            Self::Fleet => "outage",
            Self::Finding => "present",
            Self::PastFault => "past",
            Self::Watched => "watched",
        }
    }

    /// What its marks stand for.
    fn mark_name(self) -> &'static str {
        match self {
            Self::Fleet => "Outage",
            Self::Finding => "Fault",
            Self::PastFault => "Past fault",
            Self::Watched => "Suspected fault",
        }
    }
}

/// A row with the marks of it that can be drawn.
struct Lane<'a> {
    row: &'a TimelineRow,
    subject: Subject,
    periods: Vec<Period>,
}

impl<'a> Lane<'a> {
    fn new(row: &'a TimelineRow, axis: &Axis) -> Self {
        let periods = row.marks.iter().filter_map(|mark| axis.period(mark));
        Self {
            row,
            subject: Subject::of(row),
            periods: periods.take(MOST_MARKS_IN_A_ROW).collect(),
        }
    }

    fn name(&self) -> String {
        match self.subject {
            Subject::Fleet => "Whole fleet".into(),
            _ => shorten(&self.row.name, MOST_NAME_CHARACTERS),
        }
    }

    /// "263 of 503 runs failed".
    fn totals(&self) -> String {
        let steps = || bars::steps(self.row);
        let runs = steps().map(|step| u64::from(step.runs)).sum();
        let failed = steps().map(|step| u64::from(step.failed)).sum();
        bars::tally(self.row, failed, runs)
    }

    /// All that the row shows at a glance, in words.
    fn description(&self) -> String {
        let mut text = format!("{}: {}.", self.name(), self.totals());
        for &period in &self.periods {
            text += &format!(" {}: {}.", self.subject.mark_name(), from_to(period));
        }
        text
    }

    /// Where the page tells of the row's fault. `None` for the fleet.
    fn standing(&self, standings: &Standings<'_>) -> Option<Standing> {
        match self.subject {
            Subject::Fleet => None,
            Subject::Finding => Some(standings.of_place(&self.row.name)),
            Subject::PastFault => Some(Standing::PastFault),
            Subject::Watched => Some(Standing::Watched),
        }
    }
}

fn from_to(period: Period) -> String {
    let began = times::moment(period.began);
    let last_seen = times::moment(period.last_seen);
    format!("{began} to {last_seen}{}", times::zone(period.began))
}

/// The style that puts an element over a period.
fn placed(period: Period, axis: &Axis) -> String {
    let left = axis.percent(period.began);
    let width = axis.percent(period.last_seen) - left;
    format!("left:{left:.2}%;width:{width:.2}%")
}

fn at_tick(tick: &Tick) -> String {
    format!("left:{:.2}%", tick.percent)
}

/// What is behind every row. The outages are, since they explain failures on any node.
fn backdrop(axis: &Axis, outages: &[Period]) -> Markup {
    html! {
        @for tick in axis.ticks() { i.rule style=(at_tick(&tick)) {} }
        @for &outage in outages { i.shade style=(placed(outage, axis)) {} }
    }
}

fn lane(lane: &Lane<'_>, axis: &Axis, backdrop: &Markup, standings: &Standings<'_>) -> Markup {
    html! {
        div.lane.fleet[lane.subject == Subject::Fleet] {
            div.label {
                b { (printable(&lane.name())) }
                @if let Some(standing) = lane.standing(standings) {
                    " " small { (standing_link(standing)) }
                }
                " " small.totals { (lane.totals()) }
                @if lane.subject == Subject::Fleet {
                    @let most_runs = count(bars::most_runs(lane.row), "run");
                    " " small.totals { "(tallest bar: " (most_runs) ")" }
                }
            }
            div.plot {
                (backdrop)
                @for &period in &lane.periods {
                    i class={ "period " (lane.subject.class()) } style=(placed(period, axis))
                        title={ (lane.subject.mark_name()) ": " (from_to(period)) } {}
                }
                (bars::picture(lane.row, axis, &lane.description()))
            }
        }
    }
}

fn tick_labels(axis: &Axis) -> Markup {
    let mut ticks = axis.ticks();
    ticks.retain(|tick| tick.percent <= LAST_LABEL_PERCENT);
    let is_crowded = ticks.len() > MOST_NARROW_LABELS;
    html! {
        div.axis aria-hidden="true" {
            @for (index, tick) in ticks.iter().enumerate() {
                @let is_thinned = is_crowded && index % 2 == 1;
                @let needs_room = is_thinned || tick.percent > LAST_NARROW_LABEL_PERCENT;
                span.wide-only[needs_room] style=(at_tick(tick)) { (tick.label) }
            }
        }
    }
}

/// Explains the bars, and only those marks that the picture has.
fn legend(lanes: &[Lane<'_>]) -> Markup {
    let is_marked = |subject: &Subject| {
        let mut marked = lanes.iter().filter(|lane| !lane.periods.is_empty());
        marked.any(|lane| lane.subject == *subject)
    };
    html! {
        ul.legend {
            li { i.ran {} "Runs" }
            li { i.failed {} "Share that failed" }
            @for subject in Subject::ALL.into_iter().filter(is_marked) {
                li { i class={ "period " (subject.class()) } {} (subject.mark_name()) }
            }
        }
    }
}

fn caption(axis: &Axis) -> String {
    let whole = from_to(Period {
        began: axis.start,
        last_seen: axis.end,
    });
    let step = times::length(axis.step_seconds);
    format!(
        "From {whole}. Each bar is {step}. A taller bar has more runs, on a square-root scale \
         for each row. A mark goes from a fault's first failure to its last."
    )
}

/// An outage is too brief for its times to be read off the axis.
fn outage_times(outages: &[Period]) -> Markup {
    let listed: Vec<_> = outages.iter().copied().map(from_to).collect();
    let listed = first_few(&listed, MOST_OUTAGES_LISTED);
    html! {
        @if !outages.is_empty() {
            p { small { (count(outages.len(), "outage")) ": " (listed) "." } }
        }
    }
}

fn picture(rows: &[TimelineRow], axis: &Axis, standings: &Standings<'_>) -> Markup {
    let shown = rows.iter().take(MOST_ROWS);
    let lanes: Vec<_> = shown.map(|row| Lane::new(row, axis)).collect();
    let fleet = lanes.iter().find(|lane| lane.subject == Subject::Fleet);
    let outages = fleet.map(|fleet| &fleet.periods[..]).unwrap_or_default();
    let backdrop = backdrop(axis, outages);
    html! {
        p.caption { small { (caption(axis)) } }
        (legend(&lanes))
        @for block in lanes.chunks(ROWS_TO_AN_AXIS) {
            div.lanes {
                @for shown in block { (lane(shown, axis, &backdrop, standings)) }
                (tick_labels(axis))
            }
        }
        (outage_times(outages))
        @if let Some(more) = left_out(rows.len(), MOST_ROWS) { p { (more) } }
    }
}

/// The timeline, if the report has one.
pub(super) fn section(report: &Report) -> Markup {
    let analysis = report.analysis.as_ref();
    let Some(timeline) = analysis.and_then(|analysis| analysis.timeline.as_ref()) else {
        return html! {};
    };
    let standings = Standings::of(report).unwrap_or_default();
    html! {
        section #timeline {
            h2 { "Timeline" }
            @match Axis::of(timeline) {
                Some(axis) => { (picture(&timeline.rows, &axis, &standings)) }
                None => { p { "The timeline in this report is damaged, and cannot be drawn." } }
            }
        }
    }
}
