//! False alarms of `analyze` on bursty fleets whose hardware is sound, and the outages it reports.

use anyhow::{Result, ensure};
use fleet_diagnosis::{Cause, Report};
use fleet_logs::Signatures;

use super::engine::analyze;
use super::seeded::blamed;
use super::seeded::bursty::{Columns, History, Scenario};
use super::sweep::{in_short, print_misses, sweep};
use super::three_strikes::three_strikes;
use super::{MOST_FALSE_ALARMS, SOUND_FLEETS};

const OUTAGE_CODE: &str = "fleet-outage";
const FEWER_COLUMNS: [Columns; 4] = [
    Columns::NoUser,
    Columns::OnlyStart,
    Columns::NoTimes,
    Columns::NoUserOrTimes,
];

/// What was made of one fleet.
struct Tried {
    scenario: Scenario,
    seed: u64,
    /// The hardware that was blamed, in short, if any was.
    blamed: Option<String>,
    has_watch_list: bool,
    /// For each of [`FEWER_COLUMNS`].
    is_blamed_with: Vec<bool>,
    is_blamed_by_three_strikes: bool,
    had_outage: bool,
    outages_reported: usize,
}

impl Tried {
    fn new(seed: u64, signatures: &Signatures) -> Result<Self> {
        let scenario = Scenario::SOUND[seed as usize % Scenario::SOUND.len()];
        let history = History::new(scenario, seed);
        let is_blamed_with = |columns| -> Result<bool> {
            let report = analyze(&history.csv(columns), signatures)?;
            Ok(!blamed(&report).is_empty())
        };
        let text = history.csv(Columns::All);
        let report = analyze(&text, signatures)?;
        let names = blamed(&report);
        Ok(Self {
            scenario,
            seed,
            blamed: (!names.is_empty()).then(|| in_short(&names)),
            has_watch_list: report
                .analysis
                .iter()
                .any(|found| !found.watch_list.is_empty()),
            is_blamed_with: FEWER_COLUMNS
                .into_iter()
                .map(is_blamed_with)
                .collect::<Result<_>>()?,
            is_blamed_by_three_strikes: !three_strikes(&text)?.is_empty(),
            had_outage: history.truth.outage.is_some(),
            outages_reported: outages_in(&report),
        })
    }

    /// The findings of an outage beyond the one that the fleet had, if it had one.
    fn false_outages(&self) -> usize {
        self.outages_reported.saturating_sub(self.had_outage.into())
    }

    fn name(&self) -> String {
        format!("{} {}", self.scenario, self.seed)
    }
}

/// How many findings are of an outage across the fleet.
pub fn outages_in(report: &Report) -> usize {
    let findings = report.findings.iter();
    findings
        .filter(|finding| finding.code == OUTAGE_CODE && finding.cause == Cause::Environment)
        .count()
}

pub fn run(signatures: &Signatures, first_seed: u32) -> Result<()> {
    let first_seed = u64::from(first_seed);
    let seeds: Vec<_> = (first_seed..first_seed + SOUND_FLEETS).collect();
    let fleets = sweep(&seeds, |&seed| Tried::new(seed, signatures))?;
    print_false_alarms(&fleets);
    print_outages(&fleets);
    let false_alarms = fleets.iter().filter(|fleet| fleet.blamed.is_some()).count();
    ensure!(
        false_alarms <= MOST_FALSE_ALARMS,
        "analyze blames {false_alarms} sound bursty fleets, which is more than {MOST_FALSE_ALARMS}"
    );
    Ok(())
}

fn print_false_alarms(fleets: &[Tried]) {
    println!(
        "\nOf {SOUND_FLEETS} bursty fleets with no current hardware fault, in how many hardware \
         is blamed:"
    );
    let headings = [
        "fleets",
        "analyze",
        "(watches)",
        "no user",
        "no end",
        "no times",
        "neither",
        "3 strikes",
    ];
    print_row("", headings.map(String::from));
    for scenario in Scenario::SOUND {
        let of_scenario = fleets.iter().filter(|fleet| fleet.scenario == scenario);
        print_counts(&scenario.to_string(), of_scenario);
    }
    print_counts("all", fleets.iter());
    let false_alarms = fleets.iter().filter_map(|fleet| {
        let blamed = fleet.blamed.as_ref()?;
        Some(format!("{}: {blamed}", fleet.name()))
    });
    print_misses("Blamed, by scenario and seed", false_alarms);
}

fn print_counts<'a>(label: &str, fleets: impl Iterator<Item = &'a Tried> + Clone) {
    let count = |holds: fn(&Tried) -> bool| fleets.clone().filter(|fleet| holds(fleet)).count();
    let counts = [
        count(|_| true),
        count(|fleet| fleet.blamed.is_some()),
        count(|fleet| fleet.has_watch_list),
        count(|fleet| fleet.is_blamed_with[0]),
        count(|fleet| fleet.is_blamed_with[1]),
        count(|fleet| fleet.is_blamed_with[2]),
        count(|fleet| fleet.is_blamed_with[3]),
        count(|fleet| fleet.is_blamed_by_three_strikes),
    ];
    print_row(label, counts.map(|count| count.to_string()));
}

fn print_row(label: &str, cells: [String; 8]) {
    print!("  {label:<26}");
    for cell in cells {
        print!("{cell:>11}");
    }
    println!();
}

fn print_outages(fleets: &[Tried]) {
    let with_outage = fleets.iter().filter(|fleet| fleet.had_outage);
    let reported_once = with_outage
        .clone()
        .filter(|fleet| fleet.outages_reported == 1);
    println!(
        "Of their {} outages, {} are reported once as `environment`. {} findings of an outage are \
         false or repeats.",
        with_outage.clone().count(),
        reported_once.count(),
        fleets.iter().map(Tried::false_outages).sum::<usize>()
    );
    let unreported = with_outage.filter(|fleet| fleet.outages_reported == 0);
    print_misses("Not reported", unreported.map(Tried::name));
    let overreported = fleets.iter().filter(|fleet| fleet.false_outages() > 0);
    print_misses("False or repeated", overreported.map(Tried::name));
}
