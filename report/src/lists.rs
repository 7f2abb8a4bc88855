//! The lists of nodes and of runs. Their JSON is a public contract, as the report's is.

use std::collections::BTreeMap;

use comfy_table::Color;
use fleet_diagnosis::{Explanation, RunSummary, timestamp};
use fleet_proto::{Gpu, Inventory, Node, Run, hostlist, text};
use serde_json::{Value, json};

use crate::layout::{Style, counted_models};

fn known(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn inventories(nodes: &[Node]) -> Vec<(&Node, &Inventory)> {
    let mut nodes: Vec<_> = nodes
        .iter()
        .filter_map(|node| Some((node, node.inventory.as_ref()?)))
        .collect();
    nodes.sort_by(|left, right| hostlist::compare(&left.1.node, &right.1.node));
    nodes
}

/// With no card on the bus, a missing driver is no problem.
fn problem(inventory: &Inventory) -> Option<&str> {
    inventory
        .driver_problem()
        .filter(|_| !inventory.pci_cards.is_empty())
        .map(|driver| &*driver.problem)
}

pub fn nodes_json(nodes: &[Node]) -> Value {
    let describe = |(node, inventory): (&Node, &Inventory)| {
        let gpu = |gpu: &Gpu| {
            json!({
                "id": inventory.gpu_id(gpu.index), "model": known(&gpu.model), "uuid": known(&gpu.uuid),
                "pci_address": known(&gpu.pci_address), "serial": known(&gpu.serial), "arch": known(&gpu.arch),
                "memory_mib": Some(gpu.memory_mib).filter(|&mib| mib > 0), "power_limit_w": gpu.power_limit_w,
            })
        };
        let host = inventory.host.clone().unwrap_or_default();
        json!({
            "name": inventory.node, "online": node.online, "last_seen": timestamp(node.last_seen_unix_ms), "runs": node.runs, "has_twin": node.has_twin,
            "labels": inventory.labels, "agent_version": inventory.agent_version, "job_user": known(&inventory.job_user), "simulated": inventory.simulated(),
            "driver": known(inventory.driver_version()), "driver_problem": problem(inventory),
            "host": {"model": known(&host.cpu_model), "cores": host.cores, "memory_mib": host.memory_bytes >> 20, "kernel": host.kernel},
            "gpus": inventory.gpus.iter().map(gpu).collect::<Value>(),
        })
    };
    inventories(nodes).into_iter().map(describe).collect()
}

/// Nodes that are alike share a row.
pub fn nodes_text(nodes: &[Node], style: Style) -> String {
    let (mut groups, nodes): (BTreeMap<_, Vec<&str>>, _) = (BTreeMap::new(), inventories(nodes));
    for (node, inventory) in &nodes {
        let state = match node.runs.first() {
            _ if !node.online => format!("offline since {}", timestamp(node.last_seen_unix_ms)),
            _ if node.has_twin => "two agents have this name".into(),
            Some(run) => format!("in run {run}"),
            None => "online".into(),
        };
        let gpus = match inventory.gpus.len() {
            0 if inventory.pci_cards.is_empty() => "none".into(),
            0 => format!("{} on the PCI bus", inventory.pci_cards.len()),
            _ => counted_models(inventory.gpus.iter().map(|gpu| &*gpu.model)),
        };
        let simulated = if inventory.simulated() {
            " (simulated)"
        } else {
            ""
        };
        let driver = format!(
            "{}{simulated}",
            problem(inventory).unwrap_or(inventory.driver_version())
        );
        let labels = inventory
            .labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(",");
        groups
            .entry((node.online, [state, gpus, driver, labels]))
            .or_default()
            .push(&inventory.node);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|left, right| hostlist::compare(left.1[0], right.1[0]));
    let rows = groups
        .into_iter()
        .map(|((online, [state, gpus, driver, labels]), names)| {
            (
                [hostlist::fold(names), state, gpus, driver, labels],
                (!online).then_some(Color::Red),
            )
        });
    match nodes.is_empty() {
        true => "No node has joined. `fleetctl token` gives the command to run on each.\n".into(),
        false => style.table(["NODES", "STATE", "GPUS", "DRIVER", "LABELS"], 1, rows),
    }
}

pub fn run_json(run: &Run) -> Value {
    let mut value = json!(RunSummary::from(run));
    let spec = run.burn_in();
    value["hostlist"] = json!(run.nodes);
    value["suite"] = json!(spec.map(|spec| &spec.suite));
    value["cause"] = json!(known(&run.cause));
    value["simulated"] = json!(run.simulated);
    value
}

pub(crate) fn what(run: &Run) -> String {
    let job = run
        .reproduce()
        .and_then(|spec| spec.job.as_ref())
        .map(|job| format!("reproduce {}", job.name()));
    job.or(run.burn_in().map(|spec| format!("burn-in {}", spec.suite)))
        .unwrap_or_default()
        + if run.simulated { " (simulated)" } else { "" }
}

pub fn runs_text(runs: &[Run], style: Style) -> String {
    let row = |run: &Run| {
        let took = run
            .ended_unix_ms
            .map(|ended| text::duration(ended.saturating_sub(run.started_unix_ms)))
            .unwrap_or_default();
        let cells = [
            run.id.to_string(),
            timestamp(run.started_unix_ms),
            took,
            run.state().name().into(),
            run.cause.clone(),
            what(run),
            run.nodes.clone(),
        ];
        (cells, (run.cause == "hardware").then_some(Color::Red))
    };
    match runs.is_empty() {
        true => "No run yet. Start one with `fleetctl burn-in --nodes all`.\n".into(),
        false => style.table(
            ["RUN", "STARTED", "TOOK", "STATE", "CAUSE", "WHAT", "NODES"],
            4,
            runs.iter().map(row),
        ),
    }
}

pub fn explanations_text(explanations: &[Explanation], style: Style) -> String {
    let one = |it: &Explanation| {
        let kind = match &*it.kind {
            "finding" => String::new(),
            "xid" => "Xid ".into(),
            "runtime-legacy" => "Before CUDA 10.1, runtime error ".into(),
            "runtime" | "driver" => format!("CUDA {} error ", it.kind),
            library => format!("{library} error "),
        };
        let title = format!(
            "{kind}{}{}",
            it.code,
            it.name
                .as_ref()
                .map(|name| format!(": {name}"))
                .unwrap_or_default()
        );
        let action = it
            .action
            .as_ref()
            .map(|action| format!(" Action: {action}."))
            .unwrap_or_default();
        let cause = format!(
            "{}: {}.{action}",
            if it.kind == "finding" {
                "Cause"
            } else {
                "Usual cause"
            },
            it.usual_cause
        );
        let lines = [&cause, &it.text].map(|line| {
            if line.is_empty() {
                String::new()
            } else {
                style.paragraph("  ", line)
            }
        });
        style.bold(&style.paragraph("", &title)) + &lines.concat()
    };
    explanations.iter().map(one).collect::<Vec<_>>().join("\n")
}
