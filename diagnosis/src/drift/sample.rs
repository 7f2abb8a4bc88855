//! Takes a card's figures from its first test, and the conditions that they hold under.

use fleet_proto::digest::sha256;
use fleet_proto::ids::DeviceId;
use fleet_proto::stress::Purpose;
use fleet_proto::usual::Figure;
use fleet_proto::{Baseline, BurnInSpec, Usual};

use crate::rules::holds_its_target;
use crate::speeds::Measure;
use crate::{Attempt, Evidence, Target};

/// NVML's reason for holding the clocks down: an operator has set them.
const CLOCKS_ARE_SET: u64 = 0x2;
/// The peak of a shorter test depends on how warm the card began, unless it has levelled off.
const SECONDS_TO_WARM_UP: f64 = 45.0;
/// No card has a larger figure, and the square of this one still fits an `f32`.
const LARGEST_FIGURE: f32 = 1e9;
/// The speeds of copies are left out. They depend on where the host puts its buffers, and on what
/// shares the link.
const SPEEDS: [(Figure, Measure); 3] = [
    (Figure::MemoryGbPerS, Measure::Memory),
    (Figure::Fp32GflopPerS, Measure::Fp32),
    (Figure::TensorGflopPerS, Measure::Tensor),
];

/// One card's figures in one run, beside its baseline.
pub(crate) struct Sample<'a> {
    pub(super) device: &'a str,
    pub(super) node: &'a str,
    /// A digest of the conditions that it can share with other cards.
    pub(super) setup: u64,
    /// A digest of those and of its slot.
    pub(super) conditions: u64,
    /// A digest of the versions of the driver and the agent.
    pub(super) software: u32,
    pub(super) values: Vec<(Figure, f32)>,
    /// What the last run under the same conditions left.
    pub(super) baseline: Option<&'a Baseline>,
}

impl<'a> Sample<'a> {
    /// `None` for a host, and for a card that has no UUID or no clean first test.
    pub(crate) fn of(evidence: &'a Evidence, card: &Target<'a>) -> Option<Self> {
        let gpu = card.gpu.as_ref().filter(|gpu| !gpu.uuid.is_empty())?;
        let first = card
            .attempt(Purpose::First)
            .filter(|first| first.is_clean())?;
        let inventory = &card.node.inventory;
        let setup = digest(&setup_of(card, first)?);
        let conditions = digest(&format!("{setup} {} {}", inventory.node, gpu.pci_address));
        let versions = format!("{} {}", inventory.driver_version(), inventory.agent_version);
        Some(Self {
            device: first.task.device(),
            node: card.node.name(),
            setup,
            conditions,
            software: digest(&versions) as u32,
            values: values_of(card, first),
            baseline: evidence.baselines.get(&card.id),
        })
    }

    pub(super) fn value(&self, wanted: Figure) -> Option<f32> {
        let (_, value) = self.values.iter().find(|(figure, _)| *figure == wanted)?;
        Some(*value)
    }

    pub(super) fn usual(&self, figure: Figure) -> Option<&'a Usual> {
        let mut usuals = self.baseline?.figures.iter();
        usuals.find(|usual| usual.figure() == figure && usual.mean > 0.0)
    }

    pub(super) fn has_new_software(&self) -> bool {
        self.baseline
            .is_some_and(|baseline| baseline.software != self.software)
    }
}

/// Which baseline a card's test has to be weighed against.
pub struct WantedBaseline {
    /// The card's id in the run, under which [`Evidence::baselines`] holds its baseline.
    pub device: DeviceId,
    /// The card's UUID.
    pub uuid: String,
    /// The digest of the conditions, as [`Baseline::conditions`] has it.
    pub conditions: u64,
}

/// The baselines that the store has to find before a burn-in is judged.
pub fn baselines_wanted(spec: &BurnInSpec, evidence: &Evidence) -> Vec<WantedBaseline> {
    let wanted = |card: Target<'_>| {
        let conditions = Sample::of(evidence, &card)?.conditions;
        Some(WantedBaseline {
            device: card.id,
            uuid: card.gpu?.uuid,
            conditions,
        })
    };
    evidence.targets(spec).filter_map(wanted).collect()
}

/// Baselines are stored under these digests, so a change to what goes into one starts them all anew.
fn digest(text: &str) -> u64 {
    let bytes = sha256(text.as_bytes()).into_iter().take(size_of::<u64>());
    bytes.fold(0, |digest, byte| digest << u8::BITS | u64::from(byte))
}

/// All that changes a sound card's figures, other than its slot, its software and its room.
fn setup_of(card: &Target<'_>, first: &Attempt) -> Option<String> {
    let gpu = card.gpu.as_ref()?;
    let stress = first.task.stress()?;
    let tests = first.tallies.iter().map(|tally| tally.test.to_string());
    let telemetry = &first.telemetry;
    let are_clocks_set = telemetry.throttle_reasons.unwrap_or(0) & CLOCKS_ARE_SET != 0;
    let set_clock = telemetry.sm_clock_mhz.filter(|_| are_clocks_set);
    let top_mhz = |clock: Option<fleet_proto::Spread>| clock.map_or(0, |clock| clock.max as u32);
    let parts = [
        gpu.model.clone(),
        tests.collect::<Vec<_>>().join(","),
        stress.budget_ms.to_string(),
        gpu.power_limit_w.unwrap_or(0).to_string(),
        gpu.ecc.unwrap_or(false).to_string(),
        gpu.desktop.to_string(),
        top_mhz(set_clock).to_string(),
        top_mhz(telemetry.memory_clock_mhz).to_string(),
        cards_loaded_beside(card).to_string(),
    ];
    Some(parts.join(" "))
}

/// Cards warm each other, so one that is tested alone runs cooler and faster.
fn cards_loaded_beside(card: &Target<'_>) -> usize {
    let is_first_test_of_a_card = |attempt: &&Attempt| {
        attempt.gpu().is_some()
            && attempt.purpose() == Some(Purpose::First)
            && !attempt.is_of_link()
            && !attempt.is_superseded
    };
    let attempts = card.node.attempts.iter();
    attempts.filter(is_first_test_of_a_card).count()
}

fn values_of(card: &Target<'_>, first: &Attempt) -> Vec<(Figure, f32)> {
    let mut values = Vec::new();
    // A card that holds its temperature target is as fast as its room allows.
    if !holds_its_target(&first.telemetry) {
        for (figure, measure) in SPEEDS {
            values.extend(measure.of(card).map(|speed| (figure, speed as f32)));
        }
    }
    if let Some(heated) = &first.heated
        && let Some(temperature) = first.telemetry.temperature_c
        && (heated.levelled || first.seconds() >= SECONDS_TO_WARM_UP)
    {
        values.push((Figure::PeakTemperatureC, temperature.max));
        values.push((Figure::CoolestTemperatureC, temperature.min));
        values.extend(
            heated
                .power_w
                .map(|watts| (Figure::HeatingPowerW, watts as f32)),
        );
    }
    values.retain(|&(_, value)| value > 0.0 && value < LARGEST_FIGURE);
    values
}
