//! The CPU time that `analyze` takes, and how it grows with the rows.

use anyhow::{Result, ensure};
use fleet_logs::Signatures;
use rustix::time::{ClockId, clock_gettime};

use super::BACKGROUND_RATE;
use super::engine::{judge, parse};
use super::large_tables::Layout;
use super::seeded::blamed;
use super::seeded::tables::{Planted, Shape, table};

/// Reading and judging a table with few jobs may take this many times as long as reading it.
const MOST_TIMES_PARSING: f64 = 10.0;
/// Ten times the rows may take this many times as long.
const MOST_GROWTH: f64 = 15.0;
/// The same for awkward tables, whose many names outgrow the caches. Their square would give 100.
const MOST_AWKWARD_GROWTH: f64 = 20.0;
/// A million rows with many buggy jobs must take less than this. After any table that takes
/// longer no larger one is tried, since that might take hours.
const MOST_SECONDS: f64 = 15.0;

/// Seconds of CPU for one table.
struct Timing {
    parsing: f64,
    /// To parse it and judge it.
    whole: f64,
}

/// Few jobs, and one card in 200 bad.
pub fn many_bad_cards(signatures: &Signatures) -> Result<()> {
    println!("\nIndependent runs of ten jobs over 10,000 GPUs, of which 50 are bad:");
    let mut for_a_tenth = None;
    for rows in [100_000, 1_000_000, 10_000_000] {
        let shape = Shape {
            nodes: 2500,
            rows,
            large_runs: true,
            background: BACKGROUND_RATE,
        };
        let timing = measure(rows, &table(1, Planted::ManyCards, shape), signatures)?;
        ensure!(
            timing.whole <= MOST_TIMES_PARSING * timing.parsing,
            "{rows} rows of ten jobs take more than {MOST_TIMES_PARSING} times their parsing"
        );
        if let Some(for_a_tenth) = &for_a_tenth {
            check_growth("ten jobs", for_a_tenth, &timing, MOST_GROWTH)?;
        }
        for_a_tenth = Some(timing);
    }
    Ok(())
}

/// Up to a million rows, of which each size must be quick.
pub fn many_buggy_jobs(signatures: &Signatures, layout: Layout) -> Result<()> {
    println!("\nIndependent runs, {layout}:");
    let for_a_tenth = measure_within_limit(layout, 100_000, signatures)?;
    measure_within_limit(layout, 300_000, signatures)?;
    let for_a_million = measure_within_limit(layout, 1_000_000, signatures)?;
    check_growth(
        &layout.to_string(),
        &for_a_tenth,
        &for_a_million,
        MOST_GROWTH,
    )
}

/// A table, and one of ten times the rows.
pub fn growth(signatures: &Signatures, layout: Layout) -> Result<()> {
    println!("\nIndependent runs, {layout}:");
    // A wide job's row stands for over a thousand cards.
    let rows = if layout == Layout::WideJobs {
        1000
    } else {
        100_000
    };
    let for_a_tenth = measure_within_limit(layout, rows, signatures)?;
    let for_all = measure(10 * rows, &layout.table(10 * rows), signatures)?;
    check_growth(
        &layout.to_string(),
        &for_a_tenth,
        &for_all,
        MOST_AWKWARD_GROWTH,
    )
}

fn check_growth(what: &str, for_a_tenth: &Timing, for_all: &Timing, most: f64) -> Result<()> {
    let growth = for_all.whole / for_a_tenth.whole;
    println!("  Ten times the rows take {growth:.1} times as long.");
    ensure!(
        growth <= most,
        "{what}: ten times the rows take more than {most} times as long"
    );
    Ok(())
}

fn measure_within_limit(layout: Layout, rows: u32, signatures: &Signatures) -> Result<Timing> {
    let timing = measure(rows, &layout.table(rows), signatures)?;
    ensure!(
        timing.whole < MOST_SECONDS,
        "{layout}: {rows} rows take more than {MOST_SECONDS} s of CPU"
    );
    Ok(timing)
}

/// Times one table, and prints a line about it.
fn measure(rows: u32, text: &str, signatures: &Signatures) -> Result<Timing> {
    let (_, splitting) = timed(|| {
        csv::Reader::from_reader(text.as_bytes())
            .into_records()
            .count()
    });
    let (outcomes, parsing) = timed(|| parse(text, signatures));
    let outcomes = outcomes?;
    let (report, judging) = timed(|| judge(outcomes));
    let whole = parsing + judging;
    println!(
        "  {rows} rows: {whole:.2} s of CPU, {:.1} times its own parsing and {:.1} times the csv \
         crate's; {} blamed, {} findings.",
        whole / parsing,
        whole / splitting,
        blamed(&report).len(),
        report.findings.len()
    );
    Ok(Timing { parsing, whole })
}

/// What some work gives, and the seconds of CPU that it takes.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let began = clock_gettime(ClockId::ProcessCPUTime);
    let result = work();
    let spent = clock_gettime(ClockId::ProcessCPUTime) - began;
    (result, spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9)
}
