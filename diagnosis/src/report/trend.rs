//! The part of the report that sets a card against its own past.

use fleet_proto::Baseline;
use fleet_proto::usual::Figure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::terms::as_plain_enum;
use crate::device::rounded;
use crate::drift::state_of;

/// How a card's first test compares with its earlier ones under the same conditions.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Trend {
    /// The card's id.
    pub device: String,
    /// An id of the conditions. Runs that have the same id share a baseline.
    pub baseline: String,
    /// The figures that were compared. It is empty while the baseline is being learnt.
    pub figures: Vec<ComparedFigure>,
    /// What this run leaves for the next. Only a report that has just been judged has it.
    #[serde(skip)]
    pub(crate) next: Baseline,
}

impl Trend {
    /// Whether a figure that had drifted was not measured this time, so that nothing clears it.
    pub(crate) fn lacks_a_drifted_figure(&self) -> bool {
        let usuals = self.next.figures.iter();
        let drifted = usuals.filter(|usual| state_of(usual) == FigureState::Drifted);
        let mut names = drifted.filter_map(|usual| FigureName::of(usual.figure()));
        names.any(|name| self.figures.iter().all(|figure| figure.name != name))
    }
}

/// The digest of a baseline's conditions, as reports and histories give it.
pub fn baseline_id(conditions: u64) -> String {
    format!("{conditions:016x}")
}

/// One figure of a card, beside what is usual for it. The changes and the limit are in percent for
/// a speed, and in degrees for a temperature.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ComparedFigure {
    /// Which figure it is.
    pub name: FigureName,
    /// Its value in this run.
    pub measured: f32,
    /// Its mean in the runs that the baseline was learnt from.
    pub usual: f32,
    /// How many runs those were.
    pub runs: u32,
    /// How much slower or hotter the card was. It is negative for an improvement.
    pub worse_by: f32,
    /// The change that its peers share, or that a warmer start or a higher power explains.
    pub explained: f32,
    /// The most that may be left unexplained.
    pub limit: f32,
    /// What follows from that.
    pub state: FigureState,
}

impl ComparedFigure {
    /// The part of the change that is the card's own.
    pub fn unexplained(&self) -> f32 {
        self.worse_by - self.explained
    }

    pub(crate) fn rounded(self) -> Self {
        let shown = |value: f32| rounded(value.into(), 1) as f32;
        Self {
            measured: shown(self.measured),
            usual: shown(self.usual),
            worse_by: shown(self.worse_by),
            explained: shown(self.explained),
            limit: shown(self.limit),
            ..self
        }
    }
}

/// The figures that are compared with a card's own past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(transform = as_plain_enum)]
pub enum FigureName {
    /// The speed of its memory, in the march test.
    MemoryGbPerS,
    /// The speed of its fp32 arithmetic, in the matmul test.
    Fp32GflopPerS,
    /// The speed of its tensor cores in fp16.
    TensorGflopPerS,
    /// Its highest temperature under load.
    PeakTemperatureC,
}

impl FigureName {
    /// `None` for a figure that is stored only to explain another.
    pub(crate) fn of(figure: Figure) -> Option<Self> {
        match figure {
            Figure::MemoryGbPerS => Some(Self::MemoryGbPerS),
            Figure::Fp32GflopPerS => Some(Self::Fp32GflopPerS),
            Figure::TensorGflopPerS => Some(Self::TensorGflopPerS),
            Figure::PeakTemperatureC => Some(Self::PeakTemperatureC),
            Figure::CoolestTemperatureC | Figure::HeatingPowerW | Figure::Unspecified => None,
        }
    }

    /// Whether less of it is worse.
    pub fn is_speed(self) -> bool {
        self != Self::PeakTemperatureC
    }

    /// What a sentence calls it.
    pub fn noun(self) -> &'static str {
        match self {
            Self::MemoryGbPerS => "memory speed",
            Self::Fp32GflopPerS => "fp32 speed",
            Self::TensorGflopPerS => "tensor speed",
            Self::PeakTemperatureC => "peak temperature",
        }
    }

    /// A value of it with its unit.
    pub fn with_unit(self, value: f32) -> String {
        match self {
            Self::MemoryGbPerS => format!("{value:.0} GB/s"),
            Self::Fp32GflopPerS | Self::TensorGflopPerS => format!("{value:.0} GFLOP/s"),
            Self::PeakTemperatureC => format!("{value:.0} C"),
        }
    }
}

/// Where a figure stands against its baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(transform = as_plain_enum)]
pub enum FigureState {
    /// There have been too few runs to judge it by.
    Learning,
    /// It is within its limit.
    Steady,
    /// It has been beyond its limit in one or two runs in a row.
    Watched,
    /// It has been beyond its limit in three or more runs in a row.
    Drifted,
}
