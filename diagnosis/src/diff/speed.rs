//! Compares a device's speeds in two runs.

use fleet_proto::Test;

use crate::{Device, Role, TestResult};

/// The tests whose speeds are compared.
const COMPARED: [Test; 4] = [Test::March, Test::Matmul, Test::TensorFp16, Test::Copy];
/// A shorter round of computing or copying is mostly its launch, so its speed says little.
const SHORTEST_ROUND_SECONDS: f64 = 0.01;

struct Speed {
    test: Test,
    value: f64,
    unit: &'static str,
}

/// Names each test in which a device has lost over `least_percent` of its speed, if there is any.
pub(super) fn slowing(before: &Device, after: &Device, least_percent: f64) -> Option<String> {
    let mut losses = Vec::new();
    for Speed { test, value, unit } in speeds(after) {
        let Some(earlier) = speeds(before).find(|earlier| earlier.test == test) else {
            continue;
        };
        let percent = 100.0 * (1.0 - value / earlier.value);
        if percent > least_percent {
            losses.push(format!(
                "{} {percent:.0}% slower, from {:.0} to {value:.0} {unit}",
                test.name(),
                earlier.value
            ));
        }
    }
    (!losses.is_empty()).then(|| losses.join("; "))
}

fn speeds(device: &Device) -> impl Iterator<Item = Speed> {
    device.tests.iter().filter_map(speed_of)
}

fn speed_of(result: &TestResult) -> Option<Speed> {
    let test = COMPARED
        .into_iter()
        .find(|test| test.name() == result.name)?;
    let has_long_rounds = result.seconds >= SHORTEST_ROUND_SECONDS * result.rounds as f64;
    let is_well_timed = test == Test::March || has_long_rounds;
    if result.role != Role::First || !is_well_timed {
        return None;
    }
    let (value, unit) = match result.gflop_per_s {
        Some(value) => (value, "GFLOP/s"),
        None => (result.gb_per_s?, "GB/s"),
    };
    Some(Speed { test, value, unit })
}
