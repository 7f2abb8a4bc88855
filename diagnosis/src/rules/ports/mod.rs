//! The ports' rule: each conclusion of the network test becomes a finding, and each port that is
//! left passes only with proof that it was tested.

mod evidence;
mod unproven;
mod wording;

use self::wording::Subject;
use super::{Case, Judgement, Outcome};
use crate::network::{Conclusion, NetworkTest, PortIndex, Symptom};
use crate::{Code, Confidence, Finding, Verdict};

const CHECK_THE_UPLINKS: &str =
    "No other port of its leaf has passed, so check the uplinks of that switch first.";

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    if case.spec.network.is_none() {
        return;
    }
    let is_over = unproven::has_run_its_course(case);
    for conclusion in case.network_faults {
        // Until the last round, a port that is not proven bad may only have had bad partners.
        if is_over || !may_yet_be_cleared(conclusion) {
            outcome.judgements.push(judge(case, conclusion));
        }
    }
    unproven::apply(case, is_over, outcome);
    outcome
        .notes
        .extend(case.network.notes(case.network_faults));
}

fn may_yet_be_cleared(conclusion: &Conclusion) -> bool {
    let can_be_undone = !matches!(
        conclusion.symptom,
        Symptom::Down | Symptom::OddMtu | Symptom::WrongData
    );
    can_be_undone && !names_a_culprit(conclusion)
}

fn names_a_culprit(conclusion: &Conclusion) -> bool {
    matches!(
        conclusion.code,
        Code::PortCorruptsData
            | Code::PortUnreachable
            | Code::PortLosesPackets
            | Code::PortSlow
            | Code::PortCountsErrors
            | Code::NodePortsFaulty
    )
}

/// The verdict of a conclusion's ports, and how sure it is.
fn weigh(conclusion: &Conclusion, subject: &Subject<'_>) -> (Verdict, Confidence) {
    use Confidence::{Confirmed, Likely, Possible};
    use Verdict::{Fail, Suspect, Untested};
    match (conclusion.code, conclusion.symptom) {
        (Code::PortCorruptsData | Code::PortUnreachable, _) => (Fail, Confirmed),
        // A port with no address may never have been cabled on this one node.
        (Code::PortDown, _) if subject.has_address() => (Fail, Confirmed),
        (Code::PortDown | Code::PortCountsErrors | Code::NodePortsFaulty, _) => (Suspect, Likely),
        (Code::PortSlow, Symptom::LowRate) => (Suspect, Likely),
        (Code::PortSlow | Code::PortLosesPackets, _) => (Suspect, Confirmed),
        (Code::NetworkPathFaulty, _) => (Suspect, Possible),
        (Code::NetworkPathUnexplained | Code::NetworkHostBound, _) => (Untested, Possible),
        (_, Symptom::OddMtu) => (Untested, Confirmed),
        _ => (Untested, Likely),
    }
}

fn judge(case: &Case<'_>, conclusion: &Conclusion) -> Judgement {
    let subject = Subject::new(case, conclusion);
    let (mut verdict, confidence) = weigh(conclusion, &subject);
    let mut finding = conclusion
        .code
        .finding(confidence, subject.summary(), subject.next_step())
        .citing(evidence::lines(case.network, conclusion));
    if may_be_its_uplinks(case.network, conclusion) {
        verdict = Verdict::Suspect;
        finding.confidence = Confidence::Possible;
        finding.confounded_with = vec!["leaf".into()];
        finding.next_step = format!("{CHECK_THE_UPLINKS} {}", finding.next_step);
    }
    let layout = case.network.layout;
    let devices = conclusion.ports.iter();
    Judgement {
        finding: naming_culprits(finding, case, conclusion),
        verdict,
        devices: devices.map(|&port| layout.ports[port].id.clone()).collect(),
    }
}

fn naming_culprits(mut finding: Finding, case: &Case<'_>, conclusion: &Conclusion) -> Finding {
    let layout = case.network.layout;
    let ports = || conclusion.ports.iter().map(|&port| &layout.ports[port]);
    let leaves = conclusion.leaves.iter();
    finding.switches = leaves.map(|&leaf| layout.leaves[leaf].clone()).collect();
    if conclusion.code == Code::NodePortsFaulty {
        finding.nodes = ports().take(1).map(|port| port.id.node().into()).collect();
        finding.follows = vec!["node".into()];
        return finding;
    }
    // The ports of a bad switch are no culprits, but their state has to keep the finding.
    finding.devices = ports().map(|port| port.id.to_string()).collect();
    let follows = match conclusion.code {
        _ if !finding.switches.is_empty() => Some("leaf"),
        Code::FabricFaulty | Code::FabricSlow => Some("rail"),
        Code::NetworkPathFaulty | Code::NetworkPathUnexplained => None,
        _ => Some("device"),
    };
    finding.follows = follows.into_iter().map(Into::into).collect();
    finding
}

/// A port's bad flows cannot be told from its leaf's uplinks, unless another port there has passed.
fn may_be_its_uplinks(test: &NetworkTest<'_>, conclusion: &Conclusion) -> bool {
    let layout = test.layout;
    let is_of_flows = matches!(
        conclusion.symptom,
        Symptom::WrongData | Symptom::NoAnswer | Symptom::Lossy | Symptom::Slow
    );
    let lacks_a_witness = |&port: &PortIndex| {
        let leaf = layout.ports[port].leaf;
        let on_its_leaf = |other: &PortIndex| layout.ports[*other].leaf == leaf;
        // The ports of a leaf are next to each other.
        let rail = &layout.rail_of(port).ports;
        let before = (rail.start..port).rev().take_while(on_its_leaf);
        let after = (port + 1..rail.end).take_while(on_its_leaf);
        let mut neighbours = before.chain(after);
        leaf.is_some() && !neighbours.any(|other| test.standings[other].has_passed)
    };
    is_of_flows && names_a_culprit(conclusion) && conclusion.ports.iter().all(lacks_a_witness)
}
