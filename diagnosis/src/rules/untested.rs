//! The last rule: a device that no other rule has judged passes only with proof that it was tested.
//! Where there is none, a finding says why.

use std::collections::BTreeMap;

use fleet_proto::ending::Kind;
use fleet_proto::stress::Purpose;
use fleet_proto::{Ending, Inventory, PciCard, Selection, Test, run, text};

use super::case::{ids_of, nodes_of};
use super::wording::{sentence, short_hostlist};
use super::{Case, Judgement, Outcome};
use crate::{Attempt, Code, Confidence, Finding, Link, NodeEvidence, Target, Verdict, allocation};

/// A test has to take this share of a card's free memory.
const COVERED_PERCENT: u128 = 99;

/// Why a device was not tested.
pub(super) struct Reason {
    pub code: Code,
    /// A clause that says what happened.
    pub detail: String,
    /// What to do about it, or nothing if the code's usual step applies.
    pub remedy: String,
}

impl Reason {
    pub fn new(code: Code, detail: impl Into<String>) -> Self {
        Self {
            code,
            detail: detail.into(),
            remedy: String::new(),
        }
    }

    fn still_running() -> Self {
        Self::new(Code::NotFinished, "the run is still going")
    }
}

/// Devices that were not tested, with the same code and remedy.
#[derive(Default)]
struct Group<'a> {
    devices: Vec<&'a Target<'a>>,
    /// The detail of each one's reason.
    details: Vec<String>,
}

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    let judged = outcome.judged_devices();
    let mut groups = BTreeMap::<_, Group<'_>>::new();
    let offline_at_start = Selection::parse_names(&case.run.offline_nodes).unwrap_or_default();
    for target in case.targets {
        if !judged.contains(&target.id)
            && let Some(mut reason) = why_untested(case, target)
        {
            if case.run.when_idle().is_some() && !offline_at_start.contains(target.node.name()) {
                reason = why_never_idle(case, target.node, reason);
            }
            let group = groups.entry((reason.code, reason.remedy)).or_default();
            group.devices.push(target);
            group.details.push(reason.detail);
        }
    }
    for ((code, remedy), group) in groups {
        outcome.judgements.push(of_group(code, &remedy, &group));
    }
    for node in case.evidence.nodes.values() {
        outcome.judgements.extend(of_unknown_cards(case, node));
        outcome.judgements.extend(of_allocated_cards(case, node));
    }
    let has_traffic = case.evidence.attempts().any(Attempt::has_sent_traffic);
    let is_explained = case.spec.network.is_some() && !outcome.judgements.is_empty();
    if case.targets.is_empty() && case.run.is_over() && !has_traffic && !is_explained {
        outcome.judgements.push(nothing_to_test(case));
    }
}

/// `None` if the device has proof of its test.
fn why_untested(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    let Some(first) = target.attempt(Purpose::First) else {
        return Some(stopped_by(case, target.node, target.obstacle.as_ref()));
    };
    if first.is_clean() {
        return memory_not_covered(first)
            .or_else(|| agent_too_old(case, target))
            .or_else(|| link_untested(case, target));
    }
    Some(match &first.ending {
        Some(ending) => of_ending(ending, target.node),
        None => Reason::still_running(),
    })
}

/// In a run that waits for idle nodes, a test stops without being cancelled, and a node that is
/// online may never start.
fn why_never_idle(case: &Case<'_>, node: &NodeEvidence, reason: Reason) -> Reason {
    let gave_way = reason.code == Code::Cancelled;
    let never_started = reason.code == Code::NodeUnreachable && !node.went_away();
    match case.run.state() {
        run::State::Running if gave_way => Reason::still_running(),
        run::State::Finished if gave_way || never_started => Reason::new(
            Code::Busy,
            "the node was in use or offline until --max-wait ran out",
        ),
        _ if gave_way && !case.run.ending_note.is_empty() => {
            Reason::new(Code::Cancelled, &case.run.ending_note)
        }
        _ => reason,
    }
}

/// The reason that an ending gives, or else why no test started on the node.
fn stopped_by(case: &Case<'_>, node: &NodeEvidence, ending: Option<&Ending>) -> Reason {
    match ending {
        Some(ending) => of_ending(ending, node),
        None => never_started(case, node),
    }
}

fn memory_not_covered(attempt: &Attempt) -> Option<Reason> {
    let stress = attempt.task.stress()?;
    let sweeps_memory = stress.tests.iter().any(|plan| plan.test().sweeps_memory());
    if stress.gpu.is_none() || !sweeps_memory {
        return None;
    }
    let coverage = attempt.coverage.clone().unwrap_or_default();
    let tested = coverage.tested_bytes;
    let wanted = coverage.free_bytes.saturating_sub(coverage.headroom_bytes);
    let was_to_take_all = stress.memory_bytes == 0;
    let took_too_little = 100 * u128::from(tested) < COVERED_PERCENT * u128::from(wanted);
    let is_short = tested == 0 || (was_to_take_all && took_too_little);
    if !is_short {
        return None;
    }
    let detail = format!(
        "only {} of the {} of free memory could be allocated",
        text::bytes(tested),
        text::bytes(wanted)
    );
    Some(Reason::new(Code::MemoryNotCovered, detail))
}

/// For an agent that knows none of the tests that were asked for, and so only checked copies.
fn agent_too_old(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    let gpu = target.gpu.as_ref()?;
    let planned = case.spec.tests.iter().map(|plan| plan.test());
    let mut asked = planned.filter(|test| test.applies_to(gpu)).peekable();
    if asked.peek().is_none() || asked.any(|test| target.node.inventory.can_run(test)) {
        return None;
    }
    Some(Reason {
        code: Code::SetupPreventsTest,
        detail: "the agent is too old for these tests".into(),
        remedy: "Upgrade the agent.".into(),
    })
}

fn link_untested(case: &Case<'_>, target: &Target<'_>) -> Option<Reason> {
    if !case.spec.tests.iter().any(|plan| plan.test() == Test::Peer) {
        return None;
    }
    let is_own = |link: &Link<'_, '_>| link.ends.iter().any(|end| end.id == target.id);
    let has_result = |link: &Link<'_, '_>| {
        let mut attempts = link.attempts.iter();
        attempts.any(|attempt| attempt.is_clean() || attempt.total().wrong > 0)
    };
    let node = target.node;
    let devices = node.targets(case.spec);
    let links = node.links(&devices);
    let untested = links
        .iter()
        .find(|link| is_own(link) && !has_result(link))?;

    let first = untested.attempts.first();
    let mut reason = stopped_by(case, node, first.and_then(|first| first.ending.as_ref()));
    reason.detail = format!(
        "its links to other cards were not all tested: {}",
        reason.detail
    );
    Some(reason)
}

pub(super) fn never_started(case: &Case<'_>, node: &NodeEvidence) -> Reason {
    if node.never_joined() {
        let detail = "the node is expected, but no agent of that name has joined";
        return Reason::new(Code::NodeUnreachable, detail);
    }
    if let Some(survey) = node.attempts.first()
        && let Some(ending) = &survey.ending
        && ending.kind() != Kind::Completed
    {
        return of_ending(ending, node);
    }
    match case.run.state() {
        run::State::Finished => Reason::new(Code::NodeUnreachable, "the node is offline"),
        run::State::Cancelled => Reason::new(Code::Cancelled, "the run was cancelled"),
        _ => Reason::still_running(),
    }
}

pub(super) fn of_ending(ending: &Ending, node: &NodeEvidence) -> Reason {
    let driver = node.inventory.driver_problem();
    // A card's obstacle is a copy of its driver's problem, where the driver has one.
    let is_drivers_problem = driver.is_some_and(|driver| driver.problem == ending.detail);
    let code = match ending.kind() {
        Kind::Completed => {
            let detail = "a test ended without proof that it did its work";
            return Reason::new(Code::ToolFailed, detail);
        }
        Kind::Cancelled => Code::Cancelled,
        Kind::Busy => Code::Busy,
        Kind::Setup if is_drivers_problem => Code::DriverUnusable,
        Kind::Setup => Code::SetupPreventsTest,
        Kind::NoTelemetry => Code::NoTemperature,
        Kind::Silent if ending.others_silent > 0 => Code::NodesCutOff,
        Kind::Silent if ending.others_in_touch > 0 => Code::NodeWentSilent,
        Kind::Unreachable | Kind::WentDown | Kind::Silent => Code::NodeUnreachable,
        _ => Code::ToolFailed,
    };
    Reason {
        code,
        detail: ending.detail.clone(),
        remedy: ending.remedy.clone(),
    }
}

/// The next step for a reason that brings no remedy of its own.
pub(super) fn usual_step(code: Code, nodes: &str) -> String {
    match code {
        Code::Busy => format!(
            "Test {nodes} again once idle. If only some cards are busy, --share-node tests the \
             rest."
        ),
        Code::NodeUnreachable => format!(
            "Check that `fleetctl agent` runs on {nodes} and reaches the coordinator, then test \
             again."
        ),
        Code::NodeWentSilent => format!(
            "Look at the console and the BMC's event log of {nodes} before loading it again."
        ),
        Code::NodesCutOff => {
            format!("Check the switches and breakers that {nodes} share, then test again.")
        }
        Code::NotFinished => "Wait for the run with `fleetctl watch`.".into(),
        Code::NoTemperature => format!("Check `nvidia-smi` and dmesg on {nodes}, then test again."),
        Code::ToolFailed => format!(
            "This says nothing of the hardware. Test {nodes} again; if it recurs, report a bug in \
             fleetctl."
        ),
        _ => format!("Test {nodes} again."),
    }
}

fn of_group(code: Code, remedy: &str, group: &Group<'_>) -> Judgement {
    let Group { devices, details } = group;
    let nodes = nodes_of(devices);
    let hostlist = short_hostlist(&nodes);
    let next_step = if remedy.is_empty() {
        usual_step(code, &hostlist)
    } else {
        format!("{remedy} Then test {hostlist} again.")
    };
    let count = text::count(devices.len(), "device");
    let was = if devices.len() == 1 { "was" } else { "were" };
    let summary = format!("{count} of {hostlist} {was} not tested.");
    let mut finding = code.finding(Confidence::Confirmed, summary, next_step);

    if details.iter().all(|detail| *detail == details[0]) {
        finding.summary += &format!(" {}", sentence(&details[0]));
    } else {
        let pairs = devices.iter().zip(details);
        finding = finding.citing(pairs.map(|(device, detail)| format!("{}: {detail}", device.id)));
    }

    // The survey finds what is wrong with one card. What only a started test meets is the node's.
    let has_started = |device: &&Target<'_>| device.attempt(Purpose::First).is_some();
    match code {
        Code::SetupPreventsTest if devices.iter().all(has_started) => finding.nodes = nodes,
        Code::Busy
        | Code::NodeUnreachable
        | Code::NodeWentSilent
        | Code::NodesCutOff
        | Code::DriverUnusable => finding.nodes = nodes,
        // These are about the run, and name no culprit.
        Code::Cancelled | Code::NotFinished => {}
        _ => finding.devices = ids_of(devices).into_iter().map(String::from).collect(),
    }
    Judgement {
        finding,
        verdict: Verdict::Untested,
        devices: ids_of(devices),
    }
}

fn nothing_to_test(case: &Case<'_>) -> Judgement {
    let nodes = &case.run.nodes;
    let (why, next_step) = match case.spec.network {
        Some(_) => (
            "no port or NCCL that the run takes was found",
            "Check --nodes, --only and --transports.",
        ),
        None => (
            "no GPU was found",
            "Check --nodes, or test the hosts with --devices host.",
        ),
    };
    let summary = format!("Nothing was tested: {why} on {nodes}.");
    Judgement {
        finding: Code::NothingToTest.finding(Confidence::Confirmed, summary, next_step),
        verdict: Verdict::Untested,
        devices: Vec::new(),
    }
}

/// Judges a node that may have cards with no entry in the report, and so no verdict of their own.
fn of_unknown_cards(case: &Case<'_>, node: &NodeEvidence) -> Option<Judgement> {
    if !node.surveyed {
        let has_ports = case.network.layout.has_node(node.name());
        let has_no_entry = node.targets(case.spec).is_empty() && !has_ports;
        return has_no_entry.then(|| never_surveyed(case, node));
    }
    if !case.spec.gpus {
        return None;
    }
    if let Some(driver) = node.blinding_driver() {
        let summary = format!(
            "{} The PCI bus cannot be read either, so any cards are untested.",
            sentence(&driver.problem)
        );
        let finding = Code::DriverUnusable.finding(Confidence::Confirmed, summary, &driver.remedy);
        return Some(untested_node(node, finding));
    }
    let inventory = &node.inventory;
    if inventory.driver_problem().is_none() && inventory.pci_cards.len() > inventory.gpus.len() {
        return of_unlisted_cards(node);
    }
    None
}

/// A run of a whole node has to see every card that its Slurm job has there.
fn of_allocated_cards(case: &Case<'_>, node: &NodeEvidence) -> Option<Judgement> {
    let only = &case.spec.only;
    let is_whole_node = only.is_empty() || only.iter().any(|name| name == node.name());
    if !(case.spec.gpus && is_whole_node && node.surveyed) {
        return None;
    }
    let finding = allocation::unseen_cards(case.run, node)?;
    Some(untested_node(node, finding))
}

fn untested_node(node: &NodeEvidence, mut finding: Finding) -> Judgement {
    finding.nodes = vec![node.name().into()];
    Judgement {
        finding,
        verdict: Verdict::Untested,
        devices: Vec::new(),
    }
}

fn never_surveyed(case: &Case<'_>, node: &NodeEvidence) -> Judgement {
    let name = node.name();
    let Reason { code, detail, .. } = never_started(case, node);
    let what = if case.spec.gpus || case.spec.network.is_none() {
        "cards"
    } else {
        "ports"
    };
    let summary = format!("{name} was not checked for {what}. {}", sentence(&detail));
    let finding = code.finding(Confidence::Confirmed, summary, usual_step(code, name));
    untested_node(node, finding)
}

/// Cards on the bus that the driver does not list may be broken, or kept from the agent.
fn of_unlisted_cards(node: &NodeEvidence) -> Option<Judgement> {
    let name = node.name();
    let Inventory {
        gpus, pci_cards, ..
    } = &node.inventory;
    let is_listed = |card: &PciCard| gpus.iter().any(|gpu| gpu.pci_address == card.address);
    let unlisted = || pci_cards.iter().filter(|card| !is_listed(card));
    let summary = format!(
        "The PCI bus shows {} and the driver lists {}.",
        text::count(pci_cards.len(), "NVIDIA card"),
        gpus.len()
    );

    // If no card at all has a driver, a container may just be hiding that part of sysfs.
    let shows_drivers = pci_cards.iter().any(|card| card.driver == "nvidia");
    let is_broken =
        |card: &&PciCard| !card.failure.is_empty() || (shows_drivers && card.driver.is_empty());
    if let Some(first_broken) = unlisted().find(is_broken) {
        let next_step = format!(
            "Power {name} off, and reseat the card at {} and its power cables. If it stays \
             missing, try it in another slot.",
            first_broken.address
        );
        let finding = Code::CardMissing
            .finding(Confidence::Likely, summary, next_step)
            .citing(unlisted().filter(is_broken).map(unlisted_line));
        return Some(Judgement::of_node(node, finding, Verdict::Fail, Vec::new()));
    }

    // The report's `not_tested` names the cards that are known to be kept from the agent.
    if !node.inventory.restricted_by.is_empty() {
        return None;
    }
    let next_step = format!(
        "If the agent on {name} is meant to see them all, check its container's devices, and \
         dmesg for RmInitAdapter."
    );
    let finding = Code::CardUnseen
        .finding(Confidence::Confirmed, summary, next_step)
        .citing(unlisted().map(unlisted_line));
    Some(untested_node(node, finding))
}

fn unlisted_line(card: &PciCard) -> String {
    let holder = if card.driver.is_empty() {
        "no driver"
    } else {
        &card.driver
    };
    format!(
        "not listed: {}, held by {holder}. {}",
        card.address, card.failure
    )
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
