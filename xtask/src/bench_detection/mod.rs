//! How many planted faults a burn-in finds, and how many sound cards it blames, beside a baseline.

pub mod baseline;
mod fleets;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Cause, Finding, Report, Verdict};

use self::fleets::{KINDS, Kind, Reach, SOUND_NODE};

const FLEETS: usize = 50;
const BUDGET_SECONDS: u64 = 5;
const LEAST_FOUND_PERCENT: usize = 99;
const LEAST_SOUND_CARDS: usize = 300;
/// They are copied, so that a run that is resumed measures the same build.
const PROGRAMS: [&str; 4] = ["fleetctl", "gpu-sim", "libgpu_sim.so", "xtask"];

/// The report, and the nodes on which the baseline failed.
type Measured = (Report, Vec<String>);

fn measure(folder: &Path, fleet: usize) -> Result<Measured> {
    let file = folder.join(format!("{fleet}.toml"));
    let saved = folder.join(format!("{fleet}.json"));
    if let Some(measured) = fs::read(&saved)
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok())
    {
        return Ok(measured);
    }
    fs::write(&file, fleets::file(fleet))?;
    let simulator = |verb: &str| {
        let mut command = Command::new(folder.join("gpu-sim"));
        command.arg(verb).arg(&file).stdin(Stdio::null());
        command
    };
    let options = format!(
        "--nodes=all --devices=gpu --suite=standard --duration={BUDGET_SECONDS}s --seed={fleet} --format=json"
    );
    let output = simulator("run")
        .args(["--", "burn-in"])
        .args(options.split(' '))
        .output()?;
    let report = serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;

    let nodes = fleets::planted(fleet)
        .into_iter()
        .map(|it| it.0)
        .chain((fleet == 0).then(|| SOUND_NODE.into()));
    let start = |node: String| {
        let child = simulator("exec")
            .args([&node, "--"])
            .arg(folder.join("xtask"))
            .arg("baseline")
            .stderr(Stdio::null())
            .spawn();
        child.map(|child| (node, child))
    };
    let mut failed = Vec::new();
    for (node, mut child) in nodes.map(start).collect::<Result<Vec<_>, _>>()? {
        failed.extend((!child.wait()?.success()).then_some(node));
    }
    ensure!(
        failed.iter().all(|node| node != SOUND_NODE),
        "the baseline fails sound cards"
    );
    let measured = (report, failed);
    fs::write(saved, serde_json::to_vec(&measured)?)?;
    Ok(measured)
}

fn is_found(report: &Report, node: &str, kind: &Kind) -> bool {
    let card = format!("{node}/gpu1");
    let names_it = |finding: &Finding| {
        let by_node = kind.reach != Reach::Card || kind.cause != Cause::Hardware;
        finding.devices.contains(&card)
            || (by_node && finding.nodes.iter().any(|name| name == node))
    };
    report
        .findings
        .iter()
        .any(|finding| finding.cause == kind.cause && names_it(finding))
}

pub fn run(fresh: bool) -> Result<()> {
    let folder = crate::target_dir().join("bench-detection");
    if fresh || !folder.join("xtask").exists() {
        crate::build_release()?;
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        for name in PROGRAMS {
            fs::copy(
                crate::target_dir().join("release").join(name),
                folder.join(name),
            )?;
        }
    }
    // Planted, found, and found by the baseline.
    let mut counts = BTreeMap::<_, [usize; 3]>::new();
    let mut sound = Vec::new();
    for fleet in 0..FLEETS {
        let (report, failed) = measure(&folder, fleet)?;
        let planted = fleets::planted(fleet);
        for (node, kind) in &planted {
            let found = is_found(&report, node, kind);
            let all = counts.entry(kind.name).or_default();
            *all = [
                all[0] + 1,
                all[1] + usize::from(found),
                all[2] + usize::from(failed.contains(node)),
            ];
            eprintln!(
                "fleet {fleet}, {node}, {}: {}",
                kind.name,
                if found { "found" } else { "MISSED" }
            );
        }
        let beside_a_fault = |id: &str| {
            planted
                .iter()
                .any(|(node, kind)| kind.reach != Reach::BothCards && id == format!("{node}/gpu0"))
        };
        let cards = report
            .devices
            .into_iter()
            .filter(|card| card.node == SOUND_NODE || beside_a_fault(&card.id));
        sound.extend(cards.map(|card| (fleet, card.id, card.verdict)));
    }

    println!("| Fault | Planted | Found | By the baseline |\n|---|---|---|---|");
    let all: [usize; 3] =
        std::array::from_fn(|column| counts.values().map(|row| row[column]).sum());
    for (name, [planted, found, by_baseline]) in KINDS
        .iter()
        .map(|kind| (kind.name, counts[kind.name]))
        .chain([("All", all)])
    {
        println!("| {name} | {planted} | {found} | {by_baseline} |");
    }
    let with = |verdicts: &[Verdict]| {
        sound
            .iter()
            .filter(|card| verdicts.contains(&card.2))
            .collect::<Vec<_>>()
    };
    let blamed = with(&[Verdict::Fail, Verdict::Suspect]);
    println!(
        "Of {} sound cards, blamed: {blamed:?}; untested: {:?}",
        sound.len(),
        with(&[Verdict::Untested])
    );
    ensure!(
        100 * all[1] >= LEAST_FOUND_PERCENT * all[0],
        "fewer than {LEAST_FOUND_PERCENT}% were found"
    );
    ensure!(
        blamed.is_empty() && sound.len() >= LEAST_SOUND_CARDS,
        "a sound card was blamed, or too few ran"
    );
    Ok(())
}
