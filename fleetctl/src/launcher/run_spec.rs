//! Fits a run's selection of nodes to the way in which they are reached.

use std::collections::BTreeMap;

use anyhow::Result;
use fleet_proto::run_spec::Kind;
use fleet_proto::{RunSpec, Selection, hostlist};

use super::allocation::Allocation;
use super::launch::Launcher;
use crate::cli::{Connection, Reach};

/// Makes the spec to send to the coordinator for a burn-in or an experiment.
pub fn run_spec(mut kind: Kind, reach: &Reach, connection: &Connection) -> Result<RunSpec> {
    let launcher = Launcher::choose(reach, connection)?;
    let mut spec = RunSpec {
        on_drained: reach.on_drained,
        ..RunSpec::default()
    };
    if let Some(allocation) = Allocation::of_this_process()? {
        spec.allocated_cards = match &launcher {
            Some(launcher) if launcher.uses_srun() => allocation.cards_by_node()?,
            // Agents that ssh starts are outside the job.
            Some(_) => BTreeMap::new(),
            None => allocation.known_cards_by_node(),
        };
    }
    let selection = match &mut kind {
        Kind::BurnIn(burn_in) => &mut burn_in.nodes,
        Kind::Reproduce(experiment) => &mut experiment.nodes,
    };
    let Selection { names, .. } = selection.parse()?;

    if let Some(launcher) = launcher {
        // A node whose agent did not start must be reported as untested, and not left out.
        if let Kind::BurnIn(burn_in) = &mut kind {
            let is_selected = |node: &&String| names.as_ref().is_none_or(|all| all.contains(*node));
            let expected = hostlist::fold(launcher.nodes.iter().filter(is_selected));
            burn_in.expect_nodes = format!("{expected},{}", burn_in.expect_nodes);
        }
    } else if connection.has_coordinator()
        && let Some(allocation) = Allocation::of_this_process()?
    {
        if names.is_none() {
            *selection = within_allocation(selection, &allocation);
        }
        spec.allocation = allocation.id;
    }
    spec.kind = Some(kind);
    Ok(spec)
}

/// In an allocation, `all` means its nodes and not the coordinator's. Labels still narrow them.
fn within_allocation(selection: &str, allocation: &Allocation) -> String {
    let nodes = match &allocation.only_node {
        Some(node) => node.clone(),
        None => hostlist::fold(&allocation.nodes),
    };
    let mut terms = vec![nodes.as_str()];
    terms.extend(hostlist::terms(selection).filter(|term| term.contains('=')));
    terms.join(",")
}
