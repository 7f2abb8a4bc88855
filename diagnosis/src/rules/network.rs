//! InfiniBand ports: their number and rates beside those of similar nodes, and their errors.

use std::collections::BTreeMap;

use fleet_proto::{Port, hostlist, text};

use super::stats::majority;
use super::{Case, Judgement, Outcome};
use crate::{Code, Confidence, NodeEvidence, Verdict};

/// One error in 10^12 bits, as NVSentinel takes it from the InfiniBand standard.
const MOST_ERRORS_PER_HOUR: f64 = 120.0;
const MS_PER_HOUR: f64 = 3_600_000.0;
/// Nodes that differ by more ports than one adapter has are of different builds.
const MOST_PORTS_OF_AN_ADAPTER: usize = 2;
/// Adapters seldom die. So nodes with fewer ports were built that way if they are this many...
const LEAST_NODES_OF_A_BUILD: usize = 3;
/// ...and at least one in this many of the similar nodes.
const ONE_IN_FOR_A_BUILD: usize = 5;
/// Among fewer nodes, no majority could show that one has lost an adapter.
const LEAST_NODES_TO_COMPARE: usize = 3;

/// How many sound nodes have to run beside `odd` ones, so that the odd ones are neither the
/// majority nor taken for a build of their own.
pub(crate) fn sound_nodes_needed(odd: usize) -> usize {
    if odd < LEAST_NODES_OF_A_BUILD {
        return odd + 1;
    }
    odd * (ONE_IN_FOR_A_BUILD - 1) + 1
}

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let mut with_unjudged_port = Vec::new();
    let mut with_fewer_ports = Vec::new();
    for nodes in similar_nodes(case) {
        let counts = port_counts(&nodes);
        let mut norms_by_count = BTreeMap::new();
        for node in &nodes {
            let ports = &node.inventory.ports;
            let norm = norms_by_count
                .entry(ports.len())
                .or_insert_with(|| Norm::of(&nodes, ports.len(), &counts));
            let accepted_before = was_count_accepted(case, node);
            let judgement = judge(case, node, norm, accepted_before);
            outcome.judgements.extend(judgement);

            if accepted_before || norm.is_count_accepted {
                outcome.nodes_with_accepted_ports.insert(node.name().into());
            }
            let may_be_built_so = accepted_before || norm.ports_before_loss.is_none();
            if may_be_built_so && norm.is_outnumbered {
                with_fewer_ports.push(node.name());
            }
            let is_unjudged = |port: &Port| !port.active && norm.usual_rate(port).is_none();
            if ports.iter().any(is_unjudged) {
                with_unjudged_port.push(node.name());
            }
        }
    }
    if !with_unjudged_port.is_empty() {
        outcome.notes.push(format!(
            "An InfiniBand port of {} is down. There are too few similar nodes to tell whether it \
             should be up.",
            hostlist::fold(with_unjudged_port)
        ));
    }
    if !with_fewer_ports.is_empty() {
        outcome.notes.push(format!(
            "Other nodes with the same cards have more InfiniBand ports than {}, which may be \
             built that way. To make that a finding, state expect.infiniband_ports in the suite.",
            hostlist::fold(with_fewer_ports)
        ));
    }
}

/// Groups the nodes by their model and number of cards. Other servers have other adapters.
fn similar_nodes<'a>(case: &Case<'a>) -> impl Iterator<Item = Vec<&'a NodeEvidence>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in case.evidence.nodes.values().filter(|node| node.surveyed) {
        let inventory = &node.inventory;
        let model = inventory.gpus.iter().map(|gpu| &gpu.model).max();
        let cards = inventory.gpus.len().max(inventory.pci_cards.len());
        groups.entry((model, cards)).or_default().push(node);
    }
    groups.into_values()
}

/// The numbers of ports to compare. Nodes without cards give none: they may be anything, from a
/// login node to a file server.
fn port_counts(nodes: &[&NodeEvidence]) -> Vec<usize> {
    let with_cards = nodes.iter().filter(|node| !node.inventory.gpus.is_empty());
    with_cards.map(|node| node.inventory.ports.len()).collect()
}

/// Whether this is a retest, and the node has the number of ports that the earlier run accepted.
fn was_count_accepted(case: &Case<'_>, node: &NodeEvidence) -> bool {
    let accepted = case.spec.accepted_port_counts.get(node.name());
    accepted.is_some_and(|&count| node.inventory.ports.len() == count as usize)
}

/// A port's rate in Gbit/s, which is 0 if it is down.
fn rate(port: &Port) -> u32 {
    if port.active { port.gbit_per_s } else { 0 }
}

/// What similar nodes with one number of ports are held to.
struct Norm<'a> {
    /// How many ports they should have, if they have lost an adapter.
    ports_before_loss: Option<usize>,
    /// Their number of ports was compared with enough others, and not faulted.
    is_count_accepted: bool,
    /// Some larger number of ports is more common.
    is_outnumbered: bool,
    /// The rate that each port has on most of them, by its name.
    rates: BTreeMap<&'a str, u32>,
}

impl<'a> Norm<'a> {
    /// The norm for those of `nodes` that have `count` ports. `counts` are their [`port_counts`].
    fn of(nodes: &[&'a NodeEvidence], count: usize, counts: &[usize]) -> Self {
        // The kernel numbers adapters as it finds them, so a name means the same port only among
        // nodes with as many.
        let mut all_rates = BTreeMap::<&str, Vec<_>>::new();
        for node in nodes {
            if node.inventory.ports.len() == count {
                for port in &node.inventory.ports {
                    all_rates.entry(&port.name).or_default().push(rate(port));
                }
            }
        }
        let rates = all_rates
            .into_iter()
            .filter_map(|(name, rates)| Some((name, majority(rates)?)))
            .collect();
        let ports_before_loss = ports_before_loss(count, counts);
        let was_compared = counts.len() >= LEAST_NODES_TO_COMPARE && counts.contains(&count);
        Self {
            ports_before_loss,
            is_count_accepted: was_compared && ports_before_loss.is_none(),
            is_outnumbered: is_outnumbered(count, counts),
            rates,
        }
    }

    fn usual_rate(&self, port: &Port) -> Option<u32> {
        self.rates.get(&*port.name).copied()
    }

    /// A line of evidence, if the port is down or slower than on most nodes.
    fn shortfall(&self, port: &Port) -> Option<String> {
        let usual = self.usual_rate(port)?;
        let name = &port.name;
        if rate(port) >= usual {
            None
        } else if port.active {
            let rate = port.gbit_per_s;
            Some(format!(
                "{name} runs at {rate} Gbit/s, and at {usual} on most nodes"
            ))
        } else {
            Some(format!("{name} is down, and up on most nodes"))
        }
    }
}

/// The usual number of ports, if a node with `own` ports has lost an adapter.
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

/// A line of evidence, if the port lost its link or counted too many errors since the survey.
fn errors(case: &Case<'_>, node: &NodeEvidence, port: &Port) -> Option<String> {
    let name = &port.name;
    let mut errors = 0;
    let mut losses = 0;
    let readings = node.attempts.iter().flat_map(|attempt| &attempt.ports);
    for later in readings.filter(|later| later.name == *name) {
        errors = errors.max(later.errors.saturating_sub(port.errors));
        if let (Some(before), Some(after)) = (port.link_downs, later.link_downs) {
            losses = losses.max(after.saturating_sub(before));
        }
    }
    if losses > 0 {
        let times = text::count(losses, "time");
        return Some(format!("{name} lost its link {times} during the test"));
    }
    // A shorter test is allowed a whole hour's errors.
    let hours = (case.spec.duration_ms as f64 / MS_PER_HOUR).max(1.0);
    let allowed = match port.link_downs {
        Some(_) => MOST_ERRORS_PER_HOUR * hours,
        // An agent of the first release counts a lost link among the errors.
        None => 0.0,
    };
    (errors as f64 > allowed).then(|| format!("{name} counted {errors} errors during the test"))
}

fn judge(
    case: &Case<'_>,
    node: &NodeEvidence,
    norm: &Norm<'_>,
    accepted_before: bool,
) -> Option<Judgement> {
    let ports = &node.inventory.ports;
    let mut lines = Vec::new();
    if !accepted_before && let Some(usual) = norm.ports_before_loss {
        let own = text::count(ports.len(), "port");
        lines.push(format!("it has {own}, and most similar nodes have {usual}"));
    } else {
        lines.extend(ports.iter().filter_map(|port| norm.shortfall(port)));
    }
    lines.extend(ports.iter().filter_map(|port| errors(case, node, port)));
    if lines.is_empty() {
        return None;
    }
    let summary = "An InfiniBand port is missing, down, slow or counting errors.";
    let next_step = format!(
        "Check the adapter, its cable and the switch port, with lspci, ibstat and perfquery on {}.",
        node.name()
    );
    let finding = Code::InfinibandPort
        .finding(Confidence::Likely, summary, next_step)
        .citing(lines);
    let verdict = Verdict::Suspect;
    Some(Judgement::of_node(node, finding, verdict, Vec::new()))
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
