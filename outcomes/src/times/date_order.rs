//! Tells from all of a file's dates whether the day or the month comes first.

use anyhow::{Result, ensure};

use crate::Options;
use crate::cells;
use crate::cells::dates::{self, DateOrder};
use crate::remarks::Remarks;

/// What a file's own dates show of their order.
pub(crate) enum Shown {
    /// They are plain with the day first, and say nothing of another file's.
    Plain,
    /// More of them exist under this order.
    Proven(DateOrder),
    /// Both orders do as well.
    Open {
        example: String,
        /// The order that puts them closer together.
        guess: DateOrder,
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
        return Shown::Plain;
    };
    if month_first.dates > day_first.dates {
        return Shown::Proven(DateOrder::MonthFirst);
    }
    // No country puts the month first in a date with dots.
    let has_dots = example.find(['.', '/', '-']) == example.find('.');
    if has_dots || day_first == month_first {
        return Shown::Plain;
    }
    if day_first.dates > month_first.dates {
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
    }
}

impl Shown {
    /// The order to read the file in. Where its own dates do not decide that, a remark says what did.
    pub(super) fn decide(&self, options: &Options, remarks: &mut Remarks) -> Result<DateOrder> {
        let (example, guess) = match self {
            Self::Plain => return Ok(DateOrder::DayFirst),
            Self::Proven(order) => return Ok(*order),
            Self::Open { example, guess } => (example, *guess),
        };
        if let Some(order) = options.order_of_other_files {
            remarks.add(format!(
                "its dates, such as {example:?}, were read with the {} first, as another file's \
                 must be",
                first_part(order)
            ));
            return Ok(order);
        }
        let doubt = format!("its dates, such as {example:?}, may have the day or the month first");
        let way_out = "Say which with --date-order day-first or --date-order month-first";
        ensure!(!options.is_import, "{doubt}. {way_out}");
        remarks.add(format!(
            "{doubt}, and were read with the {} first. {way_out}",
            first_part(guess)
        ));
        Ok(guess)
    }
}

fn first_part(order: DateOrder) -> &'static str {
    match order {
        DateOrder::DayFirst => "day",
        DateOrder::MonthFirst => "month",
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
