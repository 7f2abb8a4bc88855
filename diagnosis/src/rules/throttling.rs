//! When a flag for throttling has lasted. Any of them can blink, and a long run collects many blinks.

/// There are about ten readings a second.
const SECOND: u32 = 10;

/// Of a flag that a sound card never shows for long: a second in all, and one reading in 1,000.
pub fn is_more_than_a_blink(flagged: u32, readings: u32) -> bool {
    flagged >= SECOND && flagged >= readings / 1000
}

/// Of the power brake, which a failing supply may hold for only half a second before a test crashes.
pub fn is_braked(flagged: u32, readings: u32) -> bool {
    flagged >= SECOND / 2 && flagged >= readings / 1000
}

/// Of a flag that sound cards show for seconds, as three idle GB200s in the recordings did for 3 to 7 s: a fifth of the
/// readings, or a minute in all and one reading in 100.
pub fn lasts(flagged: u32, readings: u32) -> bool {
    let is_much_of_a_short_test = flagged >= SECOND && flagged >= readings / 5;
    is_much_of_a_short_test || (flagged >= 60 * SECOND && flagged >= readings / 100)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blinks_do_not_add_up_over_a_long_run() {
        let [minute, four_hours] = [600, 144_000];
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
