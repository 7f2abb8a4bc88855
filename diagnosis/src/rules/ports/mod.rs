//! The ports' rule: each conclusion of the network test becomes a finding, and each port that is
//! left passes only with proof that it was tested.

mod evidence;
mod unproven;
mod wording;

use self::wording::Subject;
use super::{Case, Judgement, Outcome};
use crate::network::{Conclusion, Symptom};
use crate::{Code, Confidence, Finding, Verdict};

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
    let is_of_flows = !matches!(conclusion.symptom, Symptom::Down | Symptom::OddMtu);
    let names_a_culprit = matches!(
        conclusion.code,
        Code::PortCorruptsData
            | Code::PortUnreachable
            | Code::PortLosesPackets
            | Code::PortSlow
            | Code::PortCountsErrors
            | Code::NodePortsFaulty
    );
    is_of_flows && !names_a_culprit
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
    let (verdict, confidence) = weigh(conclusion, &subject);
    let finding = conclusion
        .code
        .finding(confidence, subject.summary(), subject.next_step())
        .citing(evidence::lines(case.network, conclusion));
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

    // A port that has a leaf to itself cannot be told from that leaf's uplinks.
    if let [port] = conclusion.ports[..]
        && follows == Some("device")
        && layout.ports[port].leaf.is_some()
    {
        let mut of_rail = layout.rail_of(port).ports.clone();
        let shares_leaf = |other: usize| layout.ports[other].leaf == layout.ports[port].leaf;
        if !of_rail.any(|other| other != port && shares_leaf(other)) {
            finding.confounded_with = vec!["leaf".into()];
        }
    }
    finding
}
