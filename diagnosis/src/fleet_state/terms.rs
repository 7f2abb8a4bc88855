//! What a suite asks of one device, and whether one suite asks at least as much as another.
//!
//! Suites are compared by what they hold and never by name, because `--tests` and `--duration`
//! change a suite and leave its name.

use std::collections::{BTreeMap, BTreeSet};

use fleet_proto::{BurnInSpec, Expectations, NetworkSpec, Test, Thresholds};
use serde::{Deserialize, Serialize};

use super::criteria::TestSet;
use crate::commands::duration_argument;
use crate::{DeviceKind, expectation_names};

const SHORTEST_HOLD_MS: u64 = 1000;
const LONGEST_HOLD_MS: u64 = 120_000;
/// Unless the suite states a time, the retention test holds for one part in so many of the budget.
const HOLDS_IN_A_BUDGET: u64 = 15;
/// Judged by the link's speed, a card is always allowed this many PCIe replays.
const FEWEST_REPLAYS_BY_RATE: u64 = 80;
/// A longer list of missing tests is given as a count.
const MOST_TESTS_NAMED: usize = 4;

/// How long the retention test of a burn-in leaves the memory alone.
pub fn retention_hold_ms(spec: &BurnInSpec) -> u64 {
    match spec.thresholds {
        Some(thresholds) if thresholds.hold_ms > 0 => thresholds.hold_ms,
        _ => (spec.duration_ms / HOLDS_IN_A_BUDGET).clamp(SHORTEST_HOLD_MS, LONGEST_HOLD_MS),
    }
}

/// The part of a suite that bears on one kind of device.
///
/// It is stored as JSON, so a field keeps its name and its meaning.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Terms {
    pub tests: TestSet,
    budget_ms: u64,
    /// The fewest rounds of each test that has more than one, by the test's number in the API.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    rounds: BTreeMap<i32, u32>,
    /// How long the retention test holds.
    hold_ms: u64,
    /// Absent if they are the usual ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Limits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expected: Option<Box<Expected>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic: Option<Box<Traffic>>,
}

/// The stored form of a suite's `[thresholds]`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
struct Limits {
    slower_percent: u32,
    hotter_c: Option<u32>,
    corrected_errors: u64,
    corrected_errors_by_rate: bool,
    /// Absent if they are judged by the link's speed.
    pcie_replays: Option<u64>,
}

/// The stored form of a suite's `[expect]`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Expected {
    majority: bool,
    stated: BTreeMap<String, String>,
}

/// The stored form of a suite's `[network]`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Traffic {
    transports: BTreeSet<String>,
    /// The patterns of `--ports`. It is empty for all ports.
    ports: BTreeSet<String>,
    max_mbit_per_s: Option<u64>,
}

impl Terms {
    /// What `spec` asks of a device of that kind.
    pub(super) fn of(spec: &BurnInSpec, kind: DeviceKind) -> Self {
        let mut terms = Self {
            budget_ms: spec.duration_ms,
            ..Self::default()
        };
        if kind == DeviceKind::Port {
            terms.traffic = spec.network.as_ref().map(Traffic::of).map(Box::new);
            return terms;
        }

        let is_card = kind == DeviceKind::Gpu;
        let plans = spec.tests.iter();
        let plans = plans.filter(|plan| is_card || plan.test().applies_to_host());
        terms.tests = plans.clone().map(|plan| plan.test()).collect();
        let repeated = plans.filter(|plan| plan.min_rounds > 1);
        terms.rounds = repeated.map(|plan| (plan.test, plan.min_rounds)).collect();
        if terms.tests.contains(Test::Retention) {
            terms.hold_ms = retention_hold_ms(spec);
        }

        let mut limits = Limits::of(spec.thresholds_or_usual());
        if is_card {
            terms.expected = spec.expect.as_ref().map(Expected::of).map(Box::new);
        } else {
            limits = limits.of_host();
        }
        terms.limits = (limits != Limits::usual()).then_some(limits);
        terms
    }

    /// The first way in which a test on these terms is less than `required`, or `None` if it is at
    /// least that. Only the tests that `applies` admits are required, and those in `left_out` were
    /// not run.
    pub(super) fn shortfall(
        &self,
        required: &Self,
        left_out: &TestSet,
        applies: impl Fn(Test) -> bool,
    ) -> Option<String> {
        let needed: Vec<Test> = required
            .tests
            .known()
            .filter(|&test| applies(test))
            .collect();
        let mut missing = needed.clone();
        missing.retain(|&test| !self.tests.contains(test) || left_out.contains(test));
        if !missing.is_empty() {
            return Some(format!("it lacked {}", named_or_counted(&missing)));
        }
        if self.budget_ms < required.budget_ms {
            return Some(format!(
                "its budget was {}, and {} is required",
                duration_argument(self.budget_ms),
                duration_argument(required.budget_ms)
            ));
        }
        let has_too_few_rounds = |&test: &Test| self.rounds_of(test) < required.rounds_of(test);
        if let Some(test) = needed.into_iter().find(has_too_few_rounds) {
            let rounds = required.rounds_of(test);
            return Some(format!("it did not ask for {rounds} rounds of {test}"));
        }
        if self.hold_ms < required.hold_ms {
            return Some("its retention test held for too short a time".into());
        }
        if let Some(name) = self.limits().looser_than(&required.limits()) {
            return Some(format!("its threshold {name} was looser"));
        }
        if let Some(required) = &required.expected {
            let given = self.expected.clone().unwrap_or_default();
            if let Some(name) = given.unchecked(required) {
                return Some(format!("it did not check expect.{name} as required"));
            }
        }
        let required = required.traffic.as_ref()?;
        self.traffic.clone().unwrap_or_default().shortfall(required)
    }

    /// The time that each device is given.
    pub(super) fn budget_ms(&self) -> u64 {
        self.budget_ms
    }

    fn rounds_of(&self, test: Test) -> u32 {
        self.rounds.get(&test.into()).copied().unwrap_or(1)
    }

    fn limits(&self) -> Limits {
        self.limits.unwrap_or_else(Limits::usual)
    }
}

/// Gives "retention, pulse" for a few tests, and "25 tests" for many.
fn named_or_counted(tests: &[Test]) -> String {
    if tests.len() > MOST_TESTS_NAMED {
        return format!("{} tests", tests.len());
    }
    let names: Vec<_> = tests.iter().map(|test| test.name()).collect();
    names.join(", ")
}

impl Limits {
    fn of(thresholds: Thresholds) -> Self {
        Self {
            slower_percent: thresholds.slower_percent,
            hotter_c: (thresholds.hotter_c > 0).then_some(thresholds.hotter_c),
            corrected_errors: thresholds.corrected_errors,
            corrected_errors_by_rate: thresholds.corrected_errors_by_rate,
            pcie_replays: (!thresholds.pcie_replays_by_rate).then_some(thresholds.pcie_replays),
        }
    }

    fn usual() -> Self {
        Self::of(Thresholds::USUAL)
    }

    /// Only the limit on corrected errors applies to a host.
    fn of_host(self) -> Self {
        Self {
            corrected_errors: self.corrected_errors,
            corrected_errors_by_rate: self.corrected_errors_by_rate,
            ..Self::usual()
        }
    }

    /// The name of a threshold that would let through what `required` would not.
    fn looser_than(&self, required: &Self) -> Option<&'static str> {
        let allows_hotter = match (self.hotter_c, required.hotter_c) {
            (Some(given), Some(required)) => given > required,
            (None, Some(_)) => true,
            (_, None) => false,
        };
        // The same figure for each hour allows more than it does as a total.
        let allows_more_errors = self.corrected_errors > required.corrected_errors
            || (self.corrected_errors_by_rate && !required.corrected_errors_by_rate);
        let allows_more_replays = match (self.pcie_replays, required.pcie_replays) {
            (Some(given), Some(required)) => given > required,
            (Some(given), None) => given > FEWEST_REPLAYS_BY_RATE,
            (None, required) => required.is_some(),
        };
        let looser = [
            (
                "slower_percent",
                self.slower_percent > required.slower_percent,
            ),
            ("hotter_c", allows_hotter),
            ("corrected_errors", allows_more_errors),
            ("pcie_replays", allows_more_replays),
        ];
        let (name, _) = looser.into_iter().find(|&(_, is_looser)| is_looser)?;
        Some(name)
    }
}

impl Expected {
    fn of(expectations: &Expectations) -> Self {
        Self {
            majority: expectations.majority,
            stated: expectations.stated.clone().into_iter().collect(),
        }
    }

    /// The name of something that `required` expects, and that these did not.
    fn unchecked<'a>(&self, required: &'a Self) -> Option<&'a str> {
        if required.majority && !self.majority {
            return Some("majority");
        }
        let mut stated = required.stated.iter();
        let (name, _) = stated.find(|(name, wanted)| !self.states(name, wanted))?;
        Some(name)
    }

    /// Whether they state that value, or a higher one for a figure that a card has to reach.
    fn states(&self, name: &str, wanted: &str) -> bool {
        let Some(given) = self.stated.get(name) else {
            return false;
        };
        let is_floor = expectation_names().any(|known| known == (name, true));
        match (given.parse::<f64>(), wanted.parse::<f64>()) {
            (Ok(given), Ok(wanted)) if is_floor && given >= wanted => true,
            _ => given.eq_ignore_ascii_case(wanted),
        }
    }
}

impl Traffic {
    fn of(network: &NetworkSpec) -> Self {
        Self {
            transports: network.transports().into_iter().map(Into::into).collect(),
            ports: network.ports.iter().cloned().collect(),
            max_mbit_per_s: (network.max_mbit_per_s > 0).then_some(network.max_mbit_per_s),
        }
    }

    fn shortfall(&self, required: &Self) -> Option<String> {
        if let Some(transport) = required.transports.difference(&self.transports).next() {
            return Some(format!("it lacked {transport}"));
        }
        let has_its_ports = self.ports.is_empty()
            || (!required.ports.is_empty() && self.ports.is_superset(&required.ports));
        if !has_its_ports {
            return Some("it took only some ports".into());
        }
        let rate = |traffic: &Self| traffic.max_mbit_per_s.unwrap_or(u64::MAX);
        (rate(self) < rate(required)).then(|| "its rate was capped".into())
    }
}
