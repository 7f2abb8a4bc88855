//! Suites, which say which tests a burn-in runs, for how long, and what it expects. Some are built
//! in, and an operator can write others in the same TOML form.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use fleet_proto::{BurnInSpec, Expectations, NetworkSpec, Test, TestPlan, Thresholds, ids};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::suite_network::{self, Devices, NetworkTable, USUAL_DEVICES};
use super::text_file::{self, nearest};
use crate::cli::parse;

/// The name and the text of each built-in suite.
const BUILT_IN: [(&str, &str); 5] = [
    ("quick", include_str!("../../suites/quick.toml")),
    ("standard", include_str!("../../suites/standard.toml")),
    ("soak", include_str!("../../suites/soak.toml")),
    ("acceptance", include_str!("../../suites/acceptance.toml")),
    ("cluster", include_str!("../../suites/cluster.toml")),
];

/// The name of an operator's suite whose file name is not fit to be shown in reports.
const FALLBACK_NAME: &str = "own";

/// The key of `[expect]` that holds every node to what most nodes have.
const MAJORITY_KEY: &str = "majority";

/// A string of the file, which knows its place so that an error can give the line.
type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SuiteFile {
    #[serde(default)]
    description: String,
    duration: Text,
    /// If it is empty, every test but the pulses runs.
    #[serde(default)]
    tests: Vec<Text>,
    #[serde(default)]
    skip: Vec<Text>,
    #[serde(default)]
    pulses: bool,
    #[serde(default)]
    rounds: BTreeMap<Text, u32>,
    #[serde(default)]
    thresholds: ThresholdsTable,
    expect: Option<BTreeMap<Text, Value>>,
    /// If it is empty, the GPUs and the host are tested.
    #[serde(default)]
    devices: Vec<Devices>,
    #[serde(default)]
    network: NetworkTable,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ThresholdsTable {
    slower_percent: Option<u32>,
    hotter_c: Option<u32>,
    corrected_errors: Option<u64>,
    pcie_replays: Option<u64>,
    retention_hold: Option<Text>,
}

/// A suite that has been read and checked.
pub struct Suite {
    /// One line that says what it is for.
    pub description: String,
    /// Its file, as it was written.
    pub text: String,
    /// The burn-in that it describes, without nodes or a seed.
    pub spec: BurnInSpec,
    /// How it tests the network, if it or `--devices` asks for that.
    pub network: NetworkSpec,
    /// The fewest rounds of each test that needs more than one.
    rounds: BTreeMap<Test, u32>,
}

impl Suite {
    /// Every built-in suite.
    pub fn built_in() -> Result<Vec<Self>> {
        BUILT_IN
            .into_iter()
            .map(|(name, text)| Self::parse(name, text))
            .collect()
    }

    /// The built-in suite of this name, or else the suite in the file at this path.
    pub fn find(name_or_path: &str) -> Result<Self> {
        for (name, text) in BUILT_IN {
            if name.eq_ignore_ascii_case(name_or_path) {
                return Self::parse(name, text);
            }
        }
        let path = Path::new(name_or_path);
        if !path.exists() {
            let names = BUILT_IN.map(|(name, _)| name);
            bail!(
                "{name_or_path} is neither a file nor a built-in suite; the nearest of {} is {}",
                names.join(", "),
                nearest(name_or_path, names)
            );
        }
        Self::read(path).with_context(|| format!("cannot use the suite {name_or_path}"))
    }

    /// The suite's burn-in. If `only` names any tests, they replace the suite's own.
    pub fn spec_with_tests(&self, only: &[Test]) -> BurnInSpec {
        let mut spec = self.spec.clone();
        if !only.is_empty() {
            spec.tests = self.plans(|test| only.contains(&test));
        }
        spec
    }

    fn read(path: &Path) -> Result<Self> {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = match ids::check_node_name(&stem) {
            Ok(()) => &stem,
            Err(_) => FALLBACK_NAME,
        };
        let mut suite = Self::parse(name, &text_file::read(path)?)?;
        suite.spec.own_suite = true;
        Ok(suite)
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let file: SuiteFile = text_file::parse_toml(text)?;
        let parser = ValueParser { file_text: text };
        let listed = parser.tests(&file.tests)?;
        let skipped = parser.tests(&file.skip)?;
        let mut spec = BurnInSpec {
            suite: name.into(),
            thresholds: Some(parser.thresholds(&file.thresholds)?),
            duration_ms: parser.milliseconds(&file.duration)?,
            ..BurnInSpec::default()
        };
        if let Some(table) = &file.expect {
            spec.expect = Some(parser.expectations(table)?);
        }
        let network = file.network.settings()?;
        let devices = match &file.devices[..] {
            [] => &USUAL_DEVICES[..],
            listed => listed,
        };
        suite_network::choose_devices(&mut spec, devices, &network);
        let mut rounds = BTreeMap::new();
        for (test, &count) in &file.rounds {
            rounds.insert(parser.test(test)?, count);
        }
        let mut suite = Self {
            description: file.description,
            text: text.into(),
            spec,
            network,
            rounds,
        };
        suite.spec.tests = suite.plans(|test| {
            // Pulses can trip a weak power supply, so a suite has to ask for them.
            let is_implied = if test == Test::Pulse {
                file.pulses
            } else {
                listed.is_empty()
            };
            (is_implied || listed.contains(&test)) && !skipped.contains(&test)
        });
        Ok(suite)
    }

    fn plans(&self, is_wanted: impl Fn(Test) -> bool) -> Vec<TestPlan> {
        Test::all()
            .filter(|&test| is_wanted(test))
            .map(|test| TestPlan {
                test: test.into(),
                min_rounds: self.rounds.get(&test).copied().unwrap_or(1),
                first_round: 0,
            })
            .collect()
    }
}

/// Interprets the values of one suite file, and gives the line of any that is wrong.
struct ValueParser<'a> {
    file_text: &'a str,
}

impl ValueParser<'_> {
    fn line_of(&self, text: &Text) -> usize {
        text_file::line_at(self.file_text, text.span().start)
    }

    fn test(&self, text: &Text) -> Result<Test> {
        let name = text.get_ref();
        name.parse().map_err(|_| {
            let nearest = nearest(name, Test::all().map(Test::name));
            let line = self.line_of(text);
            anyhow!("line {line}: {name:?} is no test; the nearest is {nearest}")
        })
    }

    fn tests(&self, names: &[Text]) -> Result<Vec<Test>> {
        names.iter().map(|name| self.test(name)).collect()
    }

    fn milliseconds(&self, text: &Text) -> Result<u64> {
        let duration = parse::duration(text.get_ref())
            .with_context(|| format!("line {}", self.line_of(text)))?;
        Ok(parse::milliseconds(duration))
    }

    fn thresholds(&self, table: &ThresholdsTable) -> Result<Thresholds> {
        let usual = Thresholds::USUAL;
        let hold_ms = match &table.retention_hold {
            Some(hold) => self.milliseconds(hold)?,
            None => usual.hold_ms,
        };
        Ok(Thresholds {
            slower_percent: table.slower_percent.unwrap_or(usual.slower_percent),
            hotter_c: table.hotter_c.unwrap_or(usual.hotter_c),
            corrected_errors: table.corrected_errors.unwrap_or(usual.corrected_errors),
            pcie_replays: table.pcie_replays.unwrap_or(usual.pcie_replays),
            hold_ms,
            // A figure that the suite states is a total for the whole test.
            corrected_errors_by_rate: table.corrected_errors.is_none(),
            pcie_replays_by_rate: table.pcie_replays.is_none(),
        })
    }

    fn expectations(&self, table: &BTreeMap<Text, Value>) -> Result<Expectations> {
        let mut expectations = Expectations::default();
        for (key, value) in table {
            add_expectation(&mut expectations, key.get_ref(), value)
                .with_context(|| format!("line {}", self.line_of(key)))?;
        }
        Ok(expectations)
    }
}

/// Adds one entry of `[expect]`, if its name is known and its value has the right type.
fn add_expectation(expectations: &mut Expectations, name: &str, value: &Value) -> Result<()> {
    let wrong_type =
        || anyhow!("{name} cannot be {value}; `fleetctl suites acceptance` shows its form");
    if name == MAJORITY_KEY {
        expectations.majority = value.as_bool().ok_or_else(wrong_type)?;
        return Ok(());
    }
    let known = fleet_diagnosis::expectation_names();
    let Some((_, is_number)) = known.clone().find(|&(other, _)| other == name) else {
        let names = known.map(|(other, _)| other).chain([MAJORITY_KEY]);
        bail!(text_file::unknown_name(name, names));
    };
    let stated = match value {
        Value::Integer(_) => value.to_string(),
        Value::Float(_) if is_number => value.to_string(),
        Value::Boolean(_) if !is_number => value.to_string(),
        Value::String(text) if !is_number => text.clone(),
        _ => return Err(wrong_type()),
    };
    expectations.stated.insert(name.into(), stated);
    Ok(())
}
