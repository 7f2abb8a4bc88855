//! The fleet's state as one verdict for each node, for its agent and for quarantine.

use std::collections::HashSet;

use fleet_proto::text::count;
use fleet_proto::{Inventory, NodeVerdict, ids};

use super::fault::{Fault, is_silenced};
use super::rows::{Presence, Row};
use super::time::Time;
use super::{FleetState, StateKey};
use crate::{Cause, Code, Confidence, DeviceKind, Verdict};

/// A fault, with the part of the node that has it: `gpu0`, `host`, `eth1`, or `node` for the whole.
struct PartFault<'a> {
    part: &'a str,
    fault: Fault,
}

impl FleetState {
    /// The verdict of each of the fleet's nodes, in their order.
    pub fn verdicts(&self, nodes: &[Inventory], now_ms: u64) -> Vec<NodeVerdict> {
        let now = Time::from_unix_ms(now_ms);
        let loaded = self.nodes_ever_loaded();
        let verdict = |(node, rows): (&Inventory, Vec<Row>)| {
            self.verdict_of(node, &rows, loaded.contains(node.node.as_str()), now)
        };
        self.rows(nodes).map(verdict).collect()
    }

    /// The nodes of whose cards or host anything is known, be it of a card that has left since.
    fn nodes_ever_loaded(&self) -> HashSet<&str> {
        let mut nodes = HashSet::new();
        for (key, state) in &self.states {
            let is_device = matches!(key, StateKey::Card(_) | StateKey::Device(_));
            if is_device && state.port.is_none() {
                nodes.insert(ids::node_of(&state.place));
            }
        }
        nodes
    }

    fn verdict_of(
        &self,
        node: &Inventory,
        rows: &[Row],
        was_loaded: bool,
        now: Time,
    ) -> NodeVerdict {
        let mut faults = Vec::new();
        for fault in self.faults_of_node(&node.node, now) {
            faults.push(PartFault {
                part: "node",
                fault,
            });
        }
        let mut never_tested = 0;
        let mut missing_port = None;
        for row in rows {
            let own_faults = self.faults_of_row(row, now);
            let part = row.device.id.rsplit('/').next().unwrap_or_default();
            if own_faults.is_empty() && row.presence == Presence::MissingPort {
                missing_port.get_or_insert(part);
            } else if own_faults.is_empty() && self.last_test(row).is_none() {
                never_tested += 1;
            }
            faults.extend(
                own_faults
                    .into_iter()
                    .map(|fault| PartFault { part, fault }),
            );
        }

        // A silenced finding decides no verdict, but its node does not count as sound either.
        // One that only its ports can have taken out of service comes back by its ports alone.
        let is_tested = never_tested == 0 || (!was_loaded && self.have_ports_been_tested(rows));
        let sound = faults.is_empty() && missing_port.is_none() && is_tested;
        faults.retain(|found| !is_silenced(&found.fault.finding));
        faults.sort_by_key(|found| (!condemns(&found.fault), found.fault.verdict));

        let (verdict, summary) = if let Some((worst, others)) = faults.split_first() {
            (worst.fault.verdict, summary_of(worst, others.len()))
        } else if let Some(port) = missing_port {
            (Verdict::Untested, format!("{port} {}", Code::PortMissing))
        } else if never_tested > 0 {
            let devices = count(never_tested, "device");
            (Verdict::Untested, format!("{devices} never tested"))
        } else if sound {
            let devices = count(rows.len(), "device");
            (Verdict::Pass, format!("{devices} passed"))
        } else {
            (Verdict::Pass, "its findings are silenced".into())
        };
        NodeVerdict {
            node: node.node.clone(),
            verdict: verdict.to_string(),
            summary,
            condemned: faults.iter().any(|found| condemns(&found.fault)),
            sound,
            simulated: node.simulated(),
        }
    }

    /// Whether there are ports among the rows, and each of them has been tested.
    fn have_ports_been_tested(&self, rows: &[Row]) -> bool {
        let mut ports = rows
            .iter()
            .filter(|row| row.device.kind == DeviceKind::Port);
        ports.clone().next().is_some() && ports.all(|row| self.last_test(row).is_some())
    }
}

/// Only a confirmed failure of the hardware is reason enough to take a node out of service.
pub(super) fn condemns(fault: &Fault) -> bool {
    fault.verdict == Verdict::Fail
        && fault.finding.cause == Cause::Hardware
        && fault.finding.confidence == Confidence::Confirmed
}

fn summary_of(worst: &PartFault<'_>, other_faults: usize) -> String {
    let summary = format!("{} {}", worst.part, worst.fault.finding.code);
    if other_faults == 0 {
        summary
    } else {
        format!("{summary}, and {other_faults} more")
    }
}
