//! A card's figures from run to run: what is kept of them, and how a history gives them.

use std::collections::HashMap;

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, Measurement, Run, Usual};
use serde::{Deserialize, Serialize};

use crate::device::{known, rounded};
use crate::drift::state_of;
use crate::{
    Code, Device, FigureName, FigureState, Health, Property, Report, Speeds, baseline_id, timestamp,
};

/// What one burn-in measured on one card.
pub struct MeasuredCard {
    /// The card's UUID.
    pub uuid: String,
    /// Its id in that run.
    pub device: String,
    /// Its figures, with the baseline that they leave.
    pub measurement: Measurement,
}

/// The figures of each card that a burn-in loaded. `report` has to be freshly judged.
pub fn measurements_of_run(run: &Run, report: &Report) -> Vec<MeasuredCard> {
    let Some(spec) = run.burn_in() else {
        return Vec::new();
    };
    let suite = if spec.own_suite || spec.is_whole_suite() {
        spec.suite.clone()
    } else {
        format!("part of {}", spec.suite)
    };
    let nodes = report.nodes.iter();
    let drivers: HashMap<_, _> = nodes.map(|node| (&node.name, &node.driver)).collect();
    let trends = report.trends.iter();
    let baselines: HashMap<_, _> = trends.map(|trend| (&trend.device, &trend.next)).collect();
    let measured = |card: &Device| {
        let driver = drivers.get(&card.node).and_then(|&driver| driver.clone());
        Some(MeasuredCard {
            uuid: card.uuid.clone()?,
            device: card.id.clone(),
            measurement: Measurement {
                suite: suite.clone(),
                budget_ms: spec.duration_ms,
                driver: driver.unwrap_or_default(),
                baseline: baselines.get(&card.id).map(|&next| next.clone()),
                ..figures_of(card)
            },
        })
    };
    let loaded = report.devices.iter().filter(|card| was_loaded(card));
    loaded.filter_map(measured).collect()
}

/// The figures of a test that was cancelled, or that gave way to a job, would only mislead.
fn was_loaded(card: &Device) -> bool {
    let reason = card.reason.as_deref().and_then(Code::from_id);
    let was_cut_short = reason.is_some_and(|code| code.has(Property::MereAbsence));
    !card.tests.is_empty() && !was_cut_short
}

fn figures_of(card: &Device) -> Measurement {
    let speeds = card.speeds.as_deref().map(Speeds::all).unwrap_or_default();
    let [memory, fp32, tensor, pcie, peer] = speeds.map(|speed| Some(speed?.measured));
    let counter = |field: fn(&Health) -> Option<u64>| field(card.health.as_ref()?);
    let wrong_values = card.tests.iter().map(|test| test.wrong);
    let telemetry = card.telemetry.as_ref();
    Measurement {
        verdict: card.verdict.to_string(),
        memory_gb_per_s: memory,
        fp32_gflop_per_s: fp32,
        tensor_gflop_per_s: tensor,
        pcie_gb_per_s: pcie,
        peer_gb_per_s: peer,
        peak_temperature_c: card.peak_c().map(|celsius| celsius as f32),
        heating_power_w: telemetry.and_then(|telemetry| telemetry.heating_power_w),
        wrong_values: wrong_values.fold(0, u64::saturating_add),
        ecc_corrected: counter(|health| health.ecc_corrected),
        ecc_uncorrected: counter(|health| health.ecc_uncorrected),
        pcie_replays: counter(|health| health.pcie_replays),
        nvlink_errors: counter(|health| health.nvlink_errors),
        remapped_rows: counter(|health| health.remapped_rows),
        retired_pages: counter(|health| health.retired_pages),
        ..Measurement::default()
    }
}

/// A card's figures in one burn-in, as its history gives them. What was not measured is null.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct MeasuredRun {
    /// When the run ended, as RFC 3339 in UTC.
    pub time: String,
    /// The same in milliseconds since 1970.
    pub unix_ms: u64,
    /// The run's number. The run itself may have been dropped since.
    pub run: u64,
    /// The id that the card had then.
    pub device: String,
    /// The name of the suite, or "part of" it if only some of its tests were chosen.
    pub suite: String,
    /// The time that the card was given.
    pub budget_seconds: f64,
    /// The card's verdict.
    pub verdict: String,
    /// The version of its driver.
    pub driver: Option<String>,
    /// The speed of its memory.
    pub memory_gb_per_s: Option<f32>,
    /// The speed of its fp32 arithmetic.
    pub fp32_gflop_per_s: Option<f32>,
    /// The speed of its tensor cores in fp16.
    pub tensor_gflop_per_s: Option<f32>,
    /// The speed of its copies with the host.
    pub pcie_gb_per_s: Option<f32>,
    /// The speed of its copies with the card that it reaches fastest.
    pub peer_gb_per_s: Option<f32>,
    /// Its highest temperature.
    pub peak_temperature_c: Option<f32>,
    /// Its mean power while it was heated.
    pub heating_power_w: Option<u32>,
    /// How many values it got wrong.
    pub wrong_values: u64,
    /// How many memory errors ECC corrected during the test.
    pub ecc_corrected: Option<u64>,
    /// How many uncorrectable memory errors it had during the test.
    pub ecc_uncorrected: Option<u64>,
    /// How many packets its PCIe link replayed during the test.
    pub pcie_replays: Option<u64>,
    /// How many errors its NVLinks counted during the test.
    pub nvlink_errors: Option<u64>,
    /// How many rows of memory it had replaced in its life.
    pub remapped_rows: Option<u64>,
    /// How many pages of memory it had retired in its life.
    pub retired_pages: Option<u64>,
    /// An id of the run's conditions, as in the report. Null if the card had some other finding.
    pub baseline: Option<String>,
    /// What was usual under those conditions, once this run had been taken in.
    pub usual: Vec<UsualFigure>,
    /// Whether an operator has had the card's baselines learnt anew since.
    pub baseline_dropped: bool,
}

/// One figure of a baseline.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct UsualFigure {
    /// Which figure it is.
    pub name: FigureName,
    /// Its mean in the runs that it was learnt from.
    pub value: f32,
    /// How many runs those were.
    pub runs: u32,
    /// Where the card stood against it.
    pub state: FigureState,
}

impl UsualFigure {
    fn of(usual: &Usual) -> Option<Self> {
        Some(Self {
            name: FigureName::of(usual.figure())?,
            value: rounded(usual.mean.into(), 1) as f32,
            runs: usual.runs,
            state: state_of(usual),
        })
    }
}

/// Takes a card's next event into the list of its runs. Most kinds change nothing.
pub(super) fn add_to_runs(runs: &mut Vec<MeasuredRun>, event: &CardEvent) {
    runs.extend(MeasuredRun::of(event));
    if event.kind() == Kind::NewBaseline {
        for run in runs {
            run.baseline_dropped = true;
        }
    }
}

impl MeasuredRun {
    /// `None` for an event of another kind.
    fn of(event: &CardEvent) -> Option<Self> {
        let measured = event.measurement.as_ref()?;
        let baseline = measured.baseline.as_ref();
        let usuals = baseline.iter().flat_map(|baseline| &baseline.figures);
        Some(Self {
            time: timestamp(event.unix_ms),
            unix_ms: event.unix_ms,
            run: event.run,
            device: event.device.clone(),
            suite: measured.suite.clone(),
            budget_seconds: measured.budget_ms as f64 / 1000.0,
            verdict: measured.verdict.clone(),
            driver: known(&measured.driver),
            memory_gb_per_s: measured.memory_gb_per_s,
            fp32_gflop_per_s: measured.fp32_gflop_per_s,
            tensor_gflop_per_s: measured.tensor_gflop_per_s,
            pcie_gb_per_s: measured.pcie_gb_per_s,
            peer_gb_per_s: measured.peer_gb_per_s,
            peak_temperature_c: measured.peak_temperature_c,
            heating_power_w: measured.heating_power_w,
            wrong_values: measured.wrong_values,
            ecc_corrected: measured.ecc_corrected,
            ecc_uncorrected: measured.ecc_uncorrected,
            pcie_replays: measured.pcie_replays,
            nvlink_errors: measured.nvlink_errors,
            remapped_rows: measured.remapped_rows,
            retired_pages: measured.retired_pages,
            baseline: baseline.map(|baseline| baseline_id(baseline.conditions)),
            usual: usuals.filter_map(UsualFigure::of).collect(),
            baseline_dropped: false,
        })
    }
}
