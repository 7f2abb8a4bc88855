//! What changes about a card: its heat, its load and who uses it. It follows the wall clock.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::card::CardSpec;
use crate::fault::Kind;

/// A sound card settles at this temperature under load.
const LOADED_C: f64 = 70.0;
/// The time constants with which a card approaches a higher and a lower temperature.
const HEATING_S: f64 = 1.0;
const COOLING_S: f64 = 10.0;
/// A card with no fan heats by the first rate up to this temperature, and then by the second.
const FANLESS_KNEE_C: f64 = 85.0;
const FANLESS_FAST_C_PER_S: f64 = 20.0;
const FANLESS_SLOW_C_PER_S: f64 = 2.0;
/// The driver begins to hold a card's clocks down this far below its temperature target.
const TARGET_MARGIN_C: f64 = 2.0;
/// A card counts as loaded for this long after its last launch.
const LOAD_TAIL_MS: u64 = 500;
/// The temperature under load is worked out in steps of this long.
const STEP_MS: u64 = 10;
/// A load that comes after a pause this long is a new onset.
const PAUSE_MS: u64 = 250;

/// What a card's load is made of, as far as its power goes.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Draw {
    /// Whether a recent kernel used the tensor cores.
    pub on_tensor_cores: bool,
    /// Whether more than one stream has had a kernel lately.
    pub on_two_streams: bool,
}

impl Draw {
    /// The power that it draws, as a percentage of the power limit.
    pub fn percent(self) -> u32 {
        const PLAIN_LOAD: u32 = 78;
        const EACH_EXTRA: u32 = 10;
        let extras = u32::from(self.on_tensor_cores) + u32::from(self.on_two_streams);
        PLAIN_LOAD + EACH_EXTRA * extras
    }
}

/// A real process that has a CUDA context on a card.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Client {
    /// Its pid on this machine, which is not the one that NVML gives.
    pub pid: u32,
    /// How much of the scaled memory it holds.
    pub bytes: u64,
}

/// An error that the driver has reported of a card.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Xid {
    /// NVIDIA's number for it.
    pub number: u32,
    /// The rest of its line in the kernel log.
    pub text: String,
}

impl Xid {
    /// The number for a fault in a kernel's instructions, such as a misaligned access.
    pub const ENGINE_EXCEPTION: u32 = 13;
    /// The number for an access out of bounds.
    pub const PAGE_FAULT: u32 = 31;
    /// The number for an error that ECC could not correct.
    pub const DOUBLE_BIT_ERROR: u32 = 48;
    /// The number for a card that the driver can no longer reach.
    pub const FELL_OFF_BUS: u32 = 79;

    /// An Xid with this number and text.
    pub fn new(number: u32, text: &str) -> Self {
        let text = text.into();
        Self { number, text }
    }
}

/// What has happened to a card so far. All the processes of its node share it through a file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CardState {
    /// The moment that this describes, in Unix milliseconds like the other times.
    at_ms: u64,
    loaded_until_ms: u64,
    /// The temperature of its core.
    pub temperature_c: f64,
    /// The highest temperature that it has had.
    pub peak_c: f64,
    /// All its time under load so far.
    pub loaded_ms: u64,
    /// Whether it has fallen off the bus.
    pub lost: bool,
    /// Its Xids, the oldest first.
    pub xids: Vec<Xid>,
    /// The processes that have a context on it now.
    pub clients: Vec<Client>,
    /// How many CUDA contexts have been made on it so far. Each test of the card makes one.
    pub contexts_made: u32,
    /// How many errors ECC has corrected.
    pub ecc_corrected: u64,
    /// How many errors ECC could not correct.
    pub ecc_uncorrected: u64,
    /// How often its power supply has failed it.
    pub brown_outs: u32,
    /// It shows the power brake until then.
    braked_until_ms: u64,
    /// What its latest load was made of.
    pub(crate) draw: Draw,
    /// When its load last came on again after a pause.
    pub(crate) onset_ms: Option<u64>,
}

/// Where a temperature is after that long, when it approaches `goal_c` exponentially.
fn approach(from_c: f64, goal_c: f64, seconds: f64, time_constant_s: f64) -> f64 {
    goal_c + (from_c - goal_c) * (-seconds / time_constant_s).exp()
}

impl CardState {
    /// A card that has never been loaded.
    pub(crate) fn idle(card: &CardSpec, now_ms: u64) -> Self {
        let idle_c = card.profile.thermal.idle_c.into();
        Self {
            at_ms: now_ms,
            temperature_c: idle_c,
            peak_c: idle_c,
            ..Self::default()
        }
    }

    /// Whether it has had work within the last half second.
    pub fn loaded(&self) -> bool {
        self.loaded_until_ms > self.at_ms && !self.lost
    }

    /// Notes that it has work just now.
    pub(crate) fn load(&mut self, draw: Draw) {
        let pause_ms = (self.at_ms + LOAD_TAIL_MS).saturating_sub(self.loaded_until_ms);
        if self.loaded_until_ms > 0 && pause_ms >= PAUSE_MS {
            self.onset_ms = Some(self.at_ms);
        }
        self.draw = draw;
        self.loaded_until_ms = self.at_ms + LOAD_TAIL_MS;
    }

    /// Notes that its supply has failed it, which ruins every context on it.
    pub(crate) fn brown_out(&mut self) {
        self.brown_outs += 1;
        self.braked_until_ms = self.at_ms + 2 * LOAD_TAIL_MS;
    }

    /// Whether it shows the power brake.
    pub(crate) fn braked(&self) -> bool {
        self.at_ms < self.braked_until_ms
    }

    /// Whether the driver holds its clocks down to keep it at a temperature target.
    pub(crate) fn at_target(&self, card: &CardSpec) -> bool {
        let is_reached = |kind| match kind {
            Kind::TemperatureTarget { celsius } => self.temperature_c > celsius - TARGET_MARGIN_C,
            _ => false,
        };
        self.loaded() && card.faults.iter().any(|fault| is_reached(fault.kind))
    }

    /// Whether the hardware slows it down for heat.
    pub(crate) fn throttled(&self, card: &CardSpec) -> bool {
        self.temperature_c.round() >= card.profile.thermal.slowdown_c.into()
    }

    fn has_been_loaded_for(&self, seconds: f64) -> bool {
        self.loaded_ms as f64 >= 1000.0 * seconds
    }

    /// For each made-up process that keeps the card busy by now, the share of memory that it holds.
    pub(crate) fn strangers(&self, card: &CardSpec) -> Vec<f64> {
        let mut shares = Vec::new();
        for fault in card.acting(self.temperature_c) {
            if let Kind::Busy { share, after_s } = fault
                && self.has_been_loaded_for(after_s.unwrap_or(0.0))
            {
                shares.push(share);
            }
        }
        shares
    }

    /// How much of `total_bytes` those processes hold together.
    pub(crate) fn held_by_strangers(&self, card: &CardSpec, total_bytes: u64) -> u64 {
        let share: f64 = self.strangers(card).iter().sum();
        (share * total_bytes as f64) as u64
    }

    /// Lets the time pass until `now_ms`, and forgets the clients that have ended.
    pub(crate) fn advance(&mut self, card: &CardSpec, now_ms: u64) {
        while self.loaded() && self.at_ms < now_ms {
            let step_ms = STEP_MS.min(now_ms.min(self.loaded_until_ms) - self.at_ms);
            self.heat(card, step_ms as f64 / 1000.0);
            self.at_ms += step_ms;
            self.loaded_ms += step_ms;
            self.peak_c = self.peak_c.max(self.temperature_c);
            self.lost = self.falls_off_the_bus(card);
        }

        let idle_s = now_ms.saturating_sub(self.at_ms) as f64 / 1000.0;
        let idle_c = f64::from(card.profile.thermal.idle_c);
        self.temperature_c = approach(self.temperature_c, idle_c, idle_s, COOLING_S);
        self.at_ms = self.at_ms.max(now_ms);

        let is_alive = |client: &Client| Path::new(&format!("/proc/{}", client.pid)).exists();
        self.clients.retain(is_alive);
    }

    fn falls_off_the_bus(&self, card: &CardSpec) -> bool {
        let is_due = |fault| match fault {
            Kind::FallsOffBus { after_s } => self.has_been_loaded_for(after_s),
            _ => false,
        };
        let is_too_hot = self.temperature_c >= card.profile.thermal.shutdown_c.into();
        is_too_hot || card.acting(self.temperature_c).any(is_due)
    }

    /// Changes its temperature as that long under load does.
    fn heat(&mut self, card: &CardSpec, seconds: f64) {
        if card.suffers(Kind::FanStopped {}, self.temperature_c) {
            let c_per_s = if self.temperature_c < FANLESS_KNEE_C {
                FANLESS_FAST_C_PER_S
            } else {
                FANLESS_SLOW_C_PER_S
            };
            self.temperature_c += seconds * c_per_s;
            return;
        }

        let mut goal_c = LOADED_C;
        for fault in card.acting(self.temperature_c) {
            match fault {
                Kind::RunsHot { load_c } => goal_c = load_c,
                Kind::TemperatureTarget { celsius } => goal_c = celsius,
                _ => {}
            }
        }
        let is_heating = goal_c > self.temperature_c;
        let time_constant_s = if is_heating { HEATING_S } else { COOLING_S };
        let unthrottled_c = approach(self.temperature_c, goal_c, seconds, time_constant_s);
        self.temperature_c = unthrottled_c.min(card.profile.thermal.slowdown_c.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fleet;

    /// The state at `then_ms`, after launches that went on until `load_ms`.
    fn after(fault: &str, load_ms: u64, then_ms: u64) -> CardState {
        let text =
            format!("[[node]]\nnames = 'n'\ngpus = ['TITAN Xp']\n[[fault]]\non = 'n'\n{fault}");
        let card = &Fleet::parse(&text).unwrap().nodes[0].cards[0];
        let mut state = CardState::idle(card, 0);
        for now_ms in (0..=load_ms).step_by(100) {
            state.advance(card, now_ms);
            state.load(Draw::default());
        }
        state.advance(card, then_ms);
        state
    }

    #[test]
    fn a_card_heats_in_a_second_and_cools_in_ten() {
        assert_eq!(
            after("kind = 'desktop'", 500, 1000).temperature_c.round(),
            57.0
        );
        assert_eq!(
            after("kind = 'desktop'", 9500, 20_000)
                .temperature_c
                .round(),
            48.0
        );
        assert_eq!(
            after("kind = 'runs-hot'\nload_c = 110", 9500, 10_000).peak_c,
            93.0
        );
    }

    #[test]
    fn a_fanless_card_is_lost_after_eight_seconds_of_load() {
        let stopped_in_time = after("kind = 'fan-stopped'", 6000, 60_000);
        assert_eq!(
            (stopped_in_time.peak_c.round(), stopped_in_time.lost),
            (93.0, false)
        );
        assert!(after("kind = 'fan-stopped'", 7600, 60_000).lost);
    }
}
