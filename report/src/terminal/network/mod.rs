//! The network in a terminal: the ports' verdicts, their map, the pairs and the collectives.

mod map;
mod matrix;

use std::collections::BTreeMap;

use comfy_table::Color;
use console::{Alignment, measure_text_width, pad_str, truncate_str};
use fleet_diagnosis::{CollectiveOutcome, Device, Report, Verb, Verdict};
use fleet_proto::hostlist;
use fleet_proto::text::printable;

use super::devices::colour;
use crate::blame::name_on_node;
use crate::layout::{Style, Table};
use crate::network::{self, collectives, figure_range, is_culprit, is_port};
use crate::wording::or_blank;

/// Fits text from outside to exactly that many columns.
fn fitted(text: &str, width: usize, alignment: Alignment) -> String {
    let mut text = printable(text);
    if measure_text_width(&text) > width {
        text = truncate_str(&text, width, "~").into();
    }
    pad_str(&text, width, alignment, None).into()
}

/// The columns that the widest of these texts takes.
fn widest(texts: impl IntoIterator<Item = impl AsRef<str>>) -> usize {
    let widths = texts.into_iter();
    let widths = widths.map(|text| measure_text_width(&printable(text.as_ref())));
    widths.max().unwrap_or(0)
}

/// Makes text stand out as far as that verdict calls for.
fn painted(text: String, verdict: Verdict, style: Style) -> String {
    let text = console::style(text).force_styling(style.colour);
    match verdict {
        Verdict::Fail => text.red().bold(),
        Verdict::Suspect => text.yellow().bold(),
        Verdict::Untested => text.yellow(),
        Verdict::Pass => text,
    }
    .to_string()
}

/// The verdicts of a run's ports. The blamed ports of a node have a row, and all that passed share
/// one.
fn verdict_table(report: &Report, style: Style) -> String {
    let mut groups = BTreeMap::<_, Vec<&Device>>::new();
    let nodes = report
        .devices
        .chunk_by(|left, right| left.node == right.node);
    for (position, devices) in nodes.enumerate() {
        for port in devices.iter().filter(|device| is_port(device)) {
            let only_node = is_culprit(port.verdict).then_some(position);
            let key = (port.verdict, &port.reason, only_node);
            groups.entry(key).or_default().push(port);
        }
    }
    // The fleet's state lists its ports with its other devices.
    if groups.is_empty() || report.kind == Verb::Fleet {
        return String::new();
    }
    let mut table =
        Table::new(["Nodes", "Ports", "Verdict", "Gbit/s", "Reason"]).colouring("Verdict");
    for ((verdict, reason, _), ports) in &groups {
        let names = match verdict {
            Verdict::Pass if groups.len() == 1 => format!("all {}", ports.len()),
            Verdict::Pass => format!("the other {}", ports.len()),
            _ => port_names(ports),
        };
        let cells = [
            hostlist::fold(ports.iter().map(|port| &port.node)),
            names,
            verdict.to_string(),
            figure_range(ports.iter().filter_map(|port| network::speed(port))),
            or_blank(reason.as_ref()),
        ];
        table.add_coloured_row(cells, Some(colour(*verdict)));
    }
    table.render(style)
}

/// Names the ports if each of their nodes has the same ones among them, and otherwise counts them.
fn port_names(ports: &[&Device]) -> String {
    let by_node = ports.chunk_by(|left, right| left.node == right.node);
    let mut lists: Vec<String> = by_node
        .map(|ports| hostlist::fold(ports.iter().map(|port| name_on_node(port))))
        .collect();
    lists.dedup();
    match &lists[..] {
        [same] => same.clone(),
        _ => format!("{} in all", ports.len()),
    }
}

fn collective_table(report: &Report, style: Style) -> String {
    let rows = collectives::rows(report);
    if rows.is_empty() {
        return String::new();
    }
    let mut table = Table::new(collectives::HEADER).colouring("Outcome");
    for row in rows {
        let colour = match row.outcome {
            CollectiveOutcome::WrongData | CollectiveOutcome::Failed => Color::Red,
            CollectiveOutcome::Slow | CollectiveOutcome::NotRun => Color::Yellow,
            CollectiveOutcome::Clean => Color::Green,
        };
        table.add_coloured_row(row.cells, Some(colour));
    }
    style.paragraph("", collectives::CAPTION) + &table.render(style)
}

/// All that the terminal shows of the network. A section with nothing to say is empty.
pub(super) fn sections(report: &Report, style: Style) -> [String; 4] {
    [
        verdict_table(report, style),
        map::section(report, style),
        matrix::section(report, style),
        collective_table(report, style),
    ]
}
