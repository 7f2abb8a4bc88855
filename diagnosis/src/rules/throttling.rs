//! Says when a throttling flag has been set for long enough to count.
//!
//! Any flag can blink on a sound card, and a long run collects many blinks. So each test here asks
//! both for a time and for a share of all readings.

use fleet_proto::TelemetryWindow;

/// The agent takes about ten readings a second.
const READINGS_PER_SECOND: u32 = 10;
const READINGS_PER_MINUTE: u32 = 60 * READINGS_PER_SECOND;

/// For a flag that a sound card never shows for long: a second in all, and one reading in 1,000.
pub(super) fn is_more_than_a_blink(flagged: u32, readings: u32) -> bool {
    flagged >= READINGS_PER_SECOND && flagged >= readings / 1000
}

/// For the power brake, which a failing supply may hold for only half a second before a crash.
pub(super) fn is_braked(flagged: u32, readings: u32) -> bool {
    flagged >= READINGS_PER_SECOND / 2 && flagged >= readings / 1000
}

/// For a flag that sound cards show for seconds, as three recorded idle GB200s did for 3 to 7 s:
/// a fifth of the readings, or else a minute in all and one reading in 100.
pub(super) fn lasts(flagged: u32, readings: u32) -> bool {
    let is_much_of_a_short_test = flagged >= READINGS_PER_SECOND && flagged >= readings / 5;
    is_much_of_a_short_test || (flagged >= READINGS_PER_MINUTE && flagged >= readings / 100)
}

/// Whether a card held its temperature target for over a tenth of the readings. It is then as hot
/// and as slow as it was set to be, and cannot be compared with others.
pub(crate) fn holds_its_target(telemetry: &TelemetryWindow) -> bool {
    telemetry.thermal_cap_readings > telemetry.readings / 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blinks_do_not_add_up_over_a_long_run() {
        let minute = READINGS_PER_MINUTE;
        let four_hours = 240 * minute;
        assert!(
            !lasts(70, minute)
                && lasts(150, minute)
                && !lasts(700, four_hours)
                && lasts(1500, four_hours)
        );
        assert!(is_more_than_a_blink(10, minute) && !is_more_than_a_blink(100, four_hours));
        assert!(is_braked(5, minute) && !is_braked(100, four_hours));
    }
}
