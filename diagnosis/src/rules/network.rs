//! InfiniBand ports: beside those of like nodes, and over the test.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{Port, hostlist, text};

use super::{Case, Judgement, majority};
use crate::{Confidence, NodeEvidence, Verdict, codes};

/// One error in 10^12 bits, as NVSentinel takes it from the standard. A shorter test is allowed a whole hour's.
const MOST_ERRORS_AN_HOUR: f64 = 120.0;
const HOUR_MS: f64 = 3_600_000.0;
/// Nodes that differ by more ports than one adapter has are of different builds.
const MOST_PORTS_OF_AN_ADAPTER: usize = 2;
/// Adapters die seldom. When this many nodes have as few ports, and are this share of their like, they were built so.
const LEAST_NODES_OF_A_BUILD: usize = 3;
const ONE_IN_FOR_A_BUILD: usize = 5;
/// Among fewer, no majority could show up a lost adapter.
const LEAST_NODES_TO_COMPARE: usize = 3;

/// How many sound nodes have to run beside `odd` ones, so that those are neither the most nor a build of their own.
pub fn sound_nodes_needed(odd: usize) -> usize {
    if odd < LEAST_NODES_OF_A_BUILD {
        return odd + 1;
    }
    odd * (ONE_IN_FOR_A_BUILD - 1) + 1
}

/// 0 for one that is down.
fn rate(port: &Port) -> u32 {
    if port.active { port.gbit_per_s } else { 0 }
}

/// What the nodes with one number of ports are held to.
struct Usual<'a> {
    /// How many ports they should have, if they have lost an adapter.
    ports_before_loss: Option<usize>,
    is_outnumbered: bool,
    rates: BTreeMap<&'a str, Option<u32>>,
}

impl<'a> Usual<'a> {
    /// The kernel numbers adapters as it finds them, so a name means one port only among nodes with as many.
    fn of(nodes: &[&'a NodeEvidence], count: usize, counts: &[usize]) -> Self {
        let alike = nodes
            .iter()
            .filter(|node| node.inventory.ports.len() == count);
        let mut rates = BTreeMap::<_, Vec<_>>::new();
        for port in alike.flat_map(|node| &node.inventory.ports) {
            rates
                .entry(port.name.as_str())
                .or_default()
                .push(rate(port));
        }
        let rates = rates
            .into_iter()
            .map(|(name, rates)| (name, majority(rates)))
            .collect();
        Self {
            ports_before_loss: ports_before_loss(count, counts),
            is_outnumbered: is_outnumbered(count, counts),
            rates,
        }
    }

    fn rate(&self, port: &Port) -> Option<u32> {
        self.rates.get(&*port.name).copied().flatten()
    }

    fn complaints(&self, ports: &[Port], is_count_accepted: bool) -> Vec<String> {
        if let Some(usual) = self.ports_before_loss.filter(|_| !is_count_accepted) {
            let has = text::count(ports.len(), "port");
            return vec![format!("it has {has}, and most like nodes have {usual}")];
        }
        let complaint = |port: &Port| {
            let usual = self.rate(port).filter(|&usual| rate(port) < usual)?;
            Some(match port.active {
                true => {
                    format!(
                        "{} runs at {} Gbit/s, and at {usual} on most nodes",
                        port.name, port.gbit_per_s
                    )
                }
                false => format!("{} is down, and up on most nodes", port.name),
            })
        };
        ports.iter().filter_map(complaint).collect()
    }
}

/// The usual number of ports, if a node with `own` has lost an adapter. `counts` has those of all nodes with its cards.
fn ports_before_loss(own: usize, counts: &[usize]) -> Option<usize> {
    // With none at all, it is on Ethernet or has not loaded the adapters' driver.
    if own == 0 {
        return None;
    }
    let is_near = |count: &usize| count.abs_diff(own) <= MOST_PORTS_OF_AN_ADAPTER;
    let near: Vec<_> = counts.iter().copied().filter(is_near).collect();
    let alike = near.iter().filter(|&&count| count == own).count();
    if alike >= LEAST_NODES_OF_A_BUILD && alike * ONE_IN_FOR_A_BUILD >= near.len() {
        return None;
    }
    majority(near).filter(|&usual| usual > own)
}

/// Whether some larger number of ports than `own` is more common.
fn is_outnumbered(own: usize, counts: &[usize]) -> bool {
    let mut nodes_by_count = BTreeMap::<_, usize>::new();
    for &count in counts {
        *nodes_by_count.entry(count).or_default() += 1;
    }
    let alike = nodes_by_count.get(&own).copied().unwrap_or(0);
    nodes_by_count.range(own..).any(|(_, &nodes)| nodes > alike)
}

fn errors(case: &Case<'_>, node: &NodeEvidence, port: &Port) -> Option<String> {
    let later = || {
        node.attempts
            .iter()
            .flat_map(|attempt| &attempt.ports)
            .filter(|it| it.name == port.name)
    };
    let errors = later()
        .map(|later| later.errors.saturating_sub(port.errors))
        .max()?;
    let losses = later()
        .filter_map(|later| later.link_downs?.checked_sub(port.link_downs?))
        .max()
        .unwrap_or(0);
    let allowed = match port.link_downs {
        Some(_) => MOST_ERRORS_AN_HOUR * (case.spec.duration_ms as f64 / HOUR_MS).max(1.0),
        // An agent of the first release counts a lost link among the errors.
        None => 0.0,
    };
    match losses {
        0 => (errors as f64 > allowed)
            .then(|| format!("{} counted {errors} errors during the test", port.name)),
        _ => Some(format!(
            "{} lost its link {} during the test",
            port.name,
            text::count(losses, "time")
        )),
    }
}

/// Whether this is a retest, and the node has the very number of ports that the earlier run accepted.
fn was_count_accepted(case: &Case<'_>, node: &NodeEvidence) -> bool {
    let accepted = case.spec.accepted_port_counts.get(node.name());
    accepted.is_some_and(|&count| node.inventory.ports.len() == count as usize)
}

fn judge(case: &Case<'_>, node: &NodeEvidence, usual: &Usual<'_>) -> Option<Judgement> {
    let ports = &node.inventory.ports;
    let mut lines = usual.complaints(ports, was_count_accepted(case, node));
    lines.extend(ports.iter().filter_map(|port| errors(case, node, port)));
    if lines.is_empty() {
        return None;
    }
    let summary = "An InfiniBand port is missing, down, slow or counting errors.";
    let next_step = format!(
        "Check the adapter, its cable and the switch port, with lspci, ibstat and perfquery on {}.",
        node.name()
    );
    let finding = codes::INFINIBAND_PORT.finding(Confidence::Likely, summary, next_step);
    Some(Judgement::of_node(
        node,
        finding.citing(lines),
        Verdict::Suspect,
        Vec::new(),
    ))
}

/// The nodes, by their model and number of cards. Servers of another sort have other adapters.
fn sorts<'a>(case: &Case<'a>) -> impl Iterator<Item = Vec<&'a NodeEvidence>> {
    let mut sorts = BTreeMap::<_, Vec<_>>::new();
    for node in case.evidence.nodes.values().filter(|node| node.surveyed) {
        let inventory = &node.inventory;
        let model = inventory.gpus.iter().map(|gpu| &gpu.model).max();
        sorts
            .entry((model, inventory.gpus.len().max(inventory.pci_cards.len())))
            .or_default()
            .push(node);
    }
    sorts.into_values()
}

/// The numbers of ports to compare. Nodes with no cards give none: they may be anything, from a login node to a file server.
fn port_counts(nodes: &[&NodeEvidence]) -> Vec<usize> {
    let with_cards = nodes.iter().filter(|node| !node.inventory.gpus.is_empty());
    with_cards.map(|node| node.inventory.ports.len()).collect()
}

/// The nodes whose number of ports was compared with their like, here or in the run that this retests, and not faulted.
pub fn nodes_with_accepted_count<'a>(case: &Case<'a>) -> BTreeSet<&'a str> {
    let mut accepted = BTreeSet::new();
    for nodes in sorts(case) {
        let counts = port_counts(&nodes);
        let mut passing: BTreeSet<_> = counts.iter().copied().collect();
        passing.retain(|&count| ports_before_loss(count, &counts).is_none());
        let was_compared = counts.len() >= LEAST_NODES_TO_COMPARE;
        for node in nodes {
            let passes_here = was_compared && passing.contains(&node.inventory.ports.len());
            if passes_here || was_count_accepted(case, node) {
                accepted.insert(node.name());
            }
        }
    }
    accepted
}

pub fn apply(case: &Case<'_>, notes: &mut Vec<String>) -> Vec<Judgement> {
    let mut judgements = Vec::new();
    let mut unjudged = Vec::new();
    let mut with_fewer = Vec::new();
    for nodes in sorts(case) {
        let counts = port_counts(&nodes);
        let mut usual_by_count = BTreeMap::new();
        for node in &nodes {
            let ports = &node.inventory.ports;
            let count = ports.len();
            let usual = usual_by_count
                .entry(count)
                .or_insert_with(|| Usual::of(&nodes, count, &counts));
            judgements.extend(judge(case, node, usual));
            let may_be_built_so =
                usual.ports_before_loss.is_none() || was_count_accepted(case, node);
            if may_be_built_so && usual.is_outnumbered {
                with_fewer.push(node.name());
            }
            if ports
                .iter()
                .any(|port| !port.active && usual.rate(port).is_none())
            {
                unjudged.push(node.name());
            }
        }
    }
    notes.extend((!unjudged.is_empty()).then(|| {
        format!(
            "An InfiniBand port of {} is down. With too few peers, it may be meant to be.",
            hostlist::fold(unjudged)
        )
    }));
    notes.extend((!with_fewer.is_empty()).then(|| {
        format!(
            "Other nodes with the same cards have more InfiniBand ports than {}, which may be built so. To fail that, state expect.infiniband_ports.",
            hostlist::fold(with_fewer)
        )
    }));
    judgements
}

#[cfg(test)]
mod tests {
    use fleet_proto::{BurnInSpec, Run};

    use super::sound_nodes_needed;
    use crate::fixture::check;

    /// Nodes `odd0` and on have one port, and the others two.
    fn check_fleet(odd: usize, sound: usize, findings: &str) -> crate::Report {
        let with_one = (0..odd).map(|number| format!("odd{number}/gpu0 ports:1"));
        let with_two = (0..sound).map(|number| format!("sound{number}/gpu0 ports:2"));
        let nodes: Vec<_> = with_one.chain(with_two).collect();
        check(
            &nodes.join("; "),
            findings,
            &vec!["pass"; nodes.len()].join(" "),
        )
    }

    #[test]
    fn nodes_that_lost_an_adapter_are_named_beside_as_few_sound_ones_as_a_retest_takes() {
        for odd in 1..=4 {
            let findings: Vec<_> = (0..odd)
                .map(|number| format!("infiniband-port odd{number}"))
                .collect();
            check_fleet(odd, sound_nodes_needed(odd), &findings.join("; "));
        }
    }

    #[test]
    fn many_nodes_with_fewer_ports_are_another_build() {
        let report = check_fleet(3, 12, "");
        assert!(
            report
                .notes
                .concat()
                .contains("InfiniBand ports than odd[0-2]")
        );
    }

    /// Each node is its name and what follows `ports:`.
    fn check_nodes(nodes: &str, findings: &str) -> crate::Report {
        let nodes: Vec<_> = nodes
            .split(", ")
            .map(|node| node.replacen(' ', "/gpu0 ports:", 1))
            .collect();
        check(
            &nodes.join("; "),
            findings,
            &vec!["pass"; nodes.len()].join(" "),
        )
    }

    #[test]
    fn a_node_that_lacks_more_than_an_adapter_is_another_build_however_few_its_like() {
        let report = check_nodes("a 8, b 8, c 8, z 4", "");
        assert!(report.notes.concat().contains("InfiniBand ports than z"));
        check_nodes("a 8, b 8, c 8, y 4, z 4", "");
    }

    #[test]
    fn a_node_between_two_builds_gets_a_note() {
        let report = check_nodes("a 8, b 8, c 8, m 6, x 4, y 4, z 4", "");
        assert!(report.notes.concat().contains("InfiniBand ports than m,"));
    }

    #[test]
    fn each_build_is_held_to_its_own_ports() {
        check_nodes(
            "a 8, b 8, c 7, x 4, y 4, z 3",
            "infiniband-port c; infiniband-port z",
        );
        check_nodes(
            "a 8, b 8, c 8, d 8, x 4, y 4, z 4 port-down",
            "infiniband-port z",
        );
    }

    fn accepted(report: &crate::Report) -> Vec<&str> {
        let accepted = report
            .nodes
            .iter()
            .filter(|node| node.infiniband_ports_accepted);
        accepted.map(|node| node.name.as_str()).collect()
    }

    #[test]
    fn a_number_of_ports_is_accepted_only_when_it_was_compared_and_not_faulted() {
        assert!(accepted(&check_nodes("a 2, b 1", "")).is_empty());
        assert_eq!(
            accepted(&check_nodes("a 2, b 2, c 1", "infiniband-port c")),
            ["a", "b"]
        );
        let flapped = check_nodes("a 2, b 2, y 1, z 1 link-downs:1", "infiniband-port z");
        assert_eq!(accepted(&flapped), ["a", "b", "y", "z"]);
    }

    #[test]
    fn a_retest_accepts_only_the_number_that_passed_before() {
        let evidence = crate::fixture::evidence("a/gpu0 ports:8; b/gpu0 ports:8; c/gpu0 ports:7");
        let is_named = |earlier: u32| {
            let spec = BurnInSpec {
                gpus: true,
                accepted_port_counts: [("c".into(), earlier)].into(),
                ..BurnInSpec::default()
            };
            let report = crate::judge(
                &Run {
                    spec: Some(spec.into()),
                    ..Run::default()
                },
                &evidence,
            );
            report
                .findings
                .iter()
                .any(|finding| finding.code == "infiniband-port")
        };
        assert_eq!([4, 7, 8].map(is_named), [true, false, true]);
    }

    #[test]
    fn a_node_with_no_port_or_of_another_sort_may_be_built_so() {
        let notes = |last: &str| {
            check(
                &format!("a/gpu0 ports:2; b/gpu0 ports:2; c/gpu0 {last}"),
                "",
                "pass pass pass",
            )
            .notes
            .concat()
        };
        assert!(
            notes("ports:0").contains("InfiniBand ports than c")
                && !notes("h100 ports:1").contains("InfiniBand")
        );
    }

    #[test]
    fn an_old_agents_errors_may_be_losses_of_the_link() {
        check(
            "a/gpu0 ports:1 old-ports symbols:1",
            "infiniband-port a",
            "pass",
        );
    }

    #[test]
    fn a_few_symbol_errors_are_allowed_and_no_loss_of_the_link() {
        check(
            "a/gpu0 ports:1 symbols:100; b/gpu0 ports:1 symbols:200",
            "infiniband-port b",
            "pass pass",
        );
        check("a/gpu0 ports:1 link-downs:1", "infiniband-port a", "pass");
    }
}
