//! InfiniBand ports: beside the same port of other nodes, and over the test.

use std::collections::BTreeMap;

use fleet_proto::{Port, hostlist};

use super::{Case, Judgement, majority};
use crate::{Confidence, Verdict, codes};

/// 0 for one that is down.
fn rate(port: &Port) -> u32 {
    if port.active { port.gbit_per_s } else { 0 }
}

pub fn apply(case: &Case<'_>, notes: &mut Vec<String>) -> Vec<Judgement> {
    let (nodes, mut rates) =
        (|| case.evidence.nodes.values().filter(|node| node.surveyed), BTreeMap::<_, Vec<_>>::new());
    nodes()
        .flat_map(|node| &node.inventory.ports)
        .for_each(|port| rates.entry(&port.name).or_default().push(rate(port)));
    let usual: BTreeMap<_, _> = rates.into_iter().map(|(name, rates)| (name, majority(rates))).collect();
    let (mut judgements, mut unjudged) = (Vec::new(), Vec::new());
    for node in nodes() {
        let mut lines = Vec::new();
        for port in &node.inventory.ports {
            let (name, later) =
                (&port.name, node.attempts.iter().flat_map(|it| &it.ports).filter(|it| it.name == port.name));
            let errors = later.map(|later| later.errors.saturating_sub(port.errors)).max().unwrap_or(0);
            lines.extend((errors > 0).then(|| format!("{name} counted {errors} errors during the test")));
            match usual[name] {
                Some(usual) if usual > 0 && !port.active => {
                    lines.push(format!("{name} is down, and up on most nodes"))
                }
                Some(usual) if rate(port) < usual => lines
                    .push(format!("{name} runs at {} Gbit/s, and at {usual} on most nodes", port.gbit_per_s)),
                None if !port.active => unjudged.push(node.name()),
                _ => {}
            }
        }
        if !lines.is_empty() {
            let next_step =
                format!("Check the cable and the switch port, with ibstat and perfquery on {}.", node.name());
            let finding = codes::INFINIBAND_PORT.finding(
                Confidence::Likely,
                "An InfiniBand port is down, slow or counting errors.",
                next_step,
            );
            judgements.push(Judgement::of_node(node, finding.citing(lines), Verdict::Suspect, Vec::new()));
        }
    }
    notes.extend((!unjudged.is_empty()).then(|| {
        format!(
            "An InfiniBand port of {} is down. With too few peers, it may be meant to be.",
            hostlist::fold(unjudged)
        )
    }));
    judgements
}
