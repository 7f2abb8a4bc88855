//! Checks the burn-in that an operator asked for, and works out which nodes that is and what it
//! would draw. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{
    BurnInSpec, Inventory, Limit, RunPreview, RunSpec, Selection, Test, hostlist, ids, text,
};
use tonic::Status;

use crate::network_scope;
use crate::planner::flows;
use crate::planner::gate::{self, Usage};

const DAY_MS: u64 = 24 * 3600 * 1000;
/// The longest that any run may last.
pub const MAX_DURATION_MS: u64 = 30 * DAY_MS;
const MAX_LIMITS: usize = 16;
const MAX_MIN_ROUNDS: u32 = 1000;
const MAX_WARNINGS: usize = 20;
/// Suggestions are worked out for this many unknown names.
const NAMES_EXPLAINED: usize = 3;
const SUGGESTIONS_A_NAME: usize = 3;

/// Refuses a request with that message, unless the condition holds.
pub fn require(condition: bool, otherwise: impl Into<String>) -> Result<(), Status> {
    if condition {
        Ok(())
    } else {
        Err(Status::invalid_argument(otherwise))
    }
}

/// The burn-in that was asked for, if it makes sense and is within the limits.
pub fn checked(spec: Option<&RunSpec>) -> Result<&BurnInSpec, Status> {
    let Some(spec) = spec.and_then(RunSpec::burn_in) else {
        return Err(Status::invalid_argument(
            "this coordinator does not know that kind of run; upgrade it",
        ));
    };
    require(
        spec.gpus || spec.host || spec.network.is_some(),
        "no kind of device was chosen",
    )?;
    if let Some(network) = &spec.network {
        network_scope::check(network)?;
    }

    let tests: BTreeSet<_> = spec.tests.iter().map(|plan| plan.test()).collect();
    require(
        !tests.is_empty() && tests.len() == spec.tests.len(),
        "each test may be named once, and one is needed",
    )?;
    require(
        !tests.contains(&Test::Unspecified),
        "this coordinator does not know one of the tests; upgrade it",
    )?;
    require(
        spec.gpus || !spec.host || tests.iter().any(|test| test.applies_to_host()),
        "none of these tests applies to a host",
    )?;
    for plan in &spec.tests {
        require(
            (1..=MAX_MIN_ROUNDS).contains(&plan.min_rounds),
            "a test needs from 1 to 1000 rounds",
        )?;
    }

    let hold_ms = spec.thresholds.map_or(0, |thresholds| thresholds.hold_ms);
    require(
        hold_ms <= DAY_MS,
        "the retention test holds for at most a day",
    )?;
    require(spec.stagger_ms <= DAY_MS, "--stagger is at most a day")?;
    require(
        spec.limits.len() <= MAX_LIMITS,
        "a run has at most 16 limits",
    )?;
    require(
        spec.duration_ms <= MAX_DURATION_MS,
        "a burn-in lasts at most 30 days",
    )?;
    require(
        ids::check_node_name(&spec.suite).is_ok(),
        "a suite's name is one plain word",
    )?;
    Ok(spec)
}

/// Whether the run waits for idle nodes. It is refused if it is one that cannot.
pub fn check_when_idle(spec: &RunSpec) -> Result<bool, Status> {
    let Some(patience) = &spec.when_idle else {
        return Ok(false);
    };
    let Some(burn_in) = spec.burn_in() else {
        return Err(Status::invalid_argument(
            "only a burn-in can wait for idle nodes",
        ));
    };
    require(
        burn_in.network.is_none(),
        "--when-idle takes each node by itself, and so cannot test the network. Give --devices \
         gpu,host",
    )?;
    require(
        !burn_in.share_node,
        "--when-idle waits for a whole node, so leave out --share-node",
    )?;
    require(
        spec.allocation.is_empty(),
        "the nodes of your allocation are yours already, so leave out --when-idle",
    )?;
    require(
        (1..=MAX_DURATION_MS).contains(&patience.max_wait_ms),
        "--max-wait is more than 0, and at most 30 days",
    )?;
    Ok(true)
}

/// The known nodes that are selected. It may also name those that are `expected`.
pub fn select<'a>(
    nodes: &str,
    expected: &BTreeSet<String>,
    known: &[&'a Inventory],
) -> Result<Vec<&'a Inventory>, Status> {
    let selection: Selection = nodes
        .parse()
        .map_err(|why| Status::invalid_argument(format!("--nodes: {why}")))?;
    check_names(&selection, &names_of(known), expected)?;
    check_labels(&selection, known)?;
    let is_selected = |node: &&Inventory| selection.admits(&node.node, &node.labels);
    Ok(known.iter().copied().filter(is_selected).collect())
}

fn names_of<'a>(nodes: &[&'a Inventory]) -> BTreeSet<&'a str> {
    nodes.iter().map(|node| &*node.node).collect()
}

/// Copies of the selected nodes, and a bare entry for each expected node that is absent.
pub fn resolve(
    nodes: &str,
    expect_nodes: &str,
    known: &[&Inventory],
) -> Result<Vec<Inventory>, Status> {
    let expected = Selection::parse_names(expect_nodes)
        .map_err(|why| Status::invalid_argument(format!("--expect-nodes: {why}")))?;
    let selected = select(nodes, &expected, known)?;
    let mut resolved: Vec<_> = selected.into_iter().cloned().collect();
    let known_names = names_of(known);
    for node in expected {
        if !known_names.contains(node.as_str()) {
            resolved.push(Inventory {
                node,
                ..Inventory::default()
            });
        }
    }
    Ok(resolved)
}

fn check_names(
    selection: &Selection,
    known: &BTreeSet<&str>,
    expected: &BTreeSet<String>,
) -> Result<(), Status> {
    let is_unknown = |name: &&String| !known.contains(name.as_str()) && !expected.contains(*name);
    let unknown: Vec<_> = selection
        .names
        .iter()
        .flatten()
        .filter(is_unknown)
        .collect();
    if unknown.is_empty() {
        return Ok(());
    }
    let hint = hint("names", &unknown, known);
    let names = text::shorten(&hostlist::fold(unknown), 200);
    Err(Status::not_found(format!(
        "no node is called {names}. {hint}"
    )))
}

fn check_labels(selection: &Selection, known: &[&Inventory]) -> Result<(), Status> {
    let pairs = known.iter().flat_map(|node| &node.labels);
    let labels: BTreeSet<String> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
    for (key, values) in &selection.labels {
        for value in values {
            let label = format!("{key}={value}");
            if !labels.contains(&label) {
                let hint = hint(
                    "labels",
                    &[&label],
                    &labels.iter().map(String::as_str).collect(),
                );
                return Err(Status::not_found(format!(
                    "no node has the label {label}. {hint}"
                )));
            }
        }
    }
    Ok(())
}

/// A sentence that suggests the known names or labels that are spelt most like the unknown ones.
fn hint(what: &str, unknown: &[&String], known: &BTreeSet<&str>) -> String {
    let mut nearest = Vec::new();
    for name in unknown.iter().take(NAMES_EXPLAINED) {
        let mut ranked: Vec<_> = known
            .iter()
            .map(|&other| (spelling_distance(name, other), other))
            .collect();
        ranked.sort_unstable();
        for (_, other) in ranked.into_iter().take(SUGGESTIONS_A_NAME) {
            if !nearest.contains(&other) {
                nearest.push(other);
            }
        }
    }
    if nearest.is_empty() {
        return format!("The coordinator knows no {what} yet");
    }
    format!(
        "The nearest {what}: {}. `fleetctl nodes` lists them all",
        nearest.join(", ")
    )
}

/// Case does not count, and nor does a domain after the same host name.
fn spelling_distance(left: &str, right: &str) -> usize {
    let left = left.to_lowercase();
    let right = right.to_lowercase();
    if left.split('.').next() == right.split('.').next() {
        return 0;
    }
    strsim::damerau_levenshtein(&left, &right)
}

/// What one limit makes of a run.
struct UnderLimit {
    peak_watts: u64,
    /// How many times the budget it takes for all nodes to have had their turn.
    waves: u64,
}

fn under_limit(
    spec: &BurnInSpec,
    limit: &Limit,
    nodes: &[&Inventory],
) -> Result<UnderLimit, Status> {
    let most = Usage::allowed_by(limit);
    let mut watts_by_group = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        let watts = gate::watts(spec, node);
        if watts > most.watts {
            return Err(Status::failed_precondition(format!(
                "the cards of {} may draw {watts} W, past the limit of {limit}: raise it, \
                 or choose cards with --only",
                node.node
            )));
        }
        watts_by_group
            .entry(gate::group(limit, node))
            .or_default()
            .push(watts);
    }

    let mut outcome = UnderLimit {
        peak_watts: 0,
        waves: 1,
    };
    for watts in watts_by_group.values_mut() {
        // At worst, the hungriest nodes run together.
        watts.sort_unstable_by(|left, right| right.cmp(left));
        let hungriest: u64 = watts.iter().take(most.nodes as usize).sum();
        outcome.peak_watts += hungriest.min(most.watts);
        let at_once = (most.watts / watts[0].max(1)).min(most.nodes.into());
        outcome.waves = outcome.waves.max((watts.len() as u64).div_ceil(at_once));
    }
    Ok(outcome)
}

/// What the burn-in would load, and for how long. `site_limits` are the coordinator's own.
pub fn preview(
    spec: &BurnInSpec,
    site_limits: &[Limit],
    nodes: &[Inventory],
    is_online: impl Fn(&str) -> bool,
) -> Result<RunPreview, Status> {
    let (reachable, unreachable): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| is_online(&node.node));
    let mut limits = gate::own_limits(spec);
    limits.extend_from_slice(site_limits);

    let mut peak_gpu_watts: u64 = reachable.iter().map(|node| gate::watts(spec, node)).sum();
    let mut waves = 1;
    for limit in &limits {
        let limited = under_limit(spec, limit, &reachable)?;
        peak_gpu_watts = peak_gpu_watts.min(limited.peak_watts);
        waves = waves.max(limited.waves);
    }
    for Limit { label, .. } in &spec.limits {
        if !label.is_empty() && !nodes.iter().any(|node| node.labels.contains_key(label)) {
            return Err(Status::not_found(format!(
                "none of these nodes has the label {label}; `fleetctl nodes` lists theirs"
            )));
        }
    }

    network_scope::check_room(spec, &limits, &reachable)?;

    let cards = reachable.iter().flat_map(|node| gate::cards(spec, node));
    let last_start_ms = (reachable.len() as u64).saturating_sub(1) * spec.stagger_ms;
    let mut warnings = network_scope::warnings(spec, &reachable);
    warnings.extend(reachable.iter().filter_map(|node| crash_warning(node)));
    warnings.truncate(MAX_WARNINGS);
    let budget_ms = if spec.gpus || spec.host {
        spec.duration_ms
    } else {
        0
    };
    let network_ms = match spec.network {
        Some(_) => waves * flows::planned_ms(spec),
        None => 0,
    };
    Ok(RunPreview {
        trial_nodes: 0,
        waits_for_idle_nodes: false,
        gpus: cards.clone().count() as u32,
        gpus_of_unknown_power: cards.filter(|gpu| gpu.power_limit_w.is_none()).count() as u32,
        peak_gpu_watts,
        network: network_scope::preview(spec, &reachable),
        limits,
        warnings,
        duration_ms: (last_start_ms + budget_ms).max(waves * budget_ms) + network_ms,
        online_nodes: reachable.iter().map(|node| node.node.clone()).collect(),
        unreachable_nodes: unreachable.iter().map(|node| node.node.clone()).collect(),
    })
}

fn crash_warning(node: &Inventory) -> Option<String> {
    let load = node.collapse.as_ref()?;
    Some(format!(
        "When it was last under load, {} {}.",
        node.node,
        load.account()
    ))
}

#[cfg(test)]
mod tests {
    use fleet_proto::Gpu;

    use super::*;

    fn fleet() -> Vec<Inventory> {
        let node = |(name, rack, watts): (&str, &str, u32)| Inventory {
            node: name.into(),
            labels: [("rack".into(), rack.into())].into(),
            gpus: vec![
                Gpu {
                    power_limit_w: Some(watts),
                    ..Gpu::default()
                };
                2
            ],
            ..Inventory::default()
        };
        [
            ("gpu01", "r1", 250),
            ("gpu02", "r1", 700),
            ("gpu03", "r2", 300),
            ("login.example.org", "r2", 10),
        ]
        .map(node)
        .into()
    }

    fn resolved(nodes: &str, expected: &str) -> String {
        match resolve(nodes, expected, &fleet().iter().collect::<Vec<_>>()) {
            Ok(nodes) => hostlist::fold(nodes.iter().map(|node| &node.node)),
            Err(status) => status.message().into(),
        }
    }

    #[test]
    fn a_typo_is_an_error_that_lists_near_names_unless_the_node_is_expected() {
        assert!(
            resolved("gpu[01-02],gpu3", "")
                .starts_with("no node is called gpu3. The nearest names: gpu03,")
        );
        assert!(resolved("login", "").contains("names: login.example.org,"));
        assert!(
            resolved("rack=r1,rack=R2", "")
                .starts_with("no node has the label rack=R2. The nearest labels: rack=r2")
        );
        assert_eq!(resolved("gpu[03-04]", "gpu[01-05]"), "gpu[03-05]");
        assert_eq!(resolved("rack=r1", ""), "gpu[01-02]");
    }

    #[test]
    fn the_preview_assumes_the_hungriest_nodes_run_together() {
        let spec = BurnInSpec {
            gpus: true,
            max_parallel: 2,
            duration_ms: 1000,
            ..BurnInSpec::default()
        };
        let preview = preview(&spec, &[], &fleet(), |name| name.starts_with("gpu")).unwrap();
        assert_eq!(
            (
                preview.peak_gpu_watts,
                preview.duration_ms,
                preview.gpus,
                preview.unreachable_nodes.len()
            ),
            (2000, 2000, 6, 1)
        );
    }
}
