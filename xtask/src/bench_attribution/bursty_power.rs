//! What `analyze` finds on bursty fleets whose hardware is bad, or once was.

use anyhow::Result;
use fleet_diagnosis::Report;
use fleet_logs::Signatures;

use super::FLEETS_A_CAUSE;
use super::bursty_sound::outages_in;
use super::engine::analyze;
use super::seeded::blamed;
use super::seeded::bursty::{Columns, Culprit, History, Scenario, Truth};
use super::sweep::{in_short, print_misses, sweep};
use super::verdict::{self, Verdict, overlap};

/// What was made of one fleet.
struct Tried {
    seed: u64,
    truth: Truth,
    report: Report,
}

impl Tried {
    fn verdict(&self) -> Verdict {
        let bad: Vec<_> = self.truth.bad.iter().map(Culprit::name).collect();
        Verdict::of(&self.report, &bad)
    }

    /// Whether the past faults name the repaired node, or a card of it.
    fn tells_of_the_repair(&self) -> bool {
        let analysis = self.report.analysis.iter();
        let past_faults = analysis.flat_map(|analysis| &analysis.past_faults);
        let mut named = past_faults.flat_map(|fault| fault.nodes.iter().chain(&fault.devices));
        let repaired = &self.truth.repaired;
        named.any(|name| repaired.iter().any(|culprit| overlap(&culprit.node, name)))
    }

    /// The seed, what was planted and what was blamed.
    fn in_short(&self) -> String {
        let culprits = self.truth.bad.iter().chain(&self.truth.repaired);
        let planted: Vec<_> = culprits
            .map(|culprit| format!("{} ended {} runs", culprit.name(), culprit.runs_ended))
            .collect();
        format!(
            "seed {}: {}; blamed [{}]",
            self.seed,
            planted.join(", "),
            in_short(&blamed(&self.report))
        )
    }
}

pub fn run(signatures: &Signatures) -> Result<()> {
    println!("\nOf {FLEETS_A_CAUSE} bursty fleets with each fault, what analyze makes of it:");
    verdict::print_heading();
    let mut all = Vec::new();
    for scenario in Scenario::FAULTY {
        let fleets = try_fleets(scenario, signatures)?;
        let verdicts: Vec<_> = fleets.iter().map(Tried::verdict).collect();
        verdict::print_counts(&scenario.to_string(), &verdicts);
        all.push(fleets);
    }
    for (scenario, fleets) in Scenario::FAULTY.into_iter().zip(&all) {
        print_details(scenario, fleets);
    }

    let repaired = try_fleets(Scenario::Repaired, signatures)?;
    let untold = repaired.iter().filter(|fleet| !fleet.tells_of_the_repair());
    println!(
        "Of {FLEETS_A_CAUSE} repaired nodes, {} are among the past faults.",
        repaired.len() - untold.clone().count()
    );
    print_misses("Not among them", untold.map(Tried::in_short));
    Ok(())
}

fn try_fleets(scenario: Scenario, signatures: &Signatures) -> Result<Vec<Tried>> {
    let seeds: Vec<_> = (0..FLEETS_A_CAUSE).collect();
    sweep(&seeds, |&seed| {
        let history = History::new(scenario, seed);
        Ok(Tried {
            seed,
            report: analyze(&history.csv(Columns::All), signatures)?,
            truth: history.truth,
        })
    })
}

fn print_details(scenario: Scenario, fleets: &[Tried]) {
    for verdict in [Verdict::SoundBlamed, Verdict::Partly, Verdict::Missed] {
        let misses = fleets.iter().filter(|fleet| fleet.verdict() == verdict);
        let heading = format!("{scenario}, {verdict}");
        print_misses(&heading, misses.map(Tried::in_short));
    }
    if fleets.iter().all(|fleet| fleet.truth.outage.is_some()) {
        let reported_once = fleets.iter().filter(|fleet| outages_in(&fleet.report) == 1);
        println!(
            "  {scenario}: its outage is reported once in {}.",
            reported_once.count()
        );
    }
}
