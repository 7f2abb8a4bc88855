//! A card's figures in a burn-in, held against its own ceilings.

use anyhow::Result;
use fleet_diagnosis::{Device, Role, TestResult};
use fleet_proto::text::bytes;
use serde_json::Value;

use crate::summary::Summary;

const POWER_GOAL_PERCENT: u32 = 95;

struct Goal {
    test: &'static str,
    yardstick: &'static str,
    /// In what `yardsticks` prints.
    key: &'static str,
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

pub fn load(summary: &mut Summary, card: &Device) -> Result<()> {
    if let Some(coverage) = &card.coverage {
        let tested = bytes(coverage.tested_bytes);
        let free = bytes(coverage.free_bytes);
        summary.remark(&format!("memory tested: {tested} of {free} free"))?;
    }
    let telemetry = card.telemetry.as_ref();
    if let Some((heat, power)) = telemetry.and_then(|all| all.temperature_c.zip(all.power_w)) {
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
        .and_then(|all| all.heater.as_deref())
        .unwrap_or("its heater");
    let claim = format!(
        "{heater} held a mean of {percent}% of {limit} W while heating; the goal is {POWER_GOAL_PERCENT}%"
    );
    summary.goal(percent >= POWER_GOAL_PERCENT, &claim)
}

pub fn planted_errors(summary: &mut Summary, test: &TestResult) -> Result<()> {
    let rate = test
        .gb_per_s
        .map(|rate| (rate, "GB/s"))
        .or(test.gflop_per_s.map(|rate| (rate, "GFLOP/s")));
    let speed = rate
        .map(|(rate, unit)| format!("; {rate:.0} {unit}"))
        .unwrap_or_default();
    let claim = format!(
        "{:14} caught {} of {} planted errors{speed}",
        test.name, test.planted_caught, test.planted
    );
    summary.judge(
        test.planted > 0 && test.planted_caught == test.planted,
        &claim,
    )
}

pub fn speeds(summary: &mut Summary, card: &Device, yardsticks: &Value) -> Result<()> {
    for Goal {
        test,
        yardstick,
        key,
        percent: goal,
    } in GOALS
    {
        let result = card
            .tests
            .iter()
            .find(|it| it.role == Role::First && it.name == test);
        let Some(rate) = result.and_then(|it| it.gb_per_s.or(it.gflop_per_s)) else {
            summary.skip(
                &format!("the speed of {test}"),
                "that test did not run on this card",
            );
            continue;
        };
        let Some(ceiling) = yardsticks[key].as_f64() else {
            let problem = yardsticks["cublas_problem"]
                .as_str()
                .unwrap_or("it gave no figure");
            summary.skip(
                &format!("the speed of {test}"),
                &format!("{yardstick} was not measured: {problem}"),
            );
            continue;
        };
        let percent = 100.0 * rate / ceiling;
        let claim = format!("{test:14} runs at {percent:.0}% of the {ceiling:.0} of {yardstick}");
        match goal {
            Some(goal) => {
                summary.goal(percent >= goal, &format!("{claim}; the goal is {goal}%"))?
            }
            None => summary.remark(&claim)?,
        }
    }
    Ok(())
}
