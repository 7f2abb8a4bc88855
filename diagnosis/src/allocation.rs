//! Compares the cards that a run saw with those that Slurm gave its job.

use fleet_proto::{Run, text};

use crate::{Code, Confidence, Finding, NodeEvidence};

/// The finding for a node whose agent saw fewer cards than the run's job was given there.
pub(crate) fn unseen_cards(run: &Run, node: &NodeEvidence) -> Option<Finding> {
    let name = node.name();
    let allocated = *run.spec.as_ref()?.allocated_cards.get(name)? as usize;
    let inventory = &node.inventory;
    let seen = inventory.gpus.len();
    // Other findings explain a node that never joined, and one whose driver does not work.
    if seen >= allocated || node.never_joined() || inventory.driver_problem().is_some() {
        return None;
    }
    let mut summary = format!(
        "Slurm gave the job {} on {name}, but the agent there saw {seen}. The rest were not tested.",
        text::count(allocated, "GPU")
    );
    if !inventory.restricted_by.is_empty() {
        summary += &format!(" {} limits what it sees.", inventory.restricted_by);
    }
    let next_step = format!(
        "Run fleetctl from the job's script or shell with --srun, and not as a task of srun. If \
         that changes nothing, compare `nvidia-smi` on {name} with its gres.conf."
    );
    Some(Finding {
        nodes: vec![name.into()],
        ..Code::AllocatedCardUnseen.finding(Confidence::Confirmed, summary, next_step)
    })
}
