//! Compares times that logs give in different ways.

use crate::Moment;

const DAY_MS: i64 = 86_400_000;
const YEAR_2000_MS: i64 = 946_684_800_000;

impl Moment {
    /// A leap year, so that every date exists in it.
    pub const STAND_IN_YEAR: i16 = 2000;

    pub fn utc(unix_ms: u64) -> Self {
        Self {
            unix_ms: unix_ms.try_into().ok(),
            zone_known: true,
            ..Self::default()
        }
    }

    /// With its missing year filled in, as the latest that does not put it more than a day after `now_ms`.
    pub fn near(self, now_ms: u64) -> Self {
        let Some(after) = self
            .ms_after(&Self::utc(now_ms))
            .filter(|_| self.year_missing)
        else {
            return self;
        };
        let after = if after > DAY_MS {
            after - 366 * DAY_MS
        } else {
            after
        };
        Self {
            unix_ms: Some((now_ms as i64).saturating_add(after)),
            year_missing: false,
            ..self
        }
    }

    /// Negative if it is earlier. `None` if one has only a date and the other only an uptime.
    pub fn ms_after(&self, other: &Self) -> Option<i64> {
        let Some((own, others)) = self.unix_ms.zip(other.unix_ms) else {
            return self.uptime_ms?.checked_sub(other.uptime_ms?);
        };
        if !self.year_missing && !other.year_missing {
            return own.checked_sub(others);
        }
        // The nearest way round the year.
        Some(
            (in_stand_in_year(own) - in_stand_in_year(others) + 183 * DAY_MS)
                .rem_euclid(366 * DAY_MS)
                - 183 * DAY_MS,
        )
    }
}

/// The same month, day and time, as milliseconds into a leap year. Right from 1901 to 2099.
fn in_stand_in_year(unix_ms: i64) -> i64 {
    let in_cycle = unix_ms
        .saturating_sub(YEAR_2000_MS)
        .rem_euclid(1461 * DAY_MS);
    if in_cycle < 366 * DAY_MS {
        return in_cycle;
    }
    let in_year = (in_cycle - 366 * DAY_MS) % (365 * DAY_MS);
    in_year + if in_year >= 59 * DAY_MS { DAY_MS } else { 0 }
}
