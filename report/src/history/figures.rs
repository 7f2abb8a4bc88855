//! A card's figures from run to run, in the words and columns that the terminal and the pages share.

use fleet_diagnosis::{FEWEST_BASELINE_RUNS, FigureName, FigureState, MeasuredRun, UsualFigure};
use fleet_proto::text::count;

use crate::wording::comma_list;

/// The titles over [`cells`].
pub(crate) const HEADER: [&str; 12] = [
    "Date", "Run", "Suite", "Verdict", "Memory", "FP32", "Tensor", "PCIe", "Peer", "Temp", "Power",
    "Errors",
];
/// What to print under a table of [`cells`].
pub(crate) const UNITS: &str = "Memory, PCIe and Peer are in GB/s, and FP32 and Tensor in TFLOP/s. \
    Temp is the peak in C, and Power the mean in W while heating.";

const GFLOPS_IN_A_TFLOP: f64 = 1000.0;
/// Speeds below this get one decimal place.
const LEAST_WHOLE_SPEED: f64 = 100.0;

/// One figure that is followed from run to run.
pub(crate) struct Gauge {
    /// Its name with its unit.
    pub caption: &'static str,
    select: fn(&MeasuredRun) -> Option<f64>,
    /// Turns the history's unit into the one shown.
    divisor: f64,
    /// Its name in a baseline, if it is judged.
    name: Option<FigureName>,
    /// Whether its values are whole numbers.
    is_whole: bool,
}

const fn speed(
    caption: &'static str,
    select: fn(&MeasuredRun) -> Option<f64>,
    divisor: f64,
    name: Option<FigureName>,
) -> Gauge {
    Gauge {
        caption,
        select,
        divisor,
        name,
        is_whole: false,
    }
}

const fn whole(caption: &'static str, select: fn(&MeasuredRun) -> Option<f64>) -> Gauge {
    Gauge {
        is_whole: true,
        ..speed(caption, select, 1.0, None)
    }
}

/// In the order of [`HEADER`].
pub(crate) const GAUGES: [Gauge; 7] = [
    speed(
        "Memory, GB/s",
        |run| run.memory_gb_per_s.map(f64::from),
        1.0,
        Some(FigureName::MemoryGbPerS),
    ),
    speed(
        "FP32, TFLOP/s",
        |run| run.fp32_gflop_per_s.map(f64::from),
        GFLOPS_IN_A_TFLOP,
        Some(FigureName::Fp32GflopPerS),
    ),
    speed(
        "Tensor, TFLOP/s",
        |run| run.tensor_gflop_per_s.map(f64::from),
        GFLOPS_IN_A_TFLOP,
        Some(FigureName::TensorGflopPerS),
    ),
    speed(
        "PCIe, GB/s",
        |run| run.pcie_gb_per_s.map(f64::from),
        1.0,
        None,
    ),
    speed(
        "Card to card, GB/s",
        |run| run.peer_gb_per_s.map(f64::from),
        1.0,
        None,
    ),
    Gauge {
        name: Some(FigureName::PeakTemperatureC),
        ..whole("Peak temperature, C", |run| {
            run.peak_temperature_c.map(f64::from)
        })
    },
    whole("Power while heating, W", |run| {
        run.heating_power_w.map(f64::from)
    }),
];

/// The counts of errors. Each caption is a noun, which takes an `s` for more than one.
pub(crate) const COUNTERS: [Gauge; 7] = [
    whole("wrong value", |run| Some(run.wrong_values as f64)),
    whole("uncorrectable error", |run| {
        Some(run.ecc_uncorrected? as f64)
    }),
    whole("corrected error", |run| Some(run.ecc_corrected? as f64)),
    whole("PCIe replay", |run| Some(run.pcie_replays? as f64)),
    whole("NVLink error", |run| Some(run.nvlink_errors? as f64)),
    whole("remapped row", |run| Some(run.remapped_rows? as f64)),
    whole("retired page", |run| Some(run.retired_pages? as f64)),
];

impl Gauge {
    /// Its value in a run, in the unit of its caption.
    pub(crate) fn of(&self, run: &MeasuredRun) -> Option<f64> {
        let value = (self.select)(run)? / self.divisor;
        value.is_finite().then_some(value)
    }

    /// Its baseline after a run, once that has been learnt.
    pub(crate) fn usual<'a>(&self, run: &'a MeasuredRun) -> Option<&'a UsualFigure> {
        let mut learnt = run
            .usual
            .iter()
            .filter(|usual| usual.state != FigureState::Learning);
        learnt.find(|usual| Some(usual.name) == self.name)
    }

    /// The value of that baseline, in the unit of its caption.
    pub(crate) fn usual_value(&self, run: &MeasuredRun) -> Option<f64> {
        Some(f64::from(self.usual(run)?.value) / self.divisor)
    }

    pub(crate) fn text(&self, value: f64) -> String {
        if self.is_whole || value >= LEAST_WHOLE_SPEED {
            format!("{value:.0}")
        } else {
            format!("{value:.1}")
        }
    }
}

/// The day of a time in RFC 3339.
pub(crate) fn date(time: &str) -> &str {
    time.split_once('T').map_or(time, |(date, _)| date)
}

fn errors(run: &MeasuredRun) -> String {
    let counted = |counter: &Gauge| {
        let number = counter.of(run).filter(|&number| number > 0.0)?;
        Some(count(number as u64, counter.caption))
    };
    comma_list(COUNTERS.iter().filter_map(counted))
}

/// One run's row under [`HEADER`].
pub(crate) fn cells(run: &MeasuredRun) -> [String; 12] {
    let cell = |gauge: &Gauge| gauge.of(run).map_or("-".into(), |value| gauge.text(value));
    let [memory, fp32, tensor, pcie, peer, temperature, power] = GAUGES.each_ref().map(cell);
    [
        date(&run.time).into(),
        run.run.to_string(),
        run.suite.clone(),
        run.verdict.clone(),
        memory,
        fp32,
        tensor,
        pcie,
        peer,
        temperature,
        power,
        errors(run),
    ]
}

/// Says how the card stood against its own past, in the last run that says anything of that.
pub(crate) fn standing(runs: &[MeasuredRun]) -> Option<String> {
    let run = runs.iter().rfind(|run| !run.usual.is_empty())?;
    let usual_values = |state: FigureState| {
        let figures = run.usual.iter().filter(|usual| usual.state == state);
        let described = |usual: &UsualFigure| {
            format!(
                "{} of {}",
                usual.name.noun(),
                usual.name.with_unit(usual.value)
            )
        };
        Some(comma_list(figures.map(described))).filter(|list| !list.is_empty())
    };
    let number = run.run;
    if run.baseline_dropped {
        return Some(format!(
            "Its baselines are being learnt anew, from the runs after {number}."
        ));
    }
    if let Some(usual) = usual_values(FigureState::Drifted) {
        return Some(format!(
            "DRIFTED: in run {number} it was again far from its usual {usual}."
        ));
    }
    if let Some(usual) = usual_values(FigureState::Watched) {
        return Some(format!(
            "In run {number} it was far from its usual {usual}. Three such tests in a row make \
             it suspect."
        ));
    }
    if let Some(usual) = usual_values(FigureState::Steady) {
        return Some(format!("In run {number} it kept to its usual {usual}."));
    }
    let runs = run.usual.iter().map(|usual| usual.runs).max()?;
    Some(format!(
        "Its baseline has {runs} of the {FEWEST_BASELINE_RUNS} like tests that it needs."
    ))
}
