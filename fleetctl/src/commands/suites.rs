//! `fleetctl suites`: lists the built-in suites, or checks and prints one suite.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::Format;
use crate::config::suite::Suite;
use crate::output;

/// What `fleetctl suites` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// A built-in suite to print, or a suite file to check [default: list the built-in suites]
    name: Option<String>,
    /// The output's format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

/// Prints one suite if it is named, and otherwise the list.
pub fn run(Arguments { name, format }: Arguments) -> Result<ExitCode> {
    match name {
        Some(name) => {
            let suite = Suite::find(&name)?;
            let text = output::lines(suite.text.lines());
            output::answer(format, &text, &[suite_json(&suite)])?;
        }
        None => {
            let suites = Suite::built_in()?;
            let json: Vec<Value> = suites.iter().map(suite_json).collect();
            output::answer(format, &list(&suites), &json)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn list(suites: &[Suite]) -> String {
    let mut text = String::new();
    for suite in suites {
        text += &format!("{:12}{}\n", suite.spec.suite, suite.description);
    }
    text + "\n`fleetctl suites NAME` prints one. Copy and edit it, and pass it as --suite FILE.\n"
}

fn suite_json(suite: &Suite) -> Value {
    let plans = suite.spec.tests.iter();
    let tests: Vec<Value> = plans
        .map(|plan| json!({"name": plan.test().name(), "rounds": plan.min_rounds}))
        .collect();
    json!({
        "name": suite.spec.suite,
        "description": suite.description,
        "budget_seconds": suite.spec.duration_ms as f64 / 1000.0,
        "tests": tests,
        "network": suite.spec.network.is_some(),
    })
}
