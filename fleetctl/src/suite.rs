//! Suites: those that ship, an operator's own, and `fleetctl suites`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use fleet_proto::{BurnInSpec, Expectations, Test, TestPlan, Thresholds};
use serde::Deserialize;
use serde_json::json;
use toml::{Spanned, Value};

use crate::cli::{self, Format};
use crate::output;
use crate::toml_file::{self, line_at, nearest};

const SHIPPED: [(&str, &str); 4] = [
    ("quick", include_str!("../suites/quick.toml")),
    ("standard", include_str!("../suites/standard.toml")),
    ("soak", include_str!("../suites/soak.toml")),
    ("acceptance", include_str!("../suites/acceptance.toml")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    description: String,
    duration: Spanned<String>,
    /// With none, all but the pulses.
    #[serde(default)]
    tests: Vec<Spanned<String>>,
    #[serde(default)]
    skip: Vec<Spanned<String>>,
    #[serde(default)]
    pulses: bool,
    #[serde(default)]
    rounds: BTreeMap<Spanned<String>, u32>,
    #[serde(default)]
    thresholds: Limits,
    expect: Option<BTreeMap<Spanned<String>, Value>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Limits {
    slower_percent: Option<u32>,
    hotter_c: Option<u32>,
    corrected_errors: Option<u64>,
    pcie_replays: Option<u64>,
    retention_hold: Option<Spanned<String>>,
}

pub struct Suite {
    description: String,
    text: String,
    /// Without its nodes, its devices and its seed.
    spec: BurnInSpec,
    rounds: BTreeMap<Test, u32>,
}

fn expectations(text: &str, table: &BTreeMap<Spanned<String>, Value>) -> Result<Expectations> {
    let mut expect = Expectations::default();
    let known = fleet_diagnosis::expectation_names();
    for (key, value) in table {
        let line = line_at(text, key.span().start);
        let name = key.get_ref();
        match (known.clone().find(|it| it.0 == name), value) {
            (None, Value::Boolean(on)) if name == "majority" => expect.majority = *on,
            (Some((_, false)), Value::String(words)) => {
                drop(expect.stated.insert(name.clone(), words.clone()))
            }
            (Some((_, false)), Value::Boolean(_))
            | (Some(_), Value::Integer(_))
            | (Some((_, true)), Value::Float(_)) => {
                expect.stated.insert(name.clone(), value.to_string());
            }
            (None, _) if name != "majority" => {
                anyhow::bail!(
                    "line {line}: {name:?} is unknown; the nearest is {}",
                    nearest(name, known.map(|it| it.0).chain(["majority"]))
                )
            }
            _ => anyhow::bail!(
                "line {line}: {name} cannot be {value}; `fleetctl suites acceptance` shows its form"
            ),
        }
    }
    Ok(expect)
}

impl Suite {
    /// One that ships, or a file.
    pub fn find(name: &str) -> Result<Self> {
        if let Some((name, text)) = SHIPPED
            .into_iter()
            .find(|it| it.0.eq_ignore_ascii_case(name))
        {
            return Self::parse(name, text, false);
        }
        let path = Path::new(name);
        let names = SHIPPED.map(|it| it.0);
        ensure!(
            path.exists(),
            "{name} is no file and no suite; the nearest of {} is {}",
            names.join(", "),
            nearest(name, names.into_iter())
        );
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let stem = Some(&*stem)
            .filter(|stem| fleet_proto::ids::check_node_name(stem).is_ok())
            .unwrap_or("own");
        toml_file::text(path)
            .and_then(|text| Self::parse(stem, &text, true))
            .with_context(|| format!("cannot use the suite {name}"))
    }

    fn parse(name: &str, text: &str, own_suite: bool) -> Result<Self> {
        let file: File = toml_file::parse(text)?;
        let line = |word: &Spanned<String>| line_at(text, word.span().start);
        let test = |word: &Spanned<String>| {
            let nearest = nearest(word.get_ref(), Test::all().map(Test::name));
            word.get_ref().parse::<Test>().map_err(|_| {
                anyhow!(
                    "line {}: {:?} is no test; the nearest is {nearest}",
                    line(word),
                    word.get_ref()
                )
            })
        };
        let ms = |word: &Spanned<String>| {
            cli::duration(word.get_ref())
                .map(cli::milliseconds)
                .map_err(|why| anyhow!("line {}: {why}", line(word)))
        };
        let [only, skipped] = [&file.tests, &file.skip]
            .map(|words| words.iter().map(test).collect::<Result<Vec<_>>>());
        let only = only?;
        let skipped = skipped?;
        let usual = Thresholds::USUAL;
        let thresholds = Thresholds {
            slower_percent: file
                .thresholds
                .slower_percent
                .unwrap_or(usual.slower_percent),
            hotter_c: file.thresholds.hotter_c.unwrap_or(usual.hotter_c),
            corrected_errors: file
                .thresholds
                .corrected_errors
                .unwrap_or(usual.corrected_errors),
            pcie_replays: file.thresholds.pcie_replays.unwrap_or(usual.pcie_replays),
            hold_ms: file
                .thresholds
                .retention_hold
                .as_ref()
                .map_or(Ok(usual.hold_ms), ms)?,
            // A figure that the suite states is a total for the whole test.
            corrected_errors_by_rate: file.thresholds.corrected_errors.is_none(),
            pcie_replays_by_rate: file.thresholds.pcie_replays.is_none(),
        };
        let spec = BurnInSpec {
            suite: name.into(),
            own_suite,
            duration_ms: ms(&file.duration)?,
            thresholds: Some(thresholds),
            expect: file
                .expect
                .as_ref()
                .map(|table| expectations(text, table))
                .transpose()?,
            ..BurnInSpec::default()
        };
        let rounds = file
            .rounds
            .iter()
            .map(|(word, &rounds)| Ok((test(word)?, rounds)))
            .collect::<Result<_>>()?;
        let mut suite = Self {
            description: file.description.clone(),
            text: text.into(),
            spec,
            rounds,
        };
        // Pulses can trip a weak supply, so a suite has to ask for them.
        let is_implied = |test| {
            if test == Test::Pulse {
                file.pulses
            } else {
                only.is_empty()
            }
        };
        suite.spec.tests = suite
            .plans(|test| (is_implied(test) || only.contains(&test)) && !skipped.contains(&test));
        Ok(suite)
    }

    fn plans(&self, wanted: impl Fn(Test) -> bool) -> Vec<TestPlan> {
        let plan = |test: Test| TestPlan {
            test: test.into(),
            min_rounds: self.rounds.get(&test).copied().unwrap_or(1),
            first_round: 0,
        };
        Test::all().filter(|&test| wanted(test)).map(plan).collect()
    }

    /// With its own tests, or `only` those if any are named.
    pub fn spec(&self, only: &[Test]) -> BurnInSpec {
        let tests = if only.is_empty() {
            self.spec.tests.clone()
        } else {
            self.plans(|test| only.contains(&test))
        };
        BurnInSpec {
            tests,
            ..self.spec.clone()
        }
    }
}

/// With a name, that suite's file. Otherwise a line for each that ships.
pub fn show(name: Option<&str>, format: Format) -> Result<u8> {
    let suites = name
        .map_or(SHIPPED.map(|it| it.0).to_vec(), |name| vec![name])
        .into_iter()
        .map(Suite::find)
        .collect::<Result<Vec<_>>>()?;
    let describe = |Suite {
                        spec, description, ..
                    }: &Suite| {
        let tests: Vec<_> = spec
            .tests
            .iter()
            .map(|plan| json!({"name": plan.test().name(), "rounds": plan.min_rounds}))
            .collect();
        json!({"name": spec.suite, "description": description, "budget_seconds": spec.duration_ms as f64 / 1000.0, "tests": tests})
    };
    output::print(&match (format, name) {
        (Format::Json, _) => fleet_report::json(&suites.iter().map(describe).collect::<Vec<_>>())?,
        (Format::Text, Some(_)) => suites[0]
            .text
            .lines()
            .map(|line| fleet_proto::text::printable(line) + "\n")
            .collect(),
        (Format::Text, None) => {
            suites
                .iter()
                .map(|it| format!("{:12}{}\n", it.spec.suite, it.description))
                .collect::<String>()
                + "\n`fleetctl suites NAME` prints one, to copy and pass as --suite FILE.\n"
        }
    })?;
    Ok(0)
}
