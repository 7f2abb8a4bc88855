//! Compares a card's figures in a burn-in with the most that the same card can do.

use anyhow::Result;
use fleet_diagnosis::{Device, Role, TestResult};
use fleet_proto::text::bytes;
use serde_json::Value;

use crate::summary::Summary;

/// The heater should draw this share of the power limit.
const POWER_GOAL_PERCENT: u32 = 95;

/// What one test's speed is compared with.
struct Goal {
    test: &'static str,
    /// The name of that in the summary.
    yardstick: &'static str,
    /// Its key in the JSON that the `yardsticks` step prints.
    key: &'static str,
    /// The share of it that the test should reach. With none, the speed is only reported.
    percent: Option<f64>,
}

const fn of_copy(test: &'static str) -> Goal {
    Goal {
        test,
        yardstick: "a copy",
        key: "copy_gb_per_s",
        percent: Some(90.0),
    }
}

const GOALS: [Goal; 8] = [
    of_copy("march"),
    of_copy("patterns"),
    of_copy("address"),
    of_copy("walking"),
    of_copy("random"),
    Goal {
        test: "matmul",
        yardstick: "cuBLAS",
        key: "sgemm_gflop_per_s",
        percent: None,
    },
    Goal {
        test: "tensor-fp16",
        yardstick: "cuBLAS",
        key: "fp16_gflop_per_s",
        percent: Some(60.0),
    },
    Goal {
        test: "cublas",
        yardstick: "cuBLAS unchecked",
        key: "fp16_gflop_per_s",
        percent: Some(90.0),
    },
];

/// Reports the card's memory coverage, temperature and power, and judges the heater.
pub fn load(summary: &mut Summary, card: &Device) -> Result<()> {
    if let Some(coverage) = &card.coverage {
        let tested = bytes(coverage.tested_bytes);
        let free = bytes(coverage.free_bytes);
        summary.remark(&format!("memory tested: {tested} of {free} free"))?;
    }
    let telemetry = card.telemetry.as_ref();
    if let Some((heat, power)) =
        telemetry.and_then(|telemetry| telemetry.temperature_c.zip(telemetry.power_w))
    {
        summary.remark(&format!(
            "up to {:.0} C; {:.0} W on average and {:.0} W at most",
            heat.max, power.mean, power.max
        ))?;
    }
    let Some((percent, limit)) = card.heating_power_percent().zip(card.power_limit_w) else {
        summary.skip("the power while heating", "the card gave none");
        return Ok(());
    };
    let heater = telemetry
        .and_then(|telemetry| telemetry.heater.as_deref())
        .unwrap_or("its heater");
    let claim = format!(
        "{heater} held a mean of {percent}% of {limit} W while heating; \
         the goal is {POWER_GOAL_PERCENT}%"
    );
    summary.goal(percent >= POWER_GOAL_PERCENT, &claim)
}

/// Judges whether a test caught all of its planted errors, and reports its speed.
pub fn planted_errors(summary: &mut Summary, test: &TestResult) -> Result<()> {
    let speed = match (test.gb_per_s, test.gflop_per_s) {
        (Some(rate), _) => format!("; {rate:.0} GB/s"),
        (None, Some(rate)) => format!("; {rate:.0} GFLOP/s"),
        (None, None) => String::new(),
    };
    let claim = format!(
        "{:14} caught {} of {} planted errors{speed}",
        test.name, test.planted_caught, test.planted
    );
    summary.judge(
        test.planted > 0 && test.planted_caught == test.planted,
        &claim,
    )
}

/// Compares the speed of each test that has a goal with what the `yardsticks` step measured.
pub fn speeds(summary: &mut Summary, card: &Device, yardsticks: &Value) -> Result<()> {
    for goal in &GOALS {
        speed(summary, card, goal, yardsticks)?;
    }
    Ok(())
}

fn speed(summary: &mut Summary, card: &Device, goal: &Goal, yardsticks: &Value) -> Result<()> {
    let Goal {
        test, yardstick, ..
    } = *goal;
    let what = format!("the speed of {test}");
    let mut results = card.tests.iter();
    let result = results.find(|result| result.role == Role::First && result.name == test);
    let Some(rate) = result.and_then(|result| result.gb_per_s.or(result.gflop_per_s)) else {
        summary.skip(&what, "that test did not run on this card");
        return Ok(());
    };
    let Some(ceiling) = yardsticks[goal.key].as_f64() else {
        let problem = yardsticks["cublas_problem"]
            .as_str()
            .unwrap_or("it gave no figure");
        summary.skip(&what, &format!("{yardstick} was not measured: {problem}"));
        return Ok(());
    };
    let percent = 100.0 * rate / ceiling;
    let claim = format!("{test:14} runs at {percent:.0}% of the {ceiling:.0} of {yardstick}");
    match goal.percent {
        Some(least) => summary.goal(percent >= least, &format!("{claim}; the goal is {least}%")),
        None => summary.remark(&claim),
    }
}
