//! Tells from all of a file's dates whether the day or the month comes first.

use anyhow::{Result, ensure};

use crate::Options;
use crate::cells;
use crate::cells::dates::{self, DateOrder};
use crate::remarks::Remarks;

/// What a file's own dates show of their order.
pub(crate) enum Shown {
    /// None of them is written in a way that needs one.
    NotNeeded,
    /// More of them exist under this order.
    Proven(DateOrder),
    /// Both orders do as well.
    Open {
        example: String,
        /// The order that puts them closer together.
        guess: DateOrder,
        /// It makes none to a date such as 03/03/2026.
        makes_a_difference: bool,
    },
}

pub(super) fn shown_by<'a>(values: impl Iterator<Item = &'a str>) -> Shown {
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
        return Shown::NotNeeded;
    };
    if month_first.dates > day_first.dates {
        return Shown::Proven(DateOrder::MonthFirst);
    }
    // No country puts the month first in a date with dots.
    let has_dots = example.find(['.', '/', '-']) == example.find('.');
    if day_first.dates > month_first.dates || has_dots {
        return Shown::Proven(DateOrder::DayFirst);
    }
    // A few days in a row, read the wrong way, are months apart.
    let guess = if month_first.span_ms() < day_first.span_ms() {
        DateOrder::MonthFirst
    } else {
        DateOrder::DayFirst
    };
    Shown::Open {
        example: cells::quotable(example),
        guess,
        makes_a_difference: day_first != month_first,
    }
}

impl Shown {
    /// The order to read the file in. Where nothing decides it, it guesses and says so.
    pub(super) fn decide(&self, options: &Options, remarks: &mut Remarks) -> Result<DateOrder> {
        let (example, guess) = match (self, options.order_of_other_files) {
            (Self::Proven(order), _) => return Ok(*order),
            (_, Some(order)) => return Ok(order),
            (
                Self::Open {
                    example,
                    guess,
                    makes_a_difference: true,
                },
                None,
            ) => (example, *guess),
            _ => return Ok(DateOrder::DayFirst),
        };
        let doubt = format!("its dates, such as {example:?}, may have the day or the month first");
        let way_out = "Say which with --date-order day-first or --date-order month-first";
        ensure!(!options.is_import, "{doubt}. {way_out}");
        let first = match guess {
            DateOrder::DayFirst => "day",
            DateOrder::MonthFirst => "month",
        };
        remarks.add(format!(
            "{doubt}, and were read with the {first} first. {way_out}"
        ));
        Ok(guess)
    }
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
