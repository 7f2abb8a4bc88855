//! The config file. Its keys are flags' names, and its values become their defaults, so variables and flags win.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches};
use toml::{Spanned, Value};

use crate::cli::{Verb, with_examples};
use crate::toml_file::{self, line_at, nearest};

const DEFAULT_FILE: &str = "/etc/fleetctl/config.toml";
const VARIABLE: &str = "FLEETCTL_CONFIG";
const SERVICES: [&str; 2] = ["coordinator", "agent"];
/// These take from its section the keys that they have.
const BESIDE_THE_AGENT: [&str; 3] = ["health", "doctor", "let-go"];
/// For every other verb that has them.
const CLIENT_KEYS: [&str; 2] = ["coordinator", "credentials"];

type Section = BTreeMap<Spanned<String>, Value>;

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    coordinator: Section,
    agent: Section,
    client: Section,
}

fn words(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(words).collect(),
        Value::Table(table) => table
            .iter()
            .map(|(key, value)| format!("{key}={}", words(value).concat()))
            .collect(),
        other => vec![other.to_string()],
    }
}

/// With `is_flags` any flag of the verb may be a key, and otherwise only a client's.
fn with_defaults(
    mut verb: Command,
    section: &Section,
    is_flags: bool,
    text: &str,
) -> Result<Command> {
    for (key, value) in section {
        let name = key.get_ref().replace('_', "-");
        let line = line_at(text, key.span().start);
        let known: Vec<_> = if is_flags {
            verb.get_arguments().filter_map(Arg::get_long).collect()
        } else {
            CLIENT_KEYS.into()
        };
        if !known.contains(&&*name) {
            bail!(
                "line {line}: {:?} is unknown; the nearest is {}",
                key.get_ref(),
                nearest(&name, known.into_iter())
            );
        }
        let Some(flag) = verb
            .get_arguments()
            .find(|flag| flag.get_long() == Some(&name))
        else {
            continue;
        };
        let values = if matches!(flag.get_action(), ArgAction::Append) {
            words(value)
        } else {
            vec![words(value).join(",")]
        };
        let trial = Arg::new("value")
            .long("value")
            .value_parser(flag.get_value_parser().clone())
            .ignore_case(true);
        for value in &values {
            let arguments = ["", &format!("--value={value}")].map(String::from);
            // clap's own message would repeat the value, which may be a secret.
            Command::new("")
                .arg(trial.clone())
                .try_get_matches_from(arguments)
                .map_err(|error| {
                    let why = std::error::Error::source(&error)
                        .map_or("see --help for its values".into(), |it| it.to_string());
                    anyhow!("line {line}: {name}: {why}")
                })?;
        }
        let id = flag.get_id().clone();
        verb = verb.mut_arg(id, |flag| {
            flag.required(false)
                .default_values(values)
                .hide_default_value(true)
        });
    }
    Ok(verb)
}

fn configured(command: Command, name: &str, path: &Path) -> Result<Command> {
    let Some(verb) = command.find_subcommand(name).cloned() else {
        return Ok(command);
    };
    let text = toml_file::text(path)?;
    let file: File = toml_file::parse(&text)?;
    let own_part = |section: &Section| -> Section {
        let has = |key: &str| {
            verb.get_arguments()
                .any(|flag| flag.get_long() == Some(&key.replace('_', "-")))
        };
        section
            .clone()
            .into_iter()
            .filter(|(key, _)| has(key.get_ref()))
            .collect()
    };
    let (section, is_flags) = match name {
        "coordinator" => (file.coordinator.clone(), true),
        "agent" => (file.agent.clone(), true),
        _ if BESIDE_THE_AGENT.contains(&name) => (
            own_part(&file.client)
                .into_iter()
                .chain(own_part(&file.agent))
                .collect(),
            true,
        ),
        _ => (file.client.clone(), false),
    };
    let verb = with_defaults(verb, &section, is_flags, &text)?;
    Ok(command.mut_subcommand(name, |_| verb))
}

/// It is needed before the arguments can be parsed.
fn given_path(arguments: &[OsString]) -> Option<PathBuf> {
    let mut own = arguments.iter().take_while(|argument| *argument != "--");
    while let Some(argument) = own.next() {
        match argument.to_str().and_then(|it| it.strip_prefix("--config")) {
            Some("") => return own.next().map(Into::into),
            Some(rest) if rest.starts_with('=') => return Some(rest[1..].into()),
            _ => {}
        }
    }
    std::env::var_os(VARIABLE)
        .filter(|path| !path.is_empty())
        .map(Into::into)
}

fn reads_it(verb: &Command) -> bool {
    SERVICES
        .iter()
        .chain(&BESIDE_THE_AGENT)
        .any(|name| *name == verb.get_name())
        || verb.get_arguments().any(|it| it.get_id() == "coordinator")
}

/// The whole command line, before any file is read.
pub fn command() -> Command {
    let help = format!("A TOML file of defaults for these flags [default: {DEFAULT_FILE}]");
    let flag = Arg::new("config")
        .long("config")
        .env(VARIABLE)
        .value_name("FILE")
        .help(help)
        .help_heading("Common options");
    Verb::command().mut_subcommands(|verb| {
        with_examples(if reads_it(&verb) {
            verb.arg(flag.clone())
        } else {
            verb
        })
    })
}

pub fn parse_arguments() -> Result<Verb> {
    let arguments = std::env::args_os().collect::<Vec<_>>();
    let mut command = command();
    let name = arguments
        .get(1)
        .and_then(|it| it.to_str())
        .filter(|name| command.find_subcommand(name).is_some_and(reads_it));
    let path = given_path(&arguments)
        .or_else(|| Some(DEFAULT_FILE.into()).filter(|path| std::fs::File::open(path).is_ok()));
    if let Some((name, path)) = name.zip(path) {
        command = configured(command, name, &path)
            .with_context(|| format!("cannot use the config file {}", path.display()))?;
    }
    Ok(Verb::from_arg_matches(
        &command.try_get_matches_from(&arguments)?,
    )?)
}
