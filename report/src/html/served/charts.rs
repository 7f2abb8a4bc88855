//! Charts of cards' figures from run to run, as SVG that needs no script.

use std::collections::BTreeMap;

use fleet_diagnosis::{FigureState, MeasuredRun, Verdict, timestamp};
use fleet_proto::text::printable;
use maud::{Markup, html};

use crate::history::figures::{COUNTERS, GAUGES, Gauge, date};

const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 150.0;
/// The edges of the plot.
const LEFT: f64 = 46.0;
const RIGHT: f64 = 352.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 128.0;
/// How far a label stands from the plot, and how far down it goes to be level with its line.
const LABEL_GAP: f64 = 6.0;
const LABEL_DROP: f64 = 4.0;
/// An axis spans at least this share of its highest value, so that noise does not look like a swing.
const LEAST_SPAN: f64 = 0.2;
/// The style sheet has this many colours of line.
const COLOURS: usize = 8;
/// Runs that lie closer together than this are labelled with their times, and not their dates.
const DAY_MS: u64 = 24 * 3600 * 1000;

/// The runs of one card, or of one slot.
pub(super) struct Series<'a> {
    pub name: &'a str,
    /// Oldest first.
    pub runs: Vec<&'a MeasuredRun>,
}

/// Places times and values in the plot.
struct Axes {
    first_ms: u64,
    last_ms: u64,
    low: f64,
    high: f64,
}

impl Axes {
    /// `None` if no run has the figure. All charts of a page share their axis of time.
    fn of(gauge: &Gauge, all: &[Series<'_>], from_zero: bool) -> Option<Self> {
        let runs = || all.iter().flat_map(|series| &series.runs);
        let usuals = runs().filter_map(|run| gauge.usual_value(run));
        let values: Vec<_> = runs()
            .filter_map(|run| gauge.of(run))
            .chain(usuals)
            .collect();
        let most = values
            .iter()
            .copied()
            .reduce(f64::max)
            .filter(|&most| most > 0.0)?;
        let ceiling_of_least = if from_zero {
            0.0
        } else {
            (1.0 - LEAST_SPAN) * most
        };
        let least = values.into_iter().fold(ceiling_of_least, f64::min);
        // An even number of round steps gives the middle line a round value too.
        let step = 2.0
            * 10f64.powf(((most - least) / 4.0).log10().floor().max(if from_zero {
                0.0
            } else {
                -1.0
            }));
        Some(Self {
            first_ms: runs().map(|run| run.unix_ms).min()?,
            last_ms: runs().map(|run| run.unix_ms).max()?,
            low: (least / step).floor() * step,
            high: ((most / step).floor() + 1.0) * step,
        })
    }

    fn x(&self, unix_ms: u64) -> f64 {
        let share = match self.last_ms - self.first_ms {
            0 => 0.5,
            span_ms => (unix_ms - self.first_ms) as f64 / span_ms as f64,
        };
        (LEFT + share * (RIGHT - LEFT)).round()
    }

    fn y(&self, value: f64) -> f64 {
        let share = (value - self.low) / (self.high - self.low);
        (BOTTOM - share * (BOTTOM - TOP)).round()
    }

    fn time_label(&self, unix_ms: u64) -> String {
        let time = timestamp(unix_ms);
        if self.last_ms - self.first_ms < DAY_MS {
            time
        } else {
            date(&time).into()
        }
    }

    fn grid(&self, gauge: &Gauge) -> Markup {
        html! {
            @for value in [self.low, (self.low + self.high) / 2.0, self.high] {
                @let y = self.y(value);
                path.grid d={ "M" (LEFT) " " (y) "H" (RIGHT) } {}
                text x=(LEFT - LABEL_GAP) y=(y + LABEL_DROP) text-anchor="end" { (gauge.text(value)) }
            }
            text x=(LEFT) y=(HEIGHT - LABEL_DROP) { (self.time_label(self.first_ms)) }
            text x=(RIGHT) y=(HEIGHT - LABEL_DROP) text-anchor="end" { (self.time_label(self.last_ms)) }
        }
    }

    /// The path through the runs that have a value.
    fn path(
        &self,
        runs: &[&MeasuredRun],
        value: impl Fn(&MeasuredRun) -> Option<f64>,
    ) -> Option<String> {
        let corner =
            |run: &&MeasuredRun| Some(format!("{} {}", self.x(run.unix_ms), self.y(value(run)?)));
        let corners: Vec<_> = runs.iter().filter_map(corner).collect();
        (corners.len() > 1).then(|| format!("M{}", corners.join("L")))
    }
}

/// Only runs of the same suite and budget are joined by a line, since others measure otherwise.
fn like_runs<'a>(series: &Series<'a>) -> impl Iterator<Item = Vec<&'a MeasuredRun>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &run in &series.runs {
        let key = (&run.suite, run.budget_seconds.to_bits());
        groups.entry(key).or_default().push(run);
    }
    groups.into_values()
}

fn point(gauge: &Gauge, axes: &Axes, name: &str, run: &MeasuredRun) -> Option<Markup> {
    let value = gauge.of(run)?;
    let state = gauge.usual(run).map(|usual| usual.state);
    let is_off = matches!(state, Some(FigureState::Watched | FigureState::Drifted));
    let is_unwell = [Verdict::Fail, Verdict::Suspect]
        .map(|verdict| verdict.to_string())
        .contains(&run.verdict);
    let tip = format!(
        "{name}: {} in run {} ({}, {}), {}",
        gauge.text(value),
        run.run,
        run.suite,
        date(&run.time),
        run.verdict
    );
    let radius = if is_off || is_unwell { 4 } else { 2 };
    Some(html! {
        circle.off[is_off].unwell[is_unwell] cx=(axes.x(run.unix_ms)) cy=(axes.y(value)) r=(radius) {
            title { (printable(&tip)) }
        }
    })
}

fn colour(position: usize) -> String {
    format!("series series-{}", position % COLOURS)
}

fn chart(caption: &str, gauge: &Gauge, all: &[Series<'_>], from_zero: bool) -> Option<Markup> {
    let axes = Axes::of(gauge, all, from_zero)?;
    // The baselines of several cards would hide their lines.
    let shows_baseline = all.len() == 1;
    Some(html! {
        figure {
            figcaption { (caption) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(caption) {
                (axes.grid(gauge))
                @for (position, series) in all.iter().enumerate() {
                    g class=(colour(position)) {
                        @for runs in like_runs(series) {
                            @let baseline = axes.path(&runs, |run| gauge.usual_value(run));
                            @if let Some(path) = baseline.filter(|_| shows_baseline) { path.median d=(path) {} }
                            @if let Some(path) = axes.path(&runs, |run| gauge.of(run)) { path.line d=(path) {} }
                        }
                        @for point in series.runs.iter().filter_map(|run| point(gauge, &axes, series.name, run)) {
                            (point)
                        }
                    }
                }
            }
        }
    })
}

/// A chart for each figure that was measured, and for each count of errors that is not always zero.
pub(super) fn section(all: &[Series<'_>]) -> Markup {
    let of_gauges = GAUGES
        .iter()
        .filter_map(|gauge| chart(gauge.caption, gauge, all, false));
    let of_counters = COUNTERS.iter().filter_map(|counter| {
        chart(
            &format!("Count of {}s", counter.caption),
            counter,
            all,
            true,
        )
    });
    let charts: Vec<_> = of_gauges.chain(of_counters).collect();
    html! {
        @if !charts.is_empty() {
            section #trends {
                h2 { "From run to run" }
                @if all.len() > 1 {
                    ul.legend {
                        @for (position, series) in all.iter().enumerate() {
                            li { i class=(colour(position)) {} (printable(series.name)) }
                        }
                    }
                }
                div.charts { @for chart in charts { (chart) } }
                small {
                    "A line joins the runs of one suite and budget. "
                    @if all.len() == 1 { "The dashed line is the card's baseline. " }
                    "A yellow point is far from the baseline, and a red ring is a run that ended "
                    "suspect or failed."
                }
            }
        }
    }
}
