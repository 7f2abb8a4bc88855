//! How each node stands against one suite, which tells rolling tests what is due.

use fleet_proto::{BurnInSpec, Inventory};

use super::FleetState;
use super::fault::{Fault, is_silenced};
use super::rows::{Presence, Row};
use super::sign_off::{RequiredSuite, applying_to};
use super::time::Time;
use super::verdicts::condemns;
use crate::{DeviceKind, Tested};

/// How one node stands against a suite. A burn-in's time is that of the end of its run.
///
/// Only the devices that the suite covers bring news, since only their test would settle it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeStanding {
    /// The node's name.
    pub node: String,
    /// Whether the suite covers anything on it. If not, both of the next two times are `None`.
    pub is_covered: bool,
    /// Since when every device that the suite covers has had a pass of at least that suite: the
    /// oldest of their newest passes. `None` if any has had none since its last fault.
    pub passed_unix_ms: Option<u64>,
    /// The same for being given that suite, whatever the verdict. A device that was busy,
    /// unreachable or cancelled was not given it.
    pub given_unix_ms: Option<u64>,
    /// Whether it has a card that no burn-in has ever been given to.
    pub has_new_card: bool,
    /// Whether one of its cards had another version of the driver at its last burn-in.
    pub has_new_driver: bool,
    /// When the newest Xid was logged whose finding is still open, silenced or not.
    pub open_xid_unix_ms: Option<u64>,
    /// Whether a device had its last burn-in in another boot of the node. If any has failed, only
    /// those count, and so too for the driver.
    pub has_rebooted: bool,
    /// Whether its hardware has a confirmed failure that is not silenced, as in a `NodeVerdict`.
    pub is_condemned: bool,
}

/// The oldest of these times, or `None` if there is none or any is missing.
fn oldest_ms(times: Vec<Option<Time>>) -> Option<u64> {
    // `None` sorts first.
    times.into_iter().min().flatten().map(Time::unix_ms)
}

fn ended(pass: Result<&Tested, String>) -> Option<Time> {
    pass.ok()?.time.parse().ok()
}

fn any_condemns(faults: &[Fault]) -> bool {
    let counts = |fault: &Fault| condemns(fault) && !is_silenced(&fault.finding);
    faults.iter().any(counts)
}

impl FleetState {
    /// The standing of each of `nodes`, in their order. They must be all that the fleet has.
    pub fn standings(
        &self,
        nodes: &[Inventory],
        required: &BurnInSpec,
        now_ms: u64,
    ) -> Vec<NodeStanding> {
        let now = Time::from_unix_ms(now_ms);
        let suite = RequiredSuite::new(required);
        let rows = self.rows_with_hosts(nodes, suite.covers_hosts());
        rows.map(|(node, rows)| self.standing_of(node, &rows, &suite, now))
            .collect()
    }

    fn standing_of(
        &self,
        node: &Inventory,
        rows: &[Row],
        suite: &RequiredSuite<'_>,
        now: Time,
    ) -> NodeStanding {
        let has_failed = |row: &Row| any_condemns(&self.faults_of_row(row, now));
        let has_failed_device = rows.iter().any(has_failed);
        let has_failed_whole = any_condemns(&self.faults_of_node(&node.node, now));
        let mut standing = NodeStanding {
            node: node.node.clone(),
            is_condemned: has_failed_device || has_failed_whole,
            ..NodeStanding::default()
        };

        let mut passed = Vec::new();
        let mut given = Vec::new();
        for row in rows {
            let Some(terms) = suite.terms_for(&row.device, node) else {
                continue;
            };
            let past = self.past_of(row);
            let applies = applying_to(&row.device, node);
            passed.push(ended(past.pass_of(Some(terms), &applies)));
            if row.device.kind == DeviceKind::Gpu {
                self.add_news_of_card(row, &mut standing);
            }
            // No burn-in can be given to a device that is gone.
            if !matches!(row.presence, Presence::Listed | Presence::NewAdapter) {
                continue;
            }
            given.push(past.last_given(terms, &applies));
            // A change since a sound device's test may be older than the failure, and so no repair.
            if !has_failed_device || has_failed(row) {
                standing.has_rebooted |= self.was_tested_in_another_boot(row, &node.boot_id);
                standing.has_new_driver |= self.had_another_driver(row, node.driver_version());
            }
        }
        if let Some(terms) = suite.of_network() {
            let past = self.past_of_network(&node.node);
            passed.push(ended(past.pass_of(Some(terms), |_| false)));
            given.push(past.last_given(terms, |_| false));
        }
        standing.is_covered = !passed.is_empty();
        standing.passed_unix_ms = oldest_ms(passed);
        standing.given_unix_ms = oldest_ms(given);
        standing
    }

    fn had_another_driver(&self, row: &Row, driver: &str) -> bool {
        let states = row.keys.iter().filter_map(|key| self.states.get(key));
        let mut earlier_drivers = states.filter_map(|state| state.driver.as_deref());
        let is_card = row.device.kind == DeviceKind::Gpu;
        is_card && !driver.is_empty() && earlier_drivers.any(|earlier| earlier != driver)
    }

    fn was_tested_in_another_boot(&self, row: &Row, boot_id: &str) -> bool {
        let state = row.keys.first().and_then(|key| self.states.get(key));
        let earlier = state.and_then(|state| state.boot_id.as_deref());
        !boot_id.is_empty() && earlier.is_some_and(|earlier| earlier != boot_id)
    }

    fn add_news_of_card(&self, card: &Row, standing: &mut NodeStanding) {
        let states = card.keys.iter().filter_map(|key| self.states.get(key));
        let faults = states.flat_map(|state| &state.faults);
        let logged = faults.filter_map(|fault| fault.logged).max();
        standing.open_xid_unix_ms = standing.open_xid_unix_ms.max(logged.map(Time::unix_ms));
        if card.presence != Presence::Listed {
            return;
        }
        let was_given_any =
            self.last_test(card).is_some() || !self.past_of(card).records.is_empty();
        standing.has_new_card |= !was_given_any;
    }
}
