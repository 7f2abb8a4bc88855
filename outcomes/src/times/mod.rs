//! Finds the columns that say when each run took place, and reads them.

mod clock;
mod date_order;

use anyhow::Result;

use self::clock::{Clock, NO_TIME, Notation, is_date};
pub(crate) use self::date_order::Shown;
use crate::Options;
use crate::cells;
use crate::cells::dates::DateOrder;
use crate::cells::lengths::{self, DAY_MS, LengthStyle, SECOND_MS};
use crate::columns::is_among;
use crate::remarks::Remarks;
use crate::sheet::Sheet;

/// The headings of each kind of time, the best first. Any of them may be followed by a unit.
const STARTS: &str = "start start_time starttime started started_at startedat start_at \
                      start_timestamp start_ts time_start begin begin_time began job_start stime \
                      start_date startdate";
const ENDS: &str = "end end_time endtime ended ended_at endedat end_at end_timestamp end_ts \
                    time_end finish finish_time finished finished_at finishedat completed_at \
                    completion_time completiontime stop stop_time stopped_at job_end failed_at \
                    end_date enddate";
/// These do not say which of a run's times they are.
const MOMENTS: &str = "timestamp datetime date_time time event_time ts when date day";
/// When a job was submitted stands in for its start, in a table that has no other time.
const SUBMISSIONS: &str = "submit submit_time submitted submitted_at submitted_time created \
                           created_at createdat creationtimestamp";
const LENGTHS: &str = "elapsedraw elapsed elapsed_time duration runtime run_time running_time \
                       resources_used_walltime walltime wall_time wallclock";
/// The dates that go with a column that holds only times of day.
const START_DATES: &str = "start_date startdate date day";
const END_DATES: &str = "end_date enddate date day start_date startdate";
/// The words that may follow a heading to say how its times are written.
const NOTATIONS: &str = "utc gmt local iso unix epoch";
/// When a run took place. Each is 0 where it is not known.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    pub(crate) start_ms: u64,
    pub(crate) end_ms: u64,
    pub(crate) length_ms: u64,
}

/// A heading without the words that say how its times are written: `start` for `start_unix_ms`.
fn subject(name: &str) -> &str {
    let (name, _) = lengths::split_unit(name);
    match name.rsplit_once('_') {
        Some((subject, last_word)) if is_among(last_word, NOTATIONS) => subject,
        _ => name,
    }
}

/// Looks for the columns of times in a sheet.
struct Search<'a> {
    sheet: &'a Sheet,
    ignored: &'a [String],
}

impl Search<'_> {
    /// The columns whose subjects are in a list, in the list's order.
    fn columns(&self, list: &str) -> Vec<usize> {
        let mut columns = Vec::new();
        for wanted in list.split(' ') {
            for (column, name) in self.sheet.names.iter().enumerate() {
                if subject(name) == wanted && !self.ignored.contains(name) {
                    columns.push(column);
                }
            }
        }
        columns
    }

    /// The columns in a list that hold moments. Times of day take their date from `date_list`.
    fn clocks(&self, list: &str, date_list: &str) -> Vec<Clock> {
        let mut dates = self.columns(date_list).into_iter();
        let date_column = dates.find(|&column| self.sheet.mostly(column, is_date));
        let columns = self.columns(list).into_iter();
        columns
            .filter_map(|column| Clock::of(self.sheet, column, date_column))
            .collect()
    }

    /// The columns that hold lengths of time.
    fn lengths(&self) -> Vec<(usize, LengthStyle)> {
        let mut columns = self.columns(LENGTHS);
        // A unit makes a length of `time_s`, and of `seconds` alone.
        let is_plural_unit = |name: &String| is_among(name, "seconds minutes hours");
        for (column, name) in self.sheet.names.iter().enumerate() {
            let is_time_in_units = matches!(lengths::split_unit(name), ("time", Some(_)));
            if (is_time_in_units || is_plural_unit(name)) && !self.ignored.contains(name) {
                columns.push(column);
            }
        }
        let with_style = |column: usize| {
            let (_, unit_ms) = lengths::split_unit(&self.sheet.names[column]);
            let style = LengthStyle {
                unit_ms: unit_ms.unwrap_or(SECOND_MS),
                decimal_comma: cells::has_decimal_comma(&self.sheet.sample(column)),
            };
            let fits = self.sheet.mostly(column, |cell| style.read(cell).is_some());
            fits.then_some((column, style))
        };
        columns.into_iter().filter_map(with_style).collect()
    }
}

/// The columns that say when each run took place.
pub(crate) struct TimeColumns {
    start: Option<Clock>,
    end: Option<Clock>,
    length: Option<(usize, LengthStyle)>,
    order: DateOrder,
    pub(crate) order_shown: Shown,
    /// Every column that holds times, used or not. None of them is a factor.
    pub(crate) all: Vec<usize>,
    /// In a table with no moment that can be read, the columns that are named as if they held one.
    pub(crate) unread: Vec<usize>,
}

impl TimeColumns {
    pub(crate) fn find(sheet: &Sheet, options: &Options, remarks: &mut Remarks) -> Result<Self> {
        let search = Search {
            sheet,
            ignored: options.ignored,
        };
        let starts = search.clocks(STARTS, START_DATES);
        let ends = search.clocks(ENDS, END_DATES);
        let moments = search.clocks(MOMENTS, START_DATES);
        let submissions = search.clocks(SUBMISSIONS, "");
        let lengths = search.lengths();

        let mut start = starts.first().copied();
        let mut end = ends.first().copied();
        if start.is_none() && end.is_none() {
            end = moments.first().copied();
        }
        if start.is_none() && end.is_none() {
            start = submissions.first().copied();
        }
        let clocks = [starts, ends, moments, submissions].concat();
        let mut all: Vec<_> = clocks.iter().map(|clock| clock.column).collect();
        all.extend(lengths.iter().map(|(column, _)| column));
        let mut found = Self {
            start,
            end,
            length: lengths.first().copied(),
            order: DateOrder::DayFirst,
            order_shown: Shown::Plain,
            all,
            unread: Vec::new(),
        };
        let date_columns = found.clocks().filter_map(Clock::date_column);
        let dates = date_columns.flat_map(|column| sheet.values(column));
        found.order_shown = date_order::shown_by(dates);
        found.order = match options.date_order {
            Some(order) => order,
            None => found.order_shown.decide(options, remarks)?,
        };
        found.note_doubts(&search, remarks);
        Ok(found)
    }

    fn clocks(&self) -> impl Iterator<Item = Clock> + use<> {
        self.start.into_iter().chain(self.end)
    }

    /// Says which times could not be read, or are not dates.
    fn note_doubts(&mut self, search: &Search<'_>, remarks: &mut Remarks) {
        let sheet = search.sheet;
        let is_relative = |clock: &Clock| matches!(clock.notation, Notation::Relative(_));
        if let Some(clock) = self.clocks().find(is_relative) {
            remarks.add(format!(
                "{} counts from a beginning that the table does not give, so its times are shown \
                 as days from it",
                sheet.headings[clock.column]
            ));
        }
        if self.clocks().next().is_some() {
            return;
        }
        for column in search.columns(&[STARTS, ENDS, MOMENTS].join(" ")) {
            let mut values = sheet.values(column);
            if !self.all.contains(&column)
                && let Some(value) = values.find(|value| !NO_TIME.contains(value))
            {
                self.unread.push(column);
                remarks.add(format!(
                    "{} was not read as a time: it has {:?}. Write times as 2026-03-02T14:30:00",
                    sheet.headings[column],
                    cells::quotable(value)
                ));
            }
        }
    }

    /// The columns that are used, each with what the report calls its role.
    pub(crate) fn roles(&self) -> Vec<(&'static str, usize)> {
        let mut roles = Vec::new();
        for clock in self.clocks() {
            if let Notation::TimeOfDay(column) = clock.notation {
                roles.push(("date", column));
            }
        }
        roles.extend(self.start.map(|clock| ("start", clock.column)));
        roles.extend(self.end.map(|clock| ("end", clock.column)));
        roles.extend(self.length.map(|(column, _)| ("elapsed", column)));
        roles
    }

    /// The times of a row. Any two of start, end and length give the third.
    pub(crate) fn read(&self, sheet: &Sheet, row: usize, remarks: &mut Remarks) -> Times {
        let mut moment = |clock: Option<Clock>| {
            let Some(clock) = clock else { return 0 };
            let ms = clock.read(sheet, row, self.order);
            ms.unwrap_or_else(|| {
                remarks.lose_cell(row, clock.column);
                0
            })
        };
        let mut start_ms = moment(self.start);
        let mut end_ms = moment(self.end);
        if let Some(end) = self.end
            && (1..start_ms).contains(&end_ms)
        {
            if matches!(end.notation, Notation::TimeOfDay(_)) {
                // It ran past midnight.
                end_ms += DAY_MS;
            } else {
                remarks.lose_cell(row, end.column);
                end_ms = 0;
            }
        }
        let length_ms = if start_ms > 0 && end_ms >= start_ms {
            Some(end_ms - start_ms)
        } else {
            self.stated_length(sheet, row, remarks)
        };
        match length_ms {
            Some(length_ms) if start_ms > 0 => end_ms = start_ms + length_ms,
            Some(length_ms) => start_ms = end_ms.saturating_sub(length_ms),
            None => {}
        }
        Times {
            start_ms,
            end_ms,
            // A run that ended within its first second has a length all the same.
            length_ms: length_ms.map_or(0, |ms| ms.max(1)),
        }
    }

    fn stated_length(&self, sheet: &Sheet, row: usize, remarks: &mut Remarks) -> Option<u64> {
        let (column, style) = self.length?;
        let text = cells::known(sheet.cell(row, column));
        if text.is_empty() || NO_TIME.contains(&text) {
            return None;
        }
        let length_ms = style.read(text);
        if length_ms.is_none() {
            remarks.lose_cell(row, column);
        }
        length_ms
    }
}
