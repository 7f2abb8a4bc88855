//! Compares times that logs give in different ways.

use crate::Moment;

const DAY_MS: i64 = 86_400_000;
const COMMON_YEAR_MS: i64 = 365 * DAY_MS;
const LEAP_YEAR_MS: i64 = 366 * DAY_MS;
const YEAR_2000_MS: i64 = 946_684_800_000;

impl Moment {
    /// Stands in where a log gives no year. It is a leap year, so that every date exists in it.
    pub const STAND_IN_YEAR: i16 = 2000;

    /// A moment whose date and zone are both known.
    pub fn utc(unix_ms: u64) -> Self {
        Self {
            unix_ms: unix_ms.try_into().ok(),
            zone_known: true,
            ..Self::default()
        }
    }

    /// Fills a missing year in, with the latest that does not put it more than a day after
    /// `now_ms`.
    pub fn near(self, now_ms: u64) -> Self {
        if !self.year_missing {
            return self;
        }
        let Some(mut after_ms) = self.ms_after(&Self::utc(now_ms)) else {
            return self;
        };
        if after_ms > DAY_MS {
            after_ms -= LEAP_YEAR_MS;
        }
        Self {
            unix_ms: Some((now_ms as i64).saturating_add(after_ms)),
            year_missing: false,
            ..self
        }
    }

    /// How long after `other` it is, or before if negative. `None` if one has only a date and the
    /// other only an uptime.
    pub fn ms_after(&self, other: &Self) -> Option<i64> {
        let Some((own_ms, other_ms)) = self.unix_ms.zip(other.unix_ms) else {
            return self.uptime_ms?.checked_sub(other.uptime_ms?);
        };
        if !self.year_missing && !other.year_missing {
            return own_ms.checked_sub(other_ms);
        }
        // With no year to go by, the two are taken to be less than half a year apart.
        let half_year_ms = LEAP_YEAR_MS / 2;
        let apart_ms = in_stand_in_year(own_ms) - in_stand_in_year(other_ms);
        Some((apart_ms + half_year_ms).rem_euclid(LEAP_YEAR_MS) - half_year_ms)
    }
}

/// The same month, day and time, as milliseconds into a leap year. Right from 1901 to 2099.
fn in_stand_in_year(unix_ms: i64) -> i64 {
    const FOUR_YEARS_MS: i64 = LEAP_YEAR_MS + 3 * COMMON_YEAR_MS;
    const FIRST_OF_MARCH_MS: i64 = (31 + 28) * DAY_MS;

    let in_cycle_ms = unix_ms
        .saturating_sub(YEAR_2000_MS)
        .rem_euclid(FOUR_YEARS_MS);
    if in_cycle_ms < LEAP_YEAR_MS {
        return in_cycle_ms;
    }
    let in_year_ms = (in_cycle_ms - LEAP_YEAR_MS) % COMMON_YEAR_MS;
    let leap_day_ms = if in_year_ms >= FIRST_OF_MARCH_MS {
        DAY_MS
    } else {
        0
    };
    in_year_ms + leap_day_ms
}
