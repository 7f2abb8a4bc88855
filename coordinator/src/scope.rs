//! Checks what an operator asked for, and works out which nodes that is and what it would draw. Pure.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{
    BurnInSpec, Inventory, Limit, RunPreview, RunSpec, Selection, Test, hostlist, text,
};
use tonic::Status;

use crate::planner::gate;

pub const MAX_DURATION_MS: u64 = 30 * 24 * 3600 * 1000;
const MAX_LIMITS: usize = 16;
const MAX_MIN_ROUNDS: u32 = 1000;
/// Suggestions are worked out for this many unknown names.
const NAMES_EXPLAINED: usize = 3;

pub fn checked(spec: Option<&RunSpec>) -> Result<&BurnInSpec, Status> {
    let spec = spec.and_then(RunSpec::burn_in).ok_or_else(|| {
        Status::invalid_argument("this coordinator does not know that kind of run; upgrade it")
    })?;
    let tests: BTreeSet<_> = spec.tests.iter().map(|plan| plan.test()).collect();
    let problem = match () {
        () if !spec.gpus && !spec.host => "no kind of device was chosen",
        () if tests.is_empty() || tests.len() < spec.tests.len() => {
            "each test may be named once, and one is needed"
        }
        () if tests.contains(&Test::Unspecified) => {
            "this coordinator does not know one of the tests; upgrade it"
        }
        () if !spec.gpus && !tests.iter().any(|test| test.applies_to_host()) => {
            "none of these tests applies to a host"
        }
        () if spec
            .tests
            .iter()
            .any(|plan| !(1..=MAX_MIN_ROUNDS).contains(&plan.min_rounds)) =>
        {
            "a test needs from 1 to 1000 rounds"
        }
        () if spec
            .thresholds
            .is_some_and(|it| it.hold_ms > MAX_DURATION_MS / 30) =>
        {
            "the retention test holds for at most a day"
        }
        () if spec.stagger_ms > MAX_DURATION_MS / 30 => "--stagger is at most a day",
        () if spec.limits.len() > MAX_LIMITS => "a run has at most 16 limits",
        () if spec.duration_ms > MAX_DURATION_MS => "a burn-in lasts at most 30 days",
        () if fleet_proto::ids::check_node_name(&spec.suite).is_err() => {
            "a suite's name is one plain word"
        }
        () => return Ok(spec),
    };
    Err(Status::invalid_argument(problem))
}

/// The known nodes that are selected, and a bare entry for each expected node that is absent.
pub fn resolve(
    nodes: &str,
    expect_nodes: &str,
    known: &[&Inventory],
) -> Result<Vec<Inventory>, Status> {
    let selection: Selection = nodes
        .parse()
        .map_err(|why| Status::invalid_argument(format!("--nodes: {why}")))?;
    let expected = Selection::parse_names(expect_nodes)
        .map_err(|why| Status::invalid_argument(format!("--expect-nodes: {why}")))?;
    let names: BTreeSet<&str> = known.iter().map(|node| &*node.node).collect();

    let unknown: Vec<_> = selection
        .names
        .iter()
        .flatten()
        .filter(|name| !names.contains(name.as_str()) && !expected.contains(*name))
        .collect();
    if !unknown.is_empty() {
        let hint = hint("names", &unknown, &names);
        return Err(Status::not_found(format!(
            "no node is called {}. {hint}",
            text::shorten(&hostlist::fold(unknown), 200)
        )));
    }
    let labels: BTreeSet<String> = known
        .iter()
        .flat_map(|node| &node.labels)
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    let asked = selection
        .labels
        .iter()
        .flat_map(|(key, values)| values.iter().map(move |value| format!("{key}={value}")));
    if let Some(unknown) = asked.into_iter().find(|label| !labels.contains(label)) {
        let hint = hint(
            "labels",
            &[&unknown],
            &labels.iter().map(String::as_str).collect(),
        );
        return Err(Status::not_found(format!(
            "no node has the label {unknown}. {hint}"
        )));
    }

    let selected = known
        .iter()
        .filter(|node| selection.admits(&node.node, &node.labels))
        .map(|&node| node.clone());
    let absent = expected
        .into_iter()
        .filter(|name| !names.contains(name.as_str()))
        .map(|node| Inventory {
            node,
            ..Inventory::default()
        });
    Ok(selected.chain(absent).collect())
}

fn hint(what: &str, unknown: &[&String], known: &BTreeSet<&str>) -> String {
    let mut near = Vec::new();
    for name in unknown
        .iter()
        .take(NAMES_EXPLAINED)
        .map(|name| name.to_lowercase())
    {
        let distance = |other: &str| match other.to_lowercase() {
            other if other.split('.').next() == name.split('.').next() => 0,
            other => strsim::damerau_levenshtein(&name, &other),
        };
        let mut ranked: Vec<_> = known
            .iter()
            .map(|&other| (distance(other), other))
            .collect();
        ranked.sort_unstable();
        near.extend(
            ranked
                .into_iter()
                .take(3)
                .map(|(_, other)| other)
                .filter(|other| !near.contains(other))
                .collect::<Vec<_>>(),
        );
    }
    match near.is_empty() {
        true => format!("The coordinator knows no {what} yet"),
        false => format!(
            "The nearest {what}: {}. `fleetctl nodes` lists them all",
            near.join(", ")
        ),
    }
}

/// `site` are the coordinator's own limits.
pub fn preview(
    spec: &BurnInSpec,
    site: &[Limit],
    nodes: &[Inventory],
    online: impl Fn(&str) -> bool,
) -> Result<RunPreview, Status> {
    let (reachable, unreachable): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| online(&node.node));
    let limits: Vec<_> = gate::own_limits(spec).chain(site.iter().cloned()).collect();
    let mut peak_gpu_watts = reachable
        .iter()
        .map(|node| gate::watts(spec, node))
        .sum::<u64>();
    let mut waves = 1;
    for limit in &limits {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for node in &reachable {
            let watts = gate::watts(spec, node);
            if limit.watts > 0 && watts > limit.watts {
                return Err(Status::failed_precondition(format!(
                    "the cards of {} may draw {watts} W, past the limit of {limit}: raise it, or choose cards with --only",
                    node.node
                )));
            }
            groups
                .entry(gate::group(limit, node))
                .or_default()
                .push(watts);
        }
        // At worst, the hungriest nodes run together.
        let mut peak = 0;
        for watts in groups.values_mut() {
            watts.sort_unstable_by(|left, right| right.cmp(left));
            let (most_nodes, most_watts) = gate::ceilings(limit);
            peak += watts
                .iter()
                .take(most_nodes as usize)
                .sum::<u64>()
                .min(most_watts);
            waves = waves.max(
                (watts.len() as u64)
                    .div_ceil((most_watts / watts[0].max(1)).min(most_nodes.into())),
            );
        }
        peak_gpu_watts = peak_gpu_watts.min(peak);
    }
    let is_known = |limit: &&Limit| {
        limit.label.is_empty()
            || nodes
                .iter()
                .any(|node| node.labels.contains_key(&limit.label))
    };
    if let Some(limit) = spec.limits.iter().find(|limit| !is_known(limit)) {
        return Err(Status::not_found(format!(
            "none of these nodes has the label {}; `fleetctl nodes` lists theirs",
            limit.label
        )));
    }
    let all = reachable.iter().flat_map(|node| gate::cards(spec, node));
    let staggered_ms =
        (reachable.len() as u64).saturating_sub(1) * spec.stagger_ms + spec.duration_ms;
    Ok(RunPreview {
        gpus: all.clone().count() as u32,
        gpus_of_unknown_power: all.filter(|gpu| gpu.power_limit_w.is_none()).count() as u32,
        peak_gpu_watts,
        limits,
        warnings: reachable
            .iter()
            .filter_map(|node| {
                Some(format!(
                    "When it was last under load, {} {}.",
                    node.node,
                    node.collapse.as_ref()?.account()
                ))
            })
            .take(20)
            .collect(),
        duration_ms: staggered_ms.max(waves * spec.duration_ms),
        online_nodes: reachable.iter().map(|node| node.node.clone()).collect(),
        unreachable_nodes: unreachable.iter().map(|node| node.node.clone()).collect(),
    })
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
