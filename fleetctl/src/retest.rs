//! `burn-in --retest`: what did not pass in an earlier run, with the same suite and seed.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Device, DeviceKind, Verdict};
use fleet_proto::{BurnInSpec, ids};

use crate::session::Session;

/// Enough for a comparison.
const PEERS: usize = 3;

/// With `only`, those devices or nodes whatever their verdict was.
pub async fn spec(session: &mut Session, run: u64, only: &[String]) -> Result<BurnInSpec> {
    let report = session.report(run).await?.0;
    let id = report.run.as_ref().map_or(run, |run| run.id);
    let earlier =
        session.runs(0).await?.into_iter().find(|run| run.id == id).and_then(|run| run.burn_in().cloned());
    let earlier = earlier.with_context(|| format!("run {id} is no burn-in"))?;

    let failed = report
        .devices
        .iter()
        .filter(|device| device.verdict != Verdict::Pass)
        .map(|device| device.id.clone());
    let named = report.findings.iter().flat_map(|finding| finding.nodes.clone());
    let mut chosen: BTreeSet<_> =
        if only.is_empty() { failed.chain(named).collect() } else { only.iter().cloned().collect() };
    ensure!(!chosen.is_empty(), "everything passed in run {id}, so there is nothing to retest");

    // Alone, a straggler would pass and a hang would have no control, so some cards that passed run beside them.
    let is_chosen = |device: &&Device| {
        chosen.contains(&device.id)
            || chosen.contains(&device.node)
            || device.uuid.iter().any(|uuid| chosen.contains(uuid))
    };
    let own: Vec<_> = report.devices.iter().filter(is_chosen).collect();
    let needs_company = |device: &&&Device| {
        let about = |it: &&fleet_diagnosis::Finding| {
            it.devices.contains(&device.id) || it.nodes.contains(&device.node)
        };
        report
            .findings
            .iter()
            .filter(about)
            .any(|it| it.replay.as_ref().is_some_and(|command| command.contains("--retest")))
    };
    let mut company = BTreeSet::new();
    for device in own.iter().filter(needs_company) {
        let mut peers: Vec<_> = report
            .devices
            .iter()
            .filter(|it| it.verdict == Verdict::Pass && it.model == device.model && !is_chosen(it))
            .collect();
        peers.sort_by_key(|it| (!company.contains(&it.id), it.node != device.node));
        company.extend(peers.iter().take(PEERS).map(|it| it.id.clone()).collect::<Vec<_>>());
    }
    // What most nodes have is judged by whole nodes, of which the sound have to be the most.
    let of_majority = report.findings.iter().filter(|it| fleet_diagnosis::needs_majority(&it.code));
    let odd: BTreeSet<_> =
        of_majority.flat_map(|it| it.places()).filter(|name| own.iter().any(|it| it.node == *name)).collect();
    let models: BTreeSet<_> = own
        .iter()
        .filter(|it| odd.contains(&*it.node) && it.kind == DeviceKind::Gpu)
        .map(|it| &it.model)
        .collect();
    for model in models {
        let alike: BTreeSet<_> =
            report.devices.iter().filter(|it| it.model == *model).map(|it| &it.node).collect();
        let sound = report
            .nodes
            .iter()
            .filter(|it| it.verdict == Verdict::Pass && alike.contains(&it.name) && !odd.contains(&*it.name));
        company.extend(sound.take(odd.len() + 1).map(|it| it.name.clone()));
    }
    chosen.extend(company);
    let only: Vec<_> = chosen.into_iter().collect();
    let nodes = nodes_of(&only).unwrap_or(earlier.nodes.clone());
    let unknown = report
        .nodes
        .iter()
        .filter(|node| node.driver.is_none() && only.iter().any(|id| ids::node_of(id) == node.name));
    Ok(BurnInSpec {
        nodes,
        only: only.clone(),
        expect_nodes: fleet_proto::hostlist::fold(unknown.map(|node| &node.name)),
        ..earlier
    })
}

/// As a hostlist, unless a card is given by its UUID.
pub fn nodes_of(only: &[String]) -> Option<String> {
    only.iter()
        .all(|name| !name.starts_with("GPU-"))
        .then(|| fleet_proto::hostlist::fold(only.iter().map(|id| ids::node_of(id))))
}
