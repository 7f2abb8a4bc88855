//! Ports that the watch saw fail on several nodes at once blame none of those nodes.
//!
//! Each agent speaks only of its own node, so this shows only as their reports come in.

use std::collections::BTreeSet;

use fleet_proto::ids;

use super::fault::Fault;
use super::time::Time;
use super::{FleetState, StateKey};
use crate::triage::{NODES_THAT_SHARE_A_CAUSE, TOGETHER_MS};
use crate::{Code, Confidence, Finding, Open, Verdict, commands};

/// An open finding of the watch.
struct Loss {
    since: Time,
    key: StateKey,
    node: String,
    open: Open,
    is_shared: bool,
}

/// What has changed, now that some findings are known to share a cause.
#[derive(Default)]
pub(super) struct Regrouping {
    pub changed: Vec<StateKey>,
    /// The ids of the findings that have been replaced.
    pub withdrawn: BTreeSet<String>,
    /// The shares of the findings that took their place, unless those were open already.
    pub new_faults: Vec<Fault>,
}

impl FleetState {
    /// Puts one finding in the place of all those of each outage.
    pub(super) fn regroup_outages(&mut self) -> Regrouping {
        let losses = self.losses();
        let is_same_moment = |earlier: &Loss, later: &Loss| {
            later.since.ms_after(earlier.since) <= TOGETHER_MS as u64
        };
        let mut regrouping = Regrouping::default();
        for outage in losses.chunk_by(is_same_moment) {
            let nodes: BTreeSet<_> = outage.iter().map(|loss| &loss.node).collect();
            if nodes.len() < NODES_THAT_SHARE_A_CAUSE {
                continue;
            }
            let known = outage.iter().find(|loss| loss.is_shared);
            let open = known.map_or_else(|| open_outage(&outage[0]), |known| known.open.clone());
            for loss in outage.iter().filter(|loss| !loss.is_shared) {
                let share = self.withdraw(loss, &open);
                regrouping.changed.push(loss.key.clone());
                regrouping.withdrawn.insert(loss.open.id.clone());
                if known.is_none() {
                    regrouping.new_faults.extend(share);
                }
            }
        }
        regrouping
    }

    /// The watch's findings against ports, the oldest first.
    fn losses(&self) -> Vec<Loss> {
        let mut losses = Vec::new();
        let of_ports = self.states.iter().filter(|(_, state)| state.port.is_some());
        for (key, state) in of_ports {
            for fault in state.faults.iter().filter(|fault| fault.logged.is_some()) {
                if let Some(open) = &fault.finding.open
                    && let Ok(since) = open.since.parse()
                {
                    losses.push(Loss {
                        since,
                        key: key.clone(),
                        node: ids::node_of(&state.place).into(),
                        open: open.clone(),
                        is_shared: fault.finding.is(Code::PortsFailedTogether),
                    });
                }
            }
        }
        losses.sort_by_key(|loss| loss.since);
        losses
    }

    /// Turns a port's own finding into its share of the outage, and returns that share.
    fn withdraw(&mut self, loss: &Loss, open: &Open) -> Option<Fault> {
        let faults = &mut self.states.get_mut(&loss.key)?.faults;
        let has_id = |fault: &Fault| {
            let open = fault.finding.open.as_ref();
            open.is_some_and(|open| open.id == loss.open.id)
        };
        let own = faults.remove(faults.iter().position(has_id)?);
        let finding = Code::PortsFailedTogether.logged_finding(Confidence::Possible, &loss.node)?;
        let share = Fault {
            finding: Finding {
                devices: own.finding.devices,
                next_step: format!(
                    "Find the switch that those ports share, and read its log. Then run `{}`.",
                    commands::NETWORK_TEST
                ),
                open: Some(open.clone()),
                ..finding
            },
            // Nothing speaks against the port, and nothing shows that it works again.
            verdict: Verdict::Untested,
            ..own
        };
        faults.retain(|fault| !fault.finding.is(Code::PortsFailedTogether));
        faults.push(share.clone());
        faults.sort_by_key(|fault| fault.verdict);
        Some(share)
    }
}

fn open_outage(first: &Loss) -> Open {
    let seed = format!("outage {}", first.open.id);
    let retest = commands::NETWORK_TEST.into();
    super::update::open(&seed, first.since.unix_ms(), None, retest)
}
