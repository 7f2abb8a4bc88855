//! A card that got too hot or fell off the bus while a flow or an all-reduce used it.

use fleet_proto::Ending;
use fleet_proto::ending::Kind;
use fleet_proto::ids::DeviceId;

use super::wording::whereabouts;
use super::{Case, Judgement, Outcome};
use crate::{Attempt, Code, Confidence, NodeEvidence, Target, Verdict};

pub(super) fn apply(case: &Case<'_>, outcome: &mut Outcome) {
    for node in case.evidence.nodes.values() {
        for attempt in &node.attempts {
            outcome.judgements.extend(judge(case, node, attempt));
        }
    }
}

pub(super) fn is_cards_own_fault(ending: &Ending) -> bool {
    matches!(ending.kind(), Kind::TooHot | Kind::CardLost)
}

fn judge(case: &Case<'_>, node: &NodeEvidence, attempt: &Attempt) -> Option<Judgement> {
    let mut gpus = attempt.task.traffic()?.gpus.iter();
    let ending = attempt.ending.as_ref();
    let ending = ending.filter(|ending| is_cards_own_fault(ending))?;
    let gpu = gpus.find(|gpu| node.inventory.gpu_id(gpu.index) == ending.device);
    let card = gpu.map(|gpu| Target {
        id: DeviceId::gpu(node.name(), gpu.index),
        node,
        gpu: Some(gpu.clone()),
        obstacle: None,
    });
    let name = card.as_ref().map_or("A card", |card| &card.id);
    let place = card.as_ref().map_or("its cards".into(), whereabouts);

    let (code, verdict, what, remedy) = if ending.kind() == Kind::TooHot {
        let remedy = format!("Check the fans, airflow and heat sink of {place}");
        let what = "reached its thermal limit";
        (Code::Overheats, Verdict::Suspect, what, remedy)
    } else {
        let remedy = format!("Power the node off and reseat {place}");
        (Code::DeviceLost, Verdict::Fail, "fell off the bus", remedy)
    };
    let work = match attempt.task.flow() {
        Some(_) => "a flow from its memory",
        None => "an all-reduce",
    };
    let summary = format!("{name} {what} during {work}.");
    let next_step = format!("{remedy}. Then test {} again.", node.name());
    let finding = code
        .finding(Confidence::Confirmed, summary, next_step)
        .citing([ending.detail.clone()]);
    Some(match card {
        Some(card) if case.spec.gpus => Judgement::of_device(&card, finding, verdict),
        // The report lists no cards, so the verdict has to go to the node.
        _ => Judgement::of_node(node, finding, verdict, Vec::new()),
    })
}
