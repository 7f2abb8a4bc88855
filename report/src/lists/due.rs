//! The queue of the rolling tests. Its JSON is a public contract.

use comfy_table::Color;
use fleet_diagnosis::timestamp;
use fleet_proto::DueNode;
use fleet_proto::rolling_test::Reason;
use fleet_proto::text::{count, duration};
use serde_json::{Value, json};

use super::non_empty;
use crate::layout::{Style, Table};

/// Lists the nodes in the order of their turns, as JSON.
pub fn json(nodes: &[DueNode]) -> Value {
    let entry = |node: &DueNode| {
        json!({
            "name": node.node,
            "is_due": node.is_due,
            "due": node.due_unix_ms.map(timestamp),
            "reason": node.reason().name(),
            "tested": node.tested_unix_ms.map(timestamp),
            "run": (node.run > 0).then_some(node.run),
            "obstacle": non_empty(&node.obstacle),
        })
    };
    nodes.iter().map(entry).collect()
}

fn why(node: &DueNode) -> &'static str {
    if node.due_unix_ms.is_none() {
        return "it has failed";
    }
    match node.reason() {
        Reason::Xid => "it has logged an Xid",
        Reason::Restarted => "restarted after a fault",
        Reason::WatchList => "its jobs have been failing",
        Reason::NewCard => "it has an untested card",
        Reason::NewDriver => "it has a new driver",
        Reason::NeverTested => "never given this suite",
        Reason::Interval | Reason::Unspecified => "its regular test",
    }
}

fn when(node: &DueNode, now_ms: u64) -> String {
    match node.due_unix_ms {
        None => "after a repair".into(),
        Some(_) if node.is_due => "now".into(),
        Some(due_ms) => format!("in {}", duration(due_ms.saturating_sub(now_ms))),
    }
}

fn row(node: &DueNode, now_ms: u64) -> [String; 5] {
    let ago = |ms: u64| format!("{} ago", duration(now_ms.saturating_sub(ms)));
    let remark = match node.run {
        0 => node.obstacle.clone(),
        run => format!("under test in run {run}"),
    };
    [
        node.node.clone(),
        when(node, now_ms),
        why(node).into(),
        node.tested_unix_ms.map_or("never".into(), ago),
        remark,
    ]
}

/// Lists the nodes in the order of their turns, for a person.
pub fn text(nodes: &[DueNode], now_ms: u64, style: Style) -> String {
    if nodes.is_empty() {
        return "No node has a device that the policy tests.\n".into();
    }
    let header = ["Node", "Due", "Why", "Last tested", "Remark"];
    let mut table = Table::new(header).colouring("Due").optional("Remark");
    for node in nodes {
        let colour = node.is_due.then_some(Color::Yellow);
        table.add_coloured_row(row(node, now_ms), colour);
    }
    let due = nodes.iter().filter(|node| node.is_due).count();
    let summary = format!("Due now: {due} of {}.", count(nodes.len(), "node"));
    table.render(style) + "\n" + &style.paragraph("", &summary)
}
