//! The config file. Its keys are the names of flags, and its values become those flags' defaults,
//! so a variable or a flag wins over it.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, ArgAction, Command};
use toml::{Spanned, Value};

use super::text_file;

const DEFAULT_PATH: &str = "/etc/fleetctl/config.toml";
const PATH_VARIABLE: &str = "FLEETCTL_CONFIG";

/// The only keys that `[client]` may have.
const CLIENT_KEYS: [&str; 2] = ["coordinator", "credentials"];

type Section = BTreeMap<Spanned<String>, Value>;

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfigFile {
    coordinator: Section,
    agent: Section,
    client: Section,
}

/// The part of the file that a verb reads.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// `[coordinator]`, where every flag of that verb is a key.
    Coordinator,
    /// `[agent]`, where every flag of that verb is a key.
    Agent,
    /// Those keys of `[client]` and `[agent]` that the verb has flags for. `[agent]` wins.
    ClientAndAgent,
    /// `[client]`.
    Client,
}

impl Part {
    fn read_by(verb: &Command) -> Option<Self> {
        match verb.get_name() {
            "coordinator" => Some(Self::Coordinator),
            "agent" => Some(Self::Agent),
            "health" | "doctor" | "let-go" => Some(Self::ClientAndAgent),
            _ if find_flag(verb, "coordinator").is_some() => Some(Self::Client),
            _ => None,
        }
    }
}

/// Adds `--config` to a verb, if it reads the file.
pub fn with_config_flag(verb: Command) -> Command {
    if Part::read_by(&verb).is_none() {
        return verb;
    }
    let help = format!("A TOML file of defaults for these flags [default: {DEFAULT_PATH}]");
    let flag = Arg::new("config")
        .long("config")
        .env(PATH_VARIABLE)
        .value_name("FILE")
        .help(help)
        .help_heading("Common options");
    verb.arg(flag)
}

/// Gives the verb that `arguments` name the defaults from the config file, if there is one.
pub fn apply(command_line: Command, arguments: &[OsString]) -> Result<Command> {
    let verb = arguments
        .get(1)
        .and_then(|name| command_line.find_subcommand(name));
    if let Some(verb) = verb
        && let Some(part) = Part::read_by(verb)
        && let Some(path) = find_file(arguments)
    {
        let name = verb.get_name().to_owned();
        let configured = with_defaults(verb.clone(), part, &path)
            .with_context(|| format!("cannot use the config file {}", path.display()))?;
        return Ok(command_line.mut_subcommand(name, |_| configured));
    }
    Ok(command_line)
}

/// The file that `--config` or its variable names, or else the default one if it can be read.
fn find_file(arguments: &[OsString]) -> Option<PathBuf> {
    // clap cannot find the flag for us, because it needs the file's defaults before it parses.
    let mut before_job = arguments.iter().take_while(|argument| *argument != "--");
    while let Some(argument) = before_job.next() {
        if argument == "--config" {
            return before_job.next().map(PathBuf::from).or_else(default_file);
        }
        let text = argument.to_str().unwrap_or("");
        if let Some(path) = text.strip_prefix("--config=") {
            return Some(path.into());
        }
    }
    match std::env::var_os(PATH_VARIABLE) {
        Some(path) if !path.is_empty() => Some(path.into()),
        _ => default_file(),
    }
}

fn default_file() -> Option<PathBuf> {
    std::fs::File::open(DEFAULT_PATH).ok()?;
    Some(DEFAULT_PATH.into())
}

fn with_defaults(mut verb: Command, part: Part, path: &Path) -> Result<Command> {
    let text = text_file::read(path)?;
    let file: ConfigFile = text_file::parse_toml(&text)?;
    let section = match part {
        Part::Coordinator => file.coordinator,
        Part::Agent => file.agent,
        Part::Client => file.client,
        Part::ClientAndAgent => {
            let mut both: Section = file.client.into_iter().chain(file.agent).collect();
            both.retain(|key, _| find_flag(&verb, &flag_name(key.get_ref())).is_some());
            both
        }
    };
    for (key, value) in &section {
        let line = text_file::line_at(&text, key.span().start);
        verb = with_default(verb, part, key.get_ref(), value)
            .with_context(|| format!("line {line}"))?;
    }
    Ok(verb)
}

/// Makes `value` the default of the flag that `key` names.
fn with_default(verb: Command, part: Part, key: &str, value: &Value) -> Result<Command> {
    let name = flag_name(key);
    let known: Vec<&str> = if part == Part::Client {
        CLIENT_KEYS.into()
    } else {
        verb.get_arguments().filter_map(Arg::get_long).collect()
    };
    if !known.contains(&name.as_str()) {
        let nearest = text_file::nearest(&name, known);
        bail!("{key:?} is unknown; the nearest is {nearest}");
    }
    let Some(flag) = find_flag(&verb, &name) else {
        return Ok(verb);
    };
    let values = match flag.get_action() {
        ArgAction::Append => flag_values(value),
        _ => vec![flag_values(value).join(",")],
    };
    for value in &values {
        check_value(flag, value).map_err(|why| anyhow!("{name}: {why}"))?;
    }
    let id = flag.get_id().clone();
    Ok(verb.mut_arg(id, |flag| {
        flag.required(false)
            .default_values(values)
            .hide_default_value(true)
    }))
}

/// Tries a value on the flag's own parser.
fn check_value(flag: &Arg, value: &str) -> Result<()> {
    let stand_in = Arg::new("value")
        .long("value")
        .value_parser(flag.get_value_parser().clone())
        .ignore_case(true);
    let parsed = Command::new("")
        .arg(stand_in)
        .try_get_matches_from(["", &format!("--value={value}")]);
    let Err(error) = parsed else {
        return Ok(());
    };
    // clap's own message would repeat the value, which may be a secret.
    match error.source() {
        Some(why) => bail!("{why}"),
        None => bail!("see --help for its values"),
    }
}

/// A TOML value as it would be written after a flag. A table becomes `KEY=VALUE` for each entry.
fn flag_values(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(flag_values).collect(),
        Value::Table(table) => table
            .iter()
            .map(|(key, value)| format!("{key}={}", flag_values(value).concat()))
            .collect(),
        other => vec![other.to_string()],
    }
}

/// A key may have underscores where its flag has hyphens.
fn flag_name(key: &str) -> String {
    key.replace('_', "-")
}

fn find_flag<'a>(verb: &'a Command, name: &str) -> Option<&'a Arg> {
    verb.get_arguments()
        .find(|flag| flag.get_long() == Some(name))
}
