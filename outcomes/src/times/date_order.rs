//! Tells from all of a file's dates whether the day or the month comes first.

use anyhow::{Result, ensure};

use crate::cells;
use crate::cells::dates::{self, DateOrder};
use crate::remarks::Remarks;

/// The order under which more of the dates exist. Where both do as well, it guesses and says so.
pub(super) fn find<'a>(
    values: impl Iterator<Item = &'a str>,
    must_be_sure: bool,
    remarks: &mut Remarks,
) -> Result<DateOrder> {
    let mut day_first = Trial::default();
    let mut month_first = Trial::default();
    let mut example = None;
    let mut last_date = "";
    for value in values.filter(|value| dates::needs_order(value)) {
        let date = value.split([' ', 'T']).next().unwrap_or(value);
        if date != last_date {
            last_date = date;
            example.get_or_insert(value);
            day_first.add(dates::read(value, DateOrder::DayFirst));
            month_first.add(dates::read(value, DateOrder::MonthFirst));
        }
    }
    let Some(example) = example else {
        return Ok(DateOrder::DayFirst);
    };
    if month_first.dates > day_first.dates {
        return Ok(DateOrder::MonthFirst);
    }
    // No country puts the month first in a date with dots.
    let has_dots = example.find(['.', '/', '-']) == example.find('.');
    if day_first.dates > month_first.dates || has_dots || day_first == month_first {
        return Ok(DateOrder::DayFirst);
    }
    let doubt = format!(
        "its dates, such as {:?}, may have the day or the month first",
        cells::quotable(example)
    );
    let way_out = "Say which with --date-order day-first or --date-order month-first";
    ensure!(!must_be_sure, "{doubt}. {way_out}");
    // A few days in a row, read the wrong way, are months apart.
    let (order, first) = if month_first.span_ms() < day_first.span_ms() {
        (DateOrder::MonthFirst, "month")
    } else {
        (DateOrder::DayFirst, "day")
    };
    remarks.add(format!(
        "{doubt}, and were read with the {first} first. {way_out}"
    ));
    Ok(order)
}

/// What comes of reading a file's dates in one order.
#[derive(Default, PartialEq)]
struct Trial {
    /// How many of them exist.
    dates: u64,
    /// The earliest and the latest.
    bounds_ms: Option<(u64, u64)>,
}

impl Trial {
    fn add(&mut self, ms: Option<u64>) {
        let Some(ms) = ms else { return };
        self.dates += 1;
        let (earliest, latest) = self.bounds_ms.unwrap_or((ms, ms));
        self.bounds_ms = Some((earliest.min(ms), latest.max(ms)));
    }

    fn span_ms(&self) -> u64 {
        self.bounds_ms
            .map_or(0, |(earliest, latest)| latest - earliest)
    }
}
