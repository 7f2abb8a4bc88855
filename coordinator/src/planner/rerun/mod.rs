//! `burn-in --retest`: what did not pass in an earlier run, with the same suite and seed.

mod company;

use std::collections::{BTreeMap, BTreeSet};

use fleet_diagnosis::{Device, Finding, Report, Verdict};
use fleet_proto::{BurnInSpec, Run, ids};

use self::company::Candidates;

/// Why an earlier run cannot be repeated.
#[derive(Debug, thiserror::Error)]
pub enum RerunError {
    /// It was an experiment.
    #[error("run {0} is no burn-in")]
    NoBurnIn(u64),
    /// No device is left to test.
    #[error("everything passed in run {0}, so there is nothing to retest")]
    AllPassed(u64),
}

/// The burn-in that repeats what did not pass in `run`, whose judgement is `report`.
///
/// With `only`, it takes those devices or nodes whatever their verdict was, and needs the
/// fleet's `open` findings.
pub fn spec(
    run: &Run,
    report: &Report,
    open: &[Finding],
    only: &[String],
) -> Result<BurnInSpec, RerunError> {
    let id = run.id;
    let earlier = run.burn_in().cloned().ok_or(RerunError::NoBurnIn(id))?;

    let failed = report
        .devices
        .iter()
        .filter(|device| device.verdict != Verdict::Pass)
        .map(|device| device.id.clone());
    let named = report
        .findings
        .iter()
        .flat_map(|finding| finding.nodes.clone());
    let mut chosen: BTreeSet<_> = if only.is_empty() {
        failed.chain(named).collect()
    } else {
        only.iter().cloned().collect()
    };
    if chosen.is_empty() {
        return Err(RerunError::AllPassed(id));
    }

    // Alone, a straggler would pass and a hang would have no control, so some cards that passed run beside them.
    let is_chosen = |device: &&Device| is_among(device, &chosen);
    let own: Vec<_> = report.devices.iter().filter(is_chosen).collect();
    let mut findings = report.findings.clone();
    if !only.is_empty() {
        // An open finding of that run may come of an earlier release's rules, and still needs its company to be cleared.
        findings.extend(
            open.iter()
                .cloned()
                .filter(|it| it.open.as_ref().is_some_and(|open| open.run == Some(id))),
        );
    }
    let compared = findings.iter().filter(|it| {
        it.replay
            .as_ref()
            .is_some_and(|command| command.contains("--retest"))
    });
    let compared: BTreeSet<_> = compared
        .flat_map(|it| it.devices.iter().chain(&it.nodes))
        .collect();
    let lonely = own
        .iter()
        .copied()
        .filter(|it| compared.contains(&it.id) || compared.contains(&it.node));
    let passed: Vec<_> = report
        .devices
        .iter()
        .filter(|it| it.verdict == Verdict::Pass && !is_chosen(it))
        .collect();
    // What most nodes have is judged by whole nodes, of which the sound have to be the most.
    let of_majority = findings
        .iter()
        .filter(|it| fleet_diagnosis::needs_majority(&it.code));
    let odd: BTreeSet<_> = of_majority.clone().flat_map(|it| it.places()).collect();
    let own_nodes: BTreeSet<_> = own.iter().map(|it| it.node.as_str()).collect();
    let odd_retested = odd.intersection(&own_nodes).count();
    let needed = of_majority
        .map(|it| fleet_diagnosis::sound_nodes_needed(&it.code, odd_retested))
        .max();

    let candidates = Candidates::new(&report.nodes, &report.devices, &odd);
    let mut company = candidates.peers(lonely, &passed);
    company.extend(candidates.sound_nodes(&own, needed.unwrap_or(0)));
    chosen.extend(company);
    let accepted_port_counts = accepted_port_counts(&report, &chosen);
    let only: Vec<_> = chosen.into_iter().collect();
    let nodes = ids::nodes_of(&only).unwrap_or(earlier.nodes.clone());
    let unknown = report.nodes.iter().filter(|node| {
        node.driver.is_none() && only.iter().any(|id| ids::node_of(id) == node.name)
    });
    Ok(BurnInSpec {
        nodes,
        only: only.clone(),
        accepted_port_counts,
        expect_nodes: fleet_proto::hostlist::fold(unknown.map(|node| &node.name)),
        ..earlier
    })
}

/// Whether `names` has the device's id, its UUID or its node.
fn is_among(device: &Device, names: &BTreeSet<String>) -> bool {
    names.contains(&device.id)
        || names.contains(&device.node)
        || device.uuid.iter().any(|uuid| names.contains(uuid))
}

/// Of the nodes in the retest, the numbers of ports that the earlier run accepted.
fn accepted_port_counts(report: &Report, chosen: &BTreeSet<String>) -> BTreeMap<String, u32> {
    let is_retested = |device: &&Device| is_among(device, chosen);
    let retested: BTreeSet<_> = report
        .devices
        .iter()
        .filter(is_retested)
        .map(|it| &it.node)
        .collect();
    let accepted = report
        .nodes
        .iter()
        .filter(|it| retested.contains(&it.name) && it.infiniband_ports_accepted);
    accepted
        .filter_map(|node| Some((node.name.clone(), node.infiniband_ports? as u32)))
        .collect()
}
