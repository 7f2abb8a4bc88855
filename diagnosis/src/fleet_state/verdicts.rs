//! The fleet's state as one verdict for each node, for its agent and for quarantine.

use fleet_proto::text::count;
use fleet_proto::{Inventory, NodeVerdict};

use super::FleetState;
use super::fault::{Fault, is_silenced};
use super::rows::Row;
use super::time::Time;
use crate::{Cause, Confidence, Verdict};

/// A fault, with the part of the node that has it: `gpu0`, `host`, or `node` for the whole.
struct PartFault<'a> {
    part: &'a str,
    fault: Fault,
}

impl FleetState {
    /// The verdict of each of the fleet's nodes, in their order.
    pub fn verdicts(&self, nodes: &[Inventory], now_ms: u64) -> Vec<NodeVerdict> {
        let now = Time::from_unix_ms(now_ms);
        self.rows(nodes)
            .map(|(node, rows)| self.verdict_of(node, &rows, now))
            .collect()
    }

    fn verdict_of(&self, node: &Inventory, rows: &[Row], now: Time) -> NodeVerdict {
        let mut faults = Vec::new();
        for fault in self.faults_of_node(&node.node, now) {
            faults.push(PartFault {
                part: "node",
                fault,
            });
        }
        let mut never_tested = 0;
        for row in rows {
            let own_faults = self.faults_of_row(row, now);
            if own_faults.is_empty() && self.last_test(row).is_none() {
                never_tested += 1;
            }
            let part = row.device.id.rsplit('/').next().unwrap_or_default();
            faults.extend(
                own_faults
                    .into_iter()
                    .map(|fault| PartFault { part, fault }),
            );
        }

        // A silenced finding decides no verdict, but its node does not count as sound either.
        let sound = faults.is_empty() && never_tested == 0;
        faults.retain(|found| !is_silenced(&found.fault.finding));
        faults.sort_by_key(|found| (!condemns(&found.fault), found.fault.verdict));

        let (verdict, summary) = if let Some((worst, others)) = faults.split_first() {
            (worst.fault.verdict, summary_of(worst, others.len()))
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
}

/// Only a confirmed failure of the hardware is reason enough to take a node out of service.
fn condemns(fault: &Fault) -> bool {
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
