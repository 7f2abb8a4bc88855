//! Measures how many planted faults a burn-in finds and how many sound cards it blames, beside a
//! baseline that works as gpu-burn does.

pub mod baseline;
mod fleets;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Cause, Finding, Report, Verdict};

use self::fleets::{KINDS, Planted, Reach, SOUND_NODE};

const FLEETS: usize = 50;
const BUDGET_SECONDS: u64 = 5;
const LEAST_FOUND_PERCENT: usize = 99;
const LEAST_SOUND_CARDS: usize = 300;
/// These are copied, so that a benchmark that is resumed measures the same build.
const PROGRAMS: [&str; 4] = ["fleetctl", "gpu-sim", "libgpu_sim.so", "xtask"];

/// The outcomes of one kind of fault, or of all.
#[derive(Clone, Copy, Default)]
struct Score {
    planted: usize,
    found: usize,
    found_by_baseline: usize,
}

impl Score {
    fn add(&mut self, found: bool, found_by_baseline: bool) {
        self.planted += 1;
        self.found += usize::from(found);
        self.found_by_baseline += usize::from(found_by_baseline);
    }

    fn print_row(self, name: &str) {
        println!(
            "| {name} | {} | {} | {} |",
            self.planted, self.found, self.found_by_baseline
        );
    }
}

/// A card with no fault, and what the burn-in said of it.
struct SoundCard {
    fleet: usize,
    id: String,
    verdict: Verdict,
}

/// The outcomes of all fleets so far.
#[derive(Default)]
struct Results {
    by_kind: BTreeMap<&'static str, Score>,
    total: Score,
    sound_cards: Vec<SoundCard>,
}

fn simulator(folder: &Path, verb: &str, fleet_file: &Path) -> Command {
    let mut command = Command::new(folder.join("gpu-sim"));
    command.arg(verb).arg(fleet_file).stdin(Stdio::null());
    command
}

fn burn_in(folder: &Path, fleet_file: &Path, seed: usize) -> Result<Report> {
    let mut command = simulator(folder, "run", fleet_file);
    command.args([
        "--",
        "burn-in",
        "--nodes=all",
        "--devices=gpu",
        "--suite=standard",
    ]);
    command.arg(format!("--duration={BUDGET_SECONDS}s"));
    command.arg(format!("--seed={seed}"));
    let output = command.arg("--format=json").output()?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Runs the baseline on each faulty node at once, and returns the nodes that it failed.
fn baseline_failures(folder: &Path, fleet_file: &Path, fleet: usize) -> Result<Vec<String>> {
    let mut nodes: Vec<String> = fleets::planted(fleet)
        .into_iter()
        .map(|fault| fault.node)
        .collect();
    // One sound node shows that the baseline does not fail everything.
    if fleet == 0 {
        nodes.push(SOUND_NODE.into());
    }
    let mut children = Vec::new();
    for node in nodes {
        let mut command = simulator(folder, "exec", fleet_file);
        command
            .args([&node, "--"])
            .arg(folder.join("xtask"))
            .arg("baseline");
        children.push((node, command.stderr(Stdio::null()).spawn()?));
    }
    let mut failed = Vec::new();
    for (node, mut child) in children {
        if !child.wait()?.success() {
            failed.push(node);
        }
    }
    ensure!(
        failed.iter().all(|node| node != SOUND_NODE),
        "the baseline fails sound cards"
    );
    Ok(failed)
}

/// Returns a fleet's report and the nodes that the baseline failed. They are saved, and measured
/// only if they have not been yet.
fn measure(folder: &Path, fleet: usize) -> Result<(Report, Vec<String>)> {
    let saved = folder.join(format!("{fleet}.json"));
    if let Ok(json) = fs::read(&saved)
        && let Ok(measured) = serde_json::from_slice(&json)
    {
        return Ok(measured);
    }
    let fleet_file = folder.join(format!("{fleet}.toml"));
    fs::write(&fleet_file, fleets::file(fleet))?;
    let report = burn_in(folder, &fleet_file, fleet)?;
    let failed_nodes = baseline_failures(folder, &fleet_file, fleet)?;
    let measured = (report, failed_nodes);
    fs::write(saved, serde_json::to_vec(&measured)?)?;
    Ok(measured)
}

/// Whether a finding has the right cause and names the faulty card. For a fault that is not in one
/// card's hardware, naming the node is enough.
fn is_found(report: &Report, fault: &Planted) -> bool {
    let kind = fault.kind;
    let card = format!("{}/gpu1", fault.node);
    let node_is_enough = kind.reach != Reach::Card || kind.cause != Cause::Hardware;
    let names_it = |finding: &Finding| {
        finding.devices.contains(&card) || (node_is_enough && finding.nodes.contains(&fault.node))
    };
    let mut findings = report.findings.iter();
    findings.any(|finding| finding.cause == kind.cause && names_it(finding))
}

impl Results {
    fn add_fleet(&mut self, fleet: usize, report: Report, baseline_failures: &[String]) {
        let mut sound_neighbours = Vec::new();
        for fault in fleets::planted(fleet) {
            let found = is_found(&report, &fault);
            let found_by_baseline = baseline_failures.contains(&fault.node);
            let of_kind = self.by_kind.entry(fault.kind.name).or_default();
            of_kind.add(found, found_by_baseline);
            self.total.add(found, found_by_baseline);
            let outcome = if found { "found" } else { "MISSED" };
            eprintln!(
                "fleet {fleet}, {}, {}: {outcome}",
                fault.node, fault.kind.name
            );
            if fault.kind.reach != Reach::BothCards {
                sound_neighbours.push(format!("{}/gpu0", fault.node));
            }
        }
        for card in report.devices {
            if card.node == SOUND_NODE || sound_neighbours.contains(&card.id) {
                self.sound_cards.push(SoundCard {
                    fleet,
                    id: card.id,
                    verdict: card.verdict,
                });
            }
        }
    }

    /// Describes each sound card that got one of these verdicts.
    fn sound_cards_with(&self, verdicts: &[Verdict]) -> Vec<String> {
        self.sound_cards
            .iter()
            .filter(|card| verdicts.contains(&card.verdict))
            .map(|card| format!("fleet {}, {}: {}", card.fleet, card.id, card.verdict))
            .collect()
    }
}

/// Builds the programs, and copies them into an empty folder.
fn start_afresh(folder: &Path) -> Result<()> {
    crate::build_release()?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    let built = crate::target_dir().join("release");
    for name in PROGRAMS {
        fs::copy(built.join(name), folder.join(name))?;
    }
    Ok(())
}

/// Runs the benchmark, or with `fresh` unset goes on where it was stopped, and prints its table.
pub fn run(fresh: bool) -> Result<()> {
    let folder = crate::target_dir().join("bench-detection");
    if fresh || !folder.join("xtask").exists() {
        start_afresh(&folder)?;
    }
    let mut results = Results::default();
    for fleet in 0..FLEETS {
        let (report, baseline_failures) = measure(&folder, fleet)?;
        results.add_fleet(fleet, report, &baseline_failures);
    }

    println!("| Fault | Planted | Found | By the baseline |\n|---|---|---|---|");
    for kind in &KINDS {
        results.by_kind[kind.name].print_row(kind.name);
    }
    let total = results.total;
    total.print_row("All");
    let sound = results.sound_cards.len();
    let blamed = results.sound_cards_with(&[Verdict::Fail, Verdict::Suspect]);
    let untested = results.sound_cards_with(&[Verdict::Untested]);
    println!("Of {sound} sound cards, blamed: {blamed:?}; untested: {untested:?}");

    ensure!(
        100 * total.found >= LEAST_FOUND_PERCENT * total.planted,
        "fewer than {LEAST_FOUND_PERCENT}% were found"
    );
    ensure!(
        blamed.is_empty() && sound >= LEAST_SOUND_CARDS,
        "a sound card was blamed, or too few ran"
    );
    Ok(())
}
