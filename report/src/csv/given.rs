//! The columns that only a report with verdicts has: what a device was given, how it stands against a
//! sign-off, and its counts of errors.

use std::collections::{BTreeSet, HashMap};

use fleet_diagnosis::{Device, Report, Role, Verb};

use crate::state;
use crate::wording::or_blank;

/// The titles of the columns that [`Given::cells`] fills.
pub(super) const HEADER: [&str; 16] = [
    "suite",
    "tests",
    "budget_seconds",
    "burn_ins",
    "not_tested",
    "node_online",
    "host_tested",
    "signed_off",
    "required_pass",
    "shortfall",
    "heating_power_w",
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_rows",
    "pcie_replays",
    "wrong_values",
];

/// What these columns need to know of the whole report.
pub(super) struct Given<'a> {
    report: &'a Report,
    online_by_node: HashMap<&'a str, bool>,
    nodes_with_tested_host: BTreeSet<&'a str>,
}

impl<'a> Given<'a> {
    pub(super) fn of(report: &'a Report) -> Self {
        let nodes = report.nodes.iter();
        let online = nodes.filter_map(|node| Some((node.name.as_str(), node.online?)));
        Self {
            report,
            online_by_node: online.collect(),
            nodes_with_tested_host: state::nodes_with_tested_host(report),
        }
    }

    /// The suite, the tests and the budget of a device's last burn-in, or else of the report's run.
    fn last_burn_in(&self, device: &Device) -> [String; 3] {
        if let Some(tested) = &device.tested {
            let budget = or_blank(tested.budget_seconds);
            return [tested.suite.clone(), state::tests_of(tested), budget];
        }
        let Some(scope) = &self.report.scope else {
            return Default::default();
        };
        let first_tests = device.tests.iter().filter(|test| test.role == Role::First);
        let names: Vec<_> = first_tests.map(|test| test.name.as_str()).collect();
        [
            scope.suite.clone(),
            names.join(", "),
            scope.budget_seconds.to_string(),
        ]
    }

    /// The cells under [`HEADER`]. They are empty in the row of a finding.
    pub(super) fn cells(&self, device: Option<&Device>) -> [String; 16] {
        let Some(device) = device else {
            return Default::default();
        };
        let [suite, tests, budget_seconds] = self.last_burn_in(device);
        let node = device.node.as_str();
        let is_of_fleet = self.report.kind == Verb::Fleet;
        let host_tested = is_of_fleet.then(|| self.nodes_with_tested_host.contains(node));
        let sign_off = device.sign_off.as_deref();
        let required_pass = sign_off.and_then(|sign_off| sign_off.pass.as_ref());
        let measured = device.measurements().unwrap_or_default();
        [
            suite,
            tests,
            budget_seconds,
            state::burn_in_lines(device).join(". "),
            device.not_tested.join(", "),
            or_blank(self.online_by_node.get(node)),
            or_blank(host_tested),
            or_blank(sign_off.map(|sign_off| sign_off.shortfall.is_none())),
            or_blank(required_pass.map(|pass| &pass.time)),
            or_blank(state::shortfall(device)),
            or_blank(measured.heating_power_w),
            or_blank(measured.ecc_corrected),
            or_blank(measured.ecc_uncorrected),
            or_blank(measured.remapped_rows),
            or_blank(measured.pcie_replays),
            or_blank(measured.wrong_values),
        ]
    }
}
