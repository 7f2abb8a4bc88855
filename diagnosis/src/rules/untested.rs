//! Whatever no other rule has judged passes only with proof. Otherwise a finding says why there is none.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use fleet_proto::ending::Kind;
use fleet_proto::stress::Purpose;
use fleet_proto::{Ending, PciCard, hostlist, run, text};

use super::{Case, Judgement, sentence};
use crate::codes::{self, Code};
use crate::{Attempt, Confidence, Finding, NodeEvidence, Target, Verdict};

/// In a sentence, which every one of its devices' rows repeats.
pub const LONGEST_HOSTLIST: usize = 200;
const COVERED_PERCENT: u128 = 99;

struct Reason {
    code: Code,
    detail: String,
    remedy: String,
}

pub fn apply(case: &Case<'_>, judged: &HashSet<String>) -> Vec<Judgement> {
    let mut groups: BTreeMap<(Code, String), Vec<(&Target<'_>, String)>> = BTreeMap::new();
    for target in case
        .targets
        .iter()
        .filter(|target| !judged.contains(&target.id))
    {
        if let Some(Reason {
            code,
            detail,
            remedy,
        }) = reason(case, target)
        {
            groups
                .entry((code, remedy))
                .or_default()
                .push((target, detail));
        }
    }
    let grouped = groups
        .into_iter()
        .map(|((code, remedy), members)| judgement(code, &remedy, &members));
    grouped
        .chain(
            case.evidence
                .nodes
                .values()
                .filter_map(|node| without_targets(case, node)),
        )
        .collect()
}

fn reason(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    let Some(first) = target.attempt(Purpose::First) else {
        return Some(target.obstacle.as_ref().map_or_else(
            || never_started(case, target.node),
            |why| of_ending(why, target.node),
        ));
    };
    match &first.ending {
        _ if first.is_clean() => uncovered(first)
            .or_else(|| agent_too_old(case, target))
            .or_else(|| link_untested(case, target)),
        Some(ending) => Some(of_ending(ending, target.node)),
        None => Some(plain(codes::NOT_FINISHED, "the run is still going")),
    }
}

/// It knows none of the tests that were asked for, and so only checked the card's copies.
fn agent_too_old(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    let gpu = target.gpu.as_ref()?;
    let mut asked = case
        .spec
        .tests
        .iter()
        .map(|plan| plan.test())
        .filter(|test| test.applies_to(gpu))
        .peekable();
    let knows_none =
        asked.peek().is_some() && asked.all(|test| !target.node.inventory.can_run(test));
    knows_none.then(|| Reason {
        remedy: "Upgrade the agent.".into(),
        ..plain(
            codes::SETUP_PREVENTS_TEST,
            "the agent is too old for these tests",
        )
    })
}

fn link_untested(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    case.spec
        .tests
        .iter()
        .find(|plan| plan.test() == fleet_proto::Test::Peer)?;
    let node = target.node;
    let own = target.node.targets(case.spec);
    let links = node.links(&own);
    let unproven = links.iter().find(|link| {
        link.ends.iter().any(|end| end.id == target.id)
            && link
                .attempts
                .iter()
                .all(|it| !it.is_clean() && it.total().wrong == 0)
    })?;
    let reason = unproven
        .attempts
        .first()
        .and_then(|it| it.ending.as_ref())
        .map_or_else(|| never_started(case, node), |why| of_ending(why, node));
    Some(Reason {
        detail: format!(
            "its links to other cards were not all tested: {}",
            reason.detail
        ),
        ..reason
    })
}

fn plain(code: Code, detail: impl Into<String>) -> Reason {
    Reason {
        code,
        detail: detail.into(),
        remedy: String::new(),
    }
}

fn never_started(case: &Case<'_>, node: &NodeEvidence) -> Reason {
    let survey = node
        .attempts
        .first()
        .and_then(|survey| survey.ending.as_ref())
        .filter(|ending| ending.kind() != Kind::Completed);
    match (survey, case.run.state()) {
        _ if node.never_joined() => plain(
            codes::NODE_UNREACHABLE,
            "the node is expected, but no agent of that name has joined",
        ),
        (Some(ending), _) => of_ending(ending, node),
        (_, run::State::Finished) => plain(codes::NODE_UNREACHABLE, "the node is offline"),
        (_, run::State::Cancelled) => plain(codes::CANCELLED, "the run was cancelled"),
        _ => plain(codes::NOT_FINISHED, "the run is still going"),
    }
}

fn of_ending(ending: &Ending, node: &NodeEvidence) -> Reason {
    let code = match ending.kind() {
        Kind::Completed => {
            return plain(
                codes::TOOL_FAILED,
                "a test ended without proof that it did its work",
            );
        }
        Kind::Cancelled => codes::CANCELLED,
        Kind::Busy => codes::BUSY,
        Kind::Setup
            if node
                .inventory
                .driver_problem()
                .is_some_and(|driver| driver.problem == ending.detail) =>
        {
            codes::DRIVER_UNUSABLE
        }
        Kind::Setup => codes::SETUP_PREVENTS_TEST,
        Kind::NoTelemetry => codes::NO_TEMPERATURE,
        Kind::Silent if ending.others_silent > 0 => codes::NODES_CUT_OFF,
        Kind::Silent if ending.others_in_touch > 0 => codes::NODE_WENT_SILENT,
        Kind::Unreachable | Kind::WentDown | Kind::Silent => codes::NODE_UNREACHABLE,
        _ => codes::TOOL_FAILED,
    };
    Reason {
        code,
        detail: ending.detail.clone(),
        remedy: ending.remedy.clone(),
    }
}

fn uncovered(attempt: &Attempt) -> Option<Reason> {
    let stress = attempt.task.stress().filter(|stress| {
        stress.gpu.is_some() && stress.tests.iter().any(|plan| plan.test().sweeps_memory())
    })?;
    let coverage = attempt.coverage.clone().unwrap_or_default();
    let tested = coverage.tested_bytes;
    let wanted = coverage.free_bytes.saturating_sub(coverage.headroom_bytes);
    let short = tested == 0
        || (stress.memory_bytes == 0
            && 100 * u128::from(tested) < COVERED_PERCENT * u128::from(wanted));
    short.then(|| {
        plain(
            codes::MEMORY_NOT_COVERED,
            format!(
                "only {} of the {} that are free could be taken",
                text::bytes(tested),
                text::bytes(wanted)
            ),
        )
    })
}

fn usual_step(code: Code, nodes: &str) -> String {
    match code {
        codes::BUSY => {
            format!(
                "Test {nodes} again once idle. If only some cards are busy, --share-node tests the rest."
            )
        }
        codes::NODE_UNREACHABLE => format!(
            "Check that `fleetctl agent` runs on {nodes} and reaches the coordinator, then test again."
        ),
        codes::NODE_WENT_SILENT => {
            format!(
                "Look at the console and the BMC's event log of {nodes} before loading it again."
            )
        }
        codes::NODES_CUT_OFF => {
            format!("Check the switches and breakers that {nodes} share, then test again.")
        }
        codes::NOT_FINISHED => "Wait for the run with `fleetctl watch`.".into(),
        codes::NO_TEMPERATURE => {
            format!("Check `nvidia-smi` and dmesg on {nodes}, then test again.")
        }
        codes::TOOL_FAILED => format!(
            "This says nothing of the hardware. Test {nodes} again; if it recurs, report a bug in fleetctl."
        ),
        _ => format!("Test {nodes} again."),
    }
}

fn judgement(code: Code, remedy: &str, members: &[(&Target<'_>, String)]) -> Judgement {
    let devices: Vec<_> = members
        .iter()
        .map(|(target, _)| target.id.clone())
        .collect();
    let mut nodes: Vec<String> = members
        .iter()
        .map(|(target, _)| target.node.name().into())
        .collect();
    nodes.dedup();
    let folded = text::shorten(&hostlist::fold(&nodes), LONGEST_HOSTLIST);
    let details = members
        .iter()
        .map(|(_, detail)| &**detail)
        .collect::<BTreeSet<_>>();
    let what = format!(
        "{} of {folded} {} not tested",
        text::count(devices.len(), "device"),
        if devices.len() == 1 { "was" } else { "were" }
    );
    let next_step = if remedy.is_empty() {
        usual_step(code, &folded)
    } else {
        format!("{remedy} Then test {folded} again.")
    };
    let finding = match details.first() {
        Some(only) if details.len() == 1 => code.finding(
            Confidence::Confirmed,
            format!("{what}. {}", sentence(only)),
            next_step,
        ),
        _ => code
            .finding(Confidence::Confirmed, format!("{what}."), next_step)
            .citing(
                members
                    .iter()
                    .map(|(target, detail)| format!("{}: {detail}", target.id)),
            ),
    };
    let finding = match code {
        codes::SETUP_PREVENTS_TEST
            if members
                .iter()
                .all(|(target, _)| target.attempt(Purpose::First).is_some()) =>
        {
            Finding { nodes, ..finding }
        }
        codes::BUSY
        | codes::NODE_UNREACHABLE
        | codes::NODE_WENT_SILENT
        | codes::NODES_CUT_OFF
        | codes::DRIVER_UNUSABLE => Finding { nodes, ..finding },
        codes::CANCELLED | codes::NOT_FINISHED => finding,
        _ => Finding {
            devices: devices.clone(),
            ..finding
        },
    };
    Judgement {
        finding,
        verdict: Verdict::Untested,
        devices,
    }
}

/// Cards that have no entry in the report, and so no verdict of their own.
fn without_targets(case: &Case<'_>, node: &NodeEvidence) -> Option<Judgement> {
    let inventory = &node.inventory;
    let name = node.name();
    let finding = if !node.surveyed && node.targets(case.spec).is_empty() {
        let Reason { code, detail, .. } = never_started(case, node);
        code.finding(
            Confidence::Confirmed,
            format!(
                "{name} was not looked over for cards. {}",
                sentence(&detail)
            ),
            usual_step(code, name),
        )
    } else if let Some(driver) = node
        .blinding_driver()
        .filter(|_| case.spec.gpus && node.surveyed)
    {
        let summary = format!(
            "{} The PCI bus cannot be read either, so any cards are untested.",
            sentence(&driver.problem)
        );
        codes::DRIVER_UNUSABLE.finding(Confidence::Confirmed, summary, &driver.remedy)
    } else if case.spec.gpus
        && node.surveyed
        && inventory.driver_problem().is_none()
        && inventory.pci_cards.len() > inventory.gpus.len()
    {
        return unlisted(node);
    } else {
        return None;
    };
    Some(Judgement {
        finding: Finding {
            nodes: vec![name.into()],
            ..finding
        },
        verdict: Verdict::Untested,
        devices: Vec::new(),
    })
}

/// Cards on the bus that the driver does not show: broken, kept from the agent, or it is not known which.
fn unlisted(node: &NodeEvidence) -> Option<Judgement> {
    let inventory = &node.inventory;
    let name = node.name();
    let unseen: Vec<_> = inventory
        .pci_cards
        .iter()
        .filter(|card| {
            inventory
                .gpus
                .iter()
                .all(|gpu| gpu.pci_address != card.address)
        })
        .collect();
    // Where none has a driver, sysfs may be a container's part of it.
    let others_are_bound = inventory
        .pci_cards
        .iter()
        .any(|card| card.driver == "nvidia");
    let broken: Vec<_> = unseen
        .iter()
        .filter(|card| !card.failure.is_empty() || (card.driver.is_empty() && others_are_bound))
        .collect();
    let summary = format!(
        "The PCI bus shows {} and the driver lists {}.",
        text::count(inventory.pci_cards.len(), "NVIDIA card"),
        inventory.gpus.len()
    );
    let line = |card: &PciCard| {
        let holder = if card.driver.is_empty() {
            "no driver"
        } else {
            &card.driver
        };
        format!(
            "not listed: {}, held by {holder}. {}",
            card.address, card.failure
        )
    };
    if !broken.is_empty() {
        let next_step = format!(
            "Power {name} off, and reseat the card at {} and its power cables. If it stays missing, try it in another slot.",
            broken[0].address
        );
        let finding = codes::CARD_MISSING
            .finding(Confidence::Likely, summary, next_step)
            .citing(broken.iter().map(|card| line(card)));
        return Some(Judgement::of_node(node, finding, Verdict::Fail, Vec::new()));
    }
    let next_step = format!(
        "If the agent on {name} is meant to see them all, check its container's devices, and dmesg for RmInitAdapter."
    );
    let finding = codes::CARD_UNSEEN
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(unseen.iter().map(|card| line(card)));
    let finding = Finding {
        nodes: vec![name.into()],
        ..finding
    };
    inventory.restricted_by.is_empty().then_some(Judgement {
        finding,
        verdict: Verdict::Untested,
        devices: Vec::new(),
    })
}

#[cfg(test)]
mod tests {
    use crate::fixture::check;

    #[test]
    fn nothing_passes_without_proof() {
        check("a/gpu0 ok", "", "pass");
        check("a/gpu0 blind", "tool-failed a/gpu0", "untested");
        check("a/gpu0 idle", "tool-failed a/gpu0", "untested");
        check(
            "a/gpu0 covered:98; a/gpu1 covered:99",
            "memory-not-covered a/gpu0",
            "untested pass",
        );
        check(
            "a/gpu0 cancelled; b/gpu0 cancelled",
            "cancelled",
            "untested untested",
        );
        check("a/gpu0 ok; a/gpu0 control:b/gpu0 cancelled", "", "pass");
    }

    #[test]
    fn a_card_that_the_driver_does_not_list_is_not_passed_over() {
        let report = check("a/gpu0 unseen-neighbour", "card-unseen a", "pass");
        assert_eq!(report.nodes[0].verdict, crate::Verdict::Untested);
        check("a/host blind-driver", "driver-unusable a", "pass");
    }
}
