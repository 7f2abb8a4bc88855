//! The lists of nodes, of runs and of explanations. Their JSON is a public contract.

pub mod due;

use std::collections::BTreeMap;

use comfy_table::Color;
use fleet_diagnosis::{Cause, Explanation, PortLink, RunSummary, timestamp};
use fleet_proto::ids::DeviceId;
use fleet_proto::{Gpu, Inventory, NetworkPort, Node, Run, hostlist, text};
use serde_json::{Value, json};

use crate::layout::{Style, Table};
use crate::wording::{comma_list, counted_models, or_blank};

const BYTES_IN_A_MIB: u64 = 1 << 20;
const MBITS_IN_A_GBIT: f64 = 1000.0;
/// A node states its own version, so only so much of it is shown.
const LONGEST_VERSION: usize = 40;
const LONGEST_HOSTLIST: usize = 200;

/// Protobuf writes an unknown text as an empty one, and our JSON as null.
pub(crate) fn non_empty(text: &str) -> Option<&str> {
    if text.is_empty() { None } else { Some(text) }
}

/// The nodes that have an inventory, in the order of their names.
fn with_inventories(nodes: &[Node]) -> Vec<(&Node, &Inventory)> {
    let mut nodes: Vec<_> = nodes
        .iter()
        .filter_map(|node| Some((node, node.inventory.as_ref()?)))
        .collect();
    nodes.sort_by(|(_, left), (_, right)| hostlist::compare(&left.node, &right.node));
    nodes
}

/// What is wrong with the driver. A node with no card on its PCI bus needs none.
fn driver_problem(inventory: &Inventory) -> Option<&str> {
    if inventory.pci_cards.is_empty() {
        return None;
    }
    Some(&inventory.driver_problem()?.problem)
}

fn gpu_json(gpu: &Gpu, inventory: &Inventory) -> Value {
    json!({
        "id": inventory.gpu_id(gpu.index),
        "model": non_empty(&gpu.model),
        "uuid": non_empty(&gpu.uuid),
        "pci_address": non_empty(&gpu.pci_address),
        "serial": non_empty(&gpu.serial),
        "arch": non_empty(&gpu.arch),
        "memory_mib": (gpu.memory_mib > 0).then_some(gpu.memory_mib),
        "power_limit_w": gpu.power_limit_w,
    })
}

/// The rate that a port's link has agreed on, if it states one.
fn rate_gbit_per_s(port: &NetworkPort) -> Option<f64> {
    (port.mbit_per_s > 0).then_some(port.mbit_per_s as f64 / MBITS_IN_A_GBIT)
}

fn port_json(port: &NetworkPort, inventory: &Inventory) -> Value {
    json!({
        "id": DeviceId::port(&inventory.node, &port.name),
        "link": PortLink::from(port.link()),
        "up": port.up,
        "rate_gbit_per_s": rate_gbit_per_s(port),
        "mtu": (port.mtu > 0).then_some(port.mtu),
        "addresses": port.addresses,
        "model": non_empty(&port.model),
        "pci_address": non_empty(&port.pci_address),
        "hardware_address": non_empty(&port.hardware_address),
    })
}

fn node_json(node: &Node, inventory: &Inventory, coordinator_version: &str) -> Value {
    let host = inventory.host.clone().unwrap_or_default();
    let gpus: Value = inventory
        .gpus
        .iter()
        .map(|gpu| gpu_json(gpu, inventory))
        .collect();
    let ports = inventory.network_ports.iter();
    let ports: Value = ports.map(|port| port_json(port, inventory)).collect();
    json!({
        "name": inventory.node,
        "online": node.online,
        "last_seen": timestamp(node.last_seen_unix_ms),
        "runs": node.runs,
        "has_twin": node.has_twin,
        "labels": inventory.labels,
        "agent_version": inventory.agent_version,
        "coordinator_version": coordinator_version,
        "version_differs": inventory.agent_version != coordinator_version,
        "job_user": non_empty(&inventory.job_user),
        "simulated": inventory.simulated(),
        "driver": non_empty(inventory.driver_version()),
        "driver_problem": driver_problem(inventory),
        "host": {
            "model": non_empty(&host.cpu_model),
            "cores": host.cores,
            "memory_mib": host.memory_bytes / BYTES_IN_A_MIB,
            "kernel": host.kernel,
        },
        "gpus": gpus,
        "ports": ports,
    })
}

/// Lists the nodes with their cards and ports as JSON.
pub fn nodes_json(nodes: &[Node], coordinator_version: &str) -> Value {
    with_inventories(nodes)
        .into_iter()
        .map(|(node, inventory)| node_json(node, inventory, coordinator_version))
        .collect()
}

/// What the table says of a node. Nodes for which it is the same share a row.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeRow {
    online: bool,
    state: String,
    gpus: String,
    ports: String,
    driver: String,
    agent: String,
    labels: String,
}

impl NodeRow {
    fn of(node: &Node, inventory: &Inventory) -> Self {
        let driver = driver_problem(inventory).unwrap_or(inventory.driver_version());
        let labels = inventory.labels.iter();
        let labels: Vec<_> = labels
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        Self {
            online: node.online,
            state: node_state(node),
            gpus: node_gpus(inventory),
            ports: node_ports(inventory),
            driver: marked(driver.into(), inventory.simulated()),
            agent: text::shorten(&inventory.agent_version, LONGEST_VERSION),
            labels: labels.join(","),
        }
    }
}

fn marked(text: String, simulated: bool) -> String {
    if simulated {
        text + " (simulated)"
    } else {
        text
    }
}

fn node_state(node: &Node) -> String {
    if !node.online {
        format!("offline since {}", timestamp(node.last_seen_unix_ms))
    } else if node.has_twin {
        "two agents have this name".into()
    } else if let Some(run) = node.runs.first() {
        format!("in run {run}")
    } else {
        "online".into()
    }
}

fn node_gpus(inventory: &Inventory) -> String {
    if !inventory.gpus.is_empty() {
        counted_models(inventory.gpus.iter().map(|gpu| &*gpu.model))
    } else if inventory.pci_cards.is_empty() {
        "none".into()
    } else {
        format!("{} on the PCI bus", inventory.pci_cards.len())
    }
}

/// Counts a node's ports by sort, as in "7 x 400G infiniband, 1 x infiniband (down), 1 x ip".
fn node_ports(inventory: &Inventory) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for port in &inventory.network_ports {
        let link = PortLink::from(port.link());
        let sort = match rate_gbit_per_s(port) {
            _ if !port.up => format!("{link} (down)"),
            Some(rate) => format!("{rate}G {link}"),
            None => link.to_string(),
        };
        *counts.entry((link, sort)).or_default() += 1;
    }
    let counts = counts.iter();
    comma_list(counts.map(|((_, sort), ports)| format!("{ports} x {sort}")))
}

/// Gives the coordinator's version, and names the nodes whose agents have another.
fn versions_remark(nodes: &[Node], coordinator_version: &str) -> String {
    let mut differing = Vec::new();
    for (_, inventory) in with_inventories(nodes) {
        if inventory.agent_version != coordinator_version {
            differing.push(inventory.node.as_str());
        }
    }
    if differing.is_empty() {
        return format!("The coordinator and these agents have version {coordinator_version}.");
    }
    format!(
        "The coordinator has version {coordinator_version}, and the agent's differs on {}: {}. \
         Such a node gets only the tests that both versions have.",
        text::count(differing.len(), "node"),
        text::shorten(&hostlist::fold(differing), LONGEST_HOSTLIST)
    )
}

/// Lists the nodes as a table, in which nodes that are alike share a row.
pub fn nodes_text(nodes: &[Node], coordinator_version: &str, style: Style) -> String {
    let mut groups = BTreeMap::<NodeRow, Vec<&str>>::new();
    for (node, inventory) in with_inventories(nodes) {
        let row = NodeRow::of(node, inventory);
        groups.entry(row).or_default().push(&inventory.node);
    }
    if groups.is_empty() {
        return "No node has joined. `fleetctl token` gives the command to run on each.\n".into();
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(_, left), (_, right)| hostlist::compare(left[0], right[0]));

    let header = [
        "Nodes", "State", "GPUs", "Ports", "Driver", "Agent", "Labels",
    ];
    let mut table = Table::new(header).colouring("State").optional("Ports");
    for (row, names) in groups {
        let cells = [
            hostlist::fold(names),
            row.state,
            row.gpus,
            row.ports,
            row.driver,
            row.agent,
            row.labels,
        ];
        table.add_coloured_row(cells, (!row.online).then_some(Color::Red));
    }
    let remark = versions_remark(nodes, coordinator_version);
    format!("{}\n{}", table.render(style), style.paragraph("", &remark))
}

/// Describes a run as JSON.
pub fn run_json(run: &Run) -> Value {
    let mut value = json!(RunSummary::from(run));
    value["hostlist"] = json!(run.nodes);
    value["suite"] = json!(run.burn_in().map(|spec| &spec.suite));
    value["cause"] = json!(non_empty(&run.cause));
    value["simulated"] = json!(run.simulated);
    value["rolling"] = json!(run.rolling().map(|test| test.reason().name()));
    value
}

/// What kind of run it is, as in "burn-in quick" or "reproduce train.py".
pub(crate) fn run_kind(run: &Run) -> String {
    let kind = if let Some(job) = run.reproduce().and_then(|spec| spec.job.as_ref()) {
        format!("reproduce {}", job.name())
    } else if let Some(spec) = run.burn_in() {
        let verb = run.rolling().map_or("burn-in", |_| "rolling");
        format!("{verb} {}", spec.suite)
    } else {
        String::new()
    };
    marked(kind, run.simulated)
}

fn run_row(run: &Run) -> [String; 7] {
    let took_ms = run
        .ended_unix_ms
        .map(|ended| ended.saturating_sub(run.started_unix_ms));
    [
        run.id.to_string(),
        timestamp(run.started_unix_ms),
        or_blank(took_ms.map(text::duration)),
        run.state().name().into(),
        run.cause.clone(),
        run_kind(run),
        run.nodes.clone(),
    ]
}

/// Lists the runs as a table.
pub fn runs_text(runs: &[Run], style: Style) -> String {
    if runs.is_empty() {
        return "No run yet. Start one with `fleetctl burn-in --nodes all`.\n".into();
    }
    let header = ["Run", "Started", "Took", "State", "Cause", "Kind", "Nodes"];
    let mut table = Table::new(header).colouring("Cause");
    for run in runs {
        let found_bad_hardware = run.cause == Cause::Hardware.to_string();
        table.add_coloured_row(run_row(run), found_bad_hardware.then_some(Color::Red));
    }
    table.render(style)
}

fn explanation_title(explanation: &Explanation) -> String {
    let code = &explanation.code;
    let title = match &*explanation.kind {
        "finding" => code.clone(),
        "xid" => format!("Xid {code}"),
        "sxid" => format!("SXid {code}"),
        "runtime-legacy" => format!("Before CUDA 10.1, runtime error {code}"),
        api @ ("runtime" | "driver") => format!("CUDA {api} error {code}"),
        library => format!("{library} error {code}"),
    };
    match &explanation.name {
        Some(name) => format!("{title}: {name}"),
        None => title,
    }
}

fn explanation_text(explanation: &Explanation, style: Style) -> String {
    // A finding has one cause, while an error code can have several.
    let label = match &*explanation.kind {
        "finding" => "Cause",
        _ => "Usual cause",
    };
    let mut advice = format!("{label}: {}.", explanation.usual_cause);
    if let Some(action) = &explanation.action {
        advice += &format!(" Action: {action}.");
    }
    let mut out = style.heading("", &explanation_title(explanation));
    out += &style.paragraph("  ", &advice);
    if !explanation.text.is_empty() {
        out += &style.paragraph("  ", &explanation.text);
    }
    out
}

/// Shows the answers of `fleetctl explain`, with an empty line between them.
pub fn explanations_text(explanations: &[Explanation], style: Style) -> String {
    let texts: Vec<_> = explanations
        .iter()
        .map(|explanation| explanation_text(explanation, style))
        .collect();
    texts.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_with_another_version_get_rows_of_their_own_and_are_named() {
        let versions = ["0.1.0", "0.1.0", "0.2.0", "9\x1b[2J"];
        let mut nodes = Vec::new();
        for (index, version) in versions.into_iter().enumerate() {
            let inventory = Inventory {
                node: format!("n{index}"),
                agent_version: version.into(),
                ..Inventory::default()
            };
            nodes.push(Node {
                inventory: Some(inventory),
                online: true,
                ..Node::default()
            });
        }
        let style = Style {
            width: 200,
            colour: false,
        };
        let printed = nodes_text(&nodes, "0.2.0", style);
        assert!(!printed.contains('\x1b'));
        let words = printed.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains("n[0-1] online none 0.1.0 n2 online none 0.2.0"));
        assert!(words.contains("version 0.2.0, and the agent's differs on 3 nodes: n[0-1,3]."));

        let listed = nodes_json(&nodes, "0.2.0");
        let differs = [0, 2].map(|index| &listed[index]["version_differs"]);
        assert_eq!(differs, [true, false]);
    }
}
