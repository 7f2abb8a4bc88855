//! What changes about a card: its heat, its load and who uses it. It follows the wall clock.

use serde::{Deserialize, Serialize};

use crate::fault::Kind;
use crate::node::CardSpec;

const LOADED_C: f64 = 70.0;
const HEATING_S: f64 = 1.0;
const COOLING_S: f64 = 10.0;
/// A card counts as loaded for this long after its last launch.
const LOAD_TAIL_MS: u64 = 500;
const STEP_MS: u64 = 10;
/// A load that comes after a pause this long is a new onset.
const PAUSE_MS: u64 = 250;

/// What a card's load is made of, as far as its power goes.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Draw {
    pub on_tensor_cores: bool,
    pub on_two_streams: bool,
}

impl Draw {
    /// Of the power limit.
    pub fn percent(self) -> u32 {
        78 + 10 * u32::from(self.on_tensor_cores) + 10 * u32::from(self.on_two_streams)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CardState {
    at_ms: u64,
    loaded_until_ms: u64,
    pub temperature_c: f64,
    pub peak_c: f64,
    /// All its time under load so far.
    pub loaded_ms: u64,
    pub lost: bool,
    pub xids: Vec<(u32, String)>,
    /// The real pid of each process with a context, and the scaled bytes that it holds.
    pub clients: Vec<(u32, u64)>,
    /// How many CUDA contexts have been made on it so far. Each test of the card makes one.
    pub contexts_made: u32,
    pub ecc_corrected: u64,
    pub ecc_uncorrected: u64,
    /// How often its supply has failed it, and until when it shows the power brake.
    pub brown_outs: u32,
    braked_until_ms: u64,
    pub(crate) draw: Draw,
    /// When its load last came on again.
    pub(crate) onset_ms: Option<u64>,
}

impl CardState {
    pub(crate) fn idle(card: &CardSpec, now_ms: u64) -> Self {
        let idle_c = card.profile.thermal.idle_c.into();
        Self {
            at_ms: now_ms,
            temperature_c: idle_c,
            peak_c: idle_c,
            ..Self::default()
        }
    }

    pub fn loaded(&self) -> bool {
        self.loaded_until_ms > self.at_ms && !self.lost
    }

    pub(crate) fn load(&mut self, draw: Draw) {
        let pause_ms = (self.at_ms + LOAD_TAIL_MS).saturating_sub(self.loaded_until_ms);
        if self.loaded_until_ms > 0 && pause_ms >= PAUSE_MS {
            self.onset_ms = Some(self.at_ms);
        }
        self.draw = draw;
        self.loaded_until_ms = self.at_ms + LOAD_TAIL_MS;
    }

    pub(crate) fn brown_out(&mut self) {
        self.brown_outs = self.brown_outs + 1;
        self.braked_until_ms = self.at_ms + 2 * LOAD_TAIL_MS;
    }

    pub(crate) fn braked(&self) -> bool {
        self.at_ms < self.braked_until_ms
    }

    /// The driver holds its clocks down to keep it at a target.
    pub(crate) fn at_target(&self, card: &CardSpec) -> bool {
        self.loaded()
            && card
                .find(|it| {
                    matches!(it, Kind::TemperatureTarget { celsius } if self.temperature_c > celsius - 2.0)
                        .then_some(())
                })
                .is_some()
    }

    pub(crate) fn throttled(&self, card: &CardSpec) -> bool {
        self.temperature_c.round() >= card.profile.thermal.slowdown_c.into()
    }

    /// The share of memory that each simulated stranger holds by now.
    pub(crate) fn strangers(&self, card: &CardSpec) -> Vec<f64> {
        let arrived = |kind| match kind {
            Kind::Busy { share, after_s }
                if self.loaded_ms as f64 >= 1000.0 * after_s.unwrap_or(0.0) =>
            {
                Some(share)
            }
            _ => None,
        };
        card.acting(self.temperature_c)
            .filter_map(arrived)
            .collect()
    }

    pub(crate) fn advance(&mut self, card: &CardSpec, now_ms: u64) {
        while self.loaded() && self.at_ms < now_ms {
            let step_ms = STEP_MS.min(now_ms.min(self.loaded_until_ms) - self.at_ms);
            self.heat(card, step_ms as f64 / 1000.0);
            self.at_ms += step_ms;
            self.loaded_ms += step_ms;
            self.peak_c = self.peak_c.max(self.temperature_c);
            let due = |kind| matches!(kind, Kind::FallsOffBus { after_s } if self.loaded_ms as f64 >= 1000.0 * after_s);
            self.lost = self.temperature_c >= card.profile.thermal.shutdown_c.into()
                || card.acting(self.temperature_c).any(due);
        }
        let idle_s = now_ms.saturating_sub(self.at_ms) as f64 / 1000.0;
        let idle_c = f64::from(card.profile.thermal.idle_c);
        self.temperature_c = idle_c + (self.temperature_c - idle_c) * (-idle_s / COOLING_S).exp();
        self.at_ms = self.at_ms.max(now_ms);
        self.clients
            .retain(|(pid, _)| std::path::Path::new(&format!("/proc/{pid}")).exists());
    }

    fn heat(&mut self, card: &CardSpec, seconds: f64) {
        let mut settles_at = LOADED_C;
        for kind in card.acting(self.temperature_c) {
            match kind {
                Kind::FanStopped {} => {
                    self.temperature_c +=
                        seconds * if self.temperature_c < 85.0 { 20.0 } else { 2.0 };
                    return;
                }
                Kind::RunsHot { load_c } | Kind::TemperatureTarget { celsius: load_c } => {
                    settles_at = load_c
                }
                _ => {}
            }
        }
        let constant = if settles_at > self.temperature_c {
            HEATING_S
        } else {
            COOLING_S
        };
        let unthrottled =
            settles_at + (self.temperature_c - settles_at) * (-seconds / constant).exp();
        self.temperature_c = unthrottled.min(card.profile.thermal.slowdown_c.into());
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
