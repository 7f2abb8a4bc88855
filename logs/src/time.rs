//! Finds the time in a line.

use fleet_proto::Moment;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::fixed_regex;

const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];

pub fn in_line(line: &str) -> Option<Moment> {
    if let Some(found) =
        fixed_regex!(r#"(?-u)__REALTIME_TIMESTAMP"\s*:\s*"(\d{13})"#).captures(line)
    {
        return Some(Moment {
            unix_ms: found[1].parse().ok(),
            zone_known: true,
            ..Moment::default()
        });
    }
    let uptime = fixed_regex!(r"(?-u)\[ *(\d{1,9})\.(\d{3})\d{3}\]|^\d+,\d+,(\d{1,12})\d{3},")
        .captures(line);
    let uptime_ms = uptime.and_then(|found| {
        found
            .iter()
            .skip(1)
            .flatten()
            .map(|part| part.as_str())
            .collect::<String>()
            .parse()
            .ok()
    });
    let moment = Moment {
        uptime_ms,
        ..by_calendar(line).unwrap_or_default()
    };
    (moment != Moment::default()).then_some(moment)
}

fn by_calendar(line: &str) -> Option<Moment> {
    let found = fixed_regex!(
        r"(?x-u)
        (?: (?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[\ T_]          # ISO
          | \b(?P<name>[A-Za-z]{3})[a-z]*\.?\ +(?P<named_day>\d\d?)\            # syslog, ctime
          | \b(?P<us_month>[01]\d)/(?P<us_day>[0-3]\d)/(?P<us_year>20\d\d)\     # Hugging Face
          | \b(?P<early_day>\d\d?)\ (?P<late_name>[A-Za-z]{3})\ (?P<mid_year>20\d\d)\  # date
          | (?:\b[IWEF]|\b)(?P<short_month>[01]\d)[-/]?(?P<short_day>[0-3]\d)\  # glog, vLLM
        )
        (?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:[.,](?P<milli>\d{3})\d*)?
        (?: \ (?P<half>[AP])M\b )?
        (?: (?P<utc>Z\b|\ UTC) | \ ?(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)\b )?
        (?: \ (?P<late_year>20\d\d)\b )?"
    )
    .captures(line)?;
    let number = |names: &[&str]| {
        names
            .iter()
            .find_map(|name| found.name(name)?.as_str().parse::<i16>().ok())
    };
    let named = || {
        MONTHS.iter().position(|month| {
            found
                .name("name")
                .or(found.name("late_name"))
                .is_some_and(|name| name.as_str().eq_ignore_ascii_case(month))
        })
    };
    let month =
        number(&["month", "short_month", "us_month"]).or_else(|| Some(named()? as i16 + 1))?;
    let year = number(&["year", "late_year", "us_year", "mid_year"]);
    let day = number(&["day", "named_day", "short_day", "us_day", "early_day"])?;
    let [hour, minute, second] =
        ["hour", "minute", "second"].map(|name| number(&[name]).unwrap_or(0) as i8);
    let hour = found.name("half").map_or(hour, |half| {
        hour % 12 + if half.as_str() == "P" { 12 } else { 0 }
    });
    let civil = DateTime::new(
        year.unwrap_or(Moment::STAND_IN_YEAR),
        month as i8,
        day as i8,
        hour,
        minute,
        second,
        0,
    )
    .ok()?;

    let east_s = i32::from(number(&["zone_hour"]).unwrap_or(0)) * 3600
        + i32::from(number(&["zone_minute"]).unwrap_or(0)) * 60;
    let offset = Offset::from_seconds(
        if found.name("sign").is_some_and(|sign| sign.as_str() == "-") {
            -east_s
        } else {
            east_s
        },
    )
    .ok()?;
    Some(Moment {
        unix_ms: Some(
            offset.to_timestamp(civil).ok()?.as_millisecond()
                + i64::from(number(&["milli"]).unwrap_or(0)),
        ),
        zone_known: found.name("utc").or(found.name("sign")).is_some(),
        year_missing: year.is_none(),
        uptime_ms: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wrapper_gives_the_same_moment() {
        let iso = in_line("2025-03-04T10:15:02Z x").unwrap();
        assert_eq!(iso.unix_ms, Some(1_741_083_302_000));
        for line in [
            "[Tue Mar  4 10:15:02 2025] x",
            "kern  :warn  : 2025-03-04T11:15:02,000789+01:00 x",
            "Mar 04 10:15:02 node7 kernel: x",
            "[rank1]:[E0304 10:15:02.000123 x",
            "03/04/2025 10:15:02 - INFO - x",
            "Tue 04 Mar 2025 10:15:02 AM UTC",
            "ERROR 03-04 10:15:02 engine.py:1] x",
            r#"{"__REALTIME_TIMESTAMP":"1741083302000123"}"#,
        ] {
            assert_eq!(
                in_line(line).and_then(|moment| moment.ms_after(&iso)),
                Some(0),
                "{line}"
            );
        }
        assert_eq!(
            ["[ 4123.456789] x", "4,2817,4123456789,-;x"]
                .map(|line| in_line(line).unwrap().uptime_ms),
            [Some(4_123_456); 2]
        );
        assert_eq!(in_line("2025-13-44 99:00:00 and 12:30:00"), None);
    }
}
