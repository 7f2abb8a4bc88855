//! Lists the commands and their flags, variables, defaults and values, from the binary's help.

use super::List;
use crate::harness::Machine;

/// Help leaves it out, but `--remote-binary` lets one release start it in another.
const HIDDEN_COMMAND: &str = "temporary-agent";
/// An entry's first line is indented by at most this much, and its other lines by more.
const ENTRY_INDENT: usize = 6;

pub fn list(machine: &Machine) -> List {
    let help = machine.run("-h").stdout;
    let (_, from_commands) = help.split_once("Commands:\n").unwrap();
    let (section, _) = from_commands.split_once("\n\n").unwrap();
    let mut commands = vec![HIDDEN_COMMAND.to_owned()];
    for entry in entries(section) {
        commands.extend(entry.split(' ').next().map(str::to_owned));
    }
    commands.retain(|command| command != "help");

    let mut list = List::new();
    for command in commands {
        let help = machine.run(&format!("{command} -h")).stdout;
        for entry in entries(&help) {
            for fact in facts_of_flag(&entry) {
                list.insert(format!("{command} {fact}"));
            }
        }
    }
    list
}

/// Joins the lines of each indented entry, with single spaces between its words.
fn entries(help: &str) -> Vec<String> {
    let mut entries: Vec<Vec<&str>> = Vec::new();
    for line in help.lines() {
        let indent = line.len() - line.trim_start().len();
        let words = line.split_whitespace();
        match entries.last_mut() {
            Some(entry) if indent > ENTRY_INDENT => entry.extend(words),
            _ if indent > 0 => entries.push(words.collect()),
            _ => {}
        }
    }
    entries.iter().map(|words| words.join(" ")).collect()
}

/// What an entry says under each name of its flag. An entry that is no flag gives nothing.
fn facts_of_flag(entry: &str) -> Vec<String> {
    let words = entry.split(' ').map(|word| word.trim_end_matches(','));
    let mut names: Vec<_> = words.take_while(|word| word.starts_with('-')).collect();
    for label in ["alias", "aliases"] {
        names.extend(bracketed(entry, label));
    }

    let mut details = vec![String::new()];
    for setting in bracketed(entry, "env") {
        details.extend(
            setting
                .split('=')
                .next()
                .map(|variable| format!(" env {variable}")),
        );
    }
    for value in bracketed(entry, "possible values") {
        details.push(format!(" value {value}"));
    }
    // A default of several words, or "never", is a description, which may be reworded.
    if let [default] = bracketed(entry, "default")[..]
        && !default.contains(' ')
        && default != "never"
    {
        details.push(format!(" default {default}"));
    }

    let mut facts = Vec::new();
    for name in names {
        facts.extend(details.iter().map(|detail| format!("{name}{detail}")));
    }
    facts
}

/// The items of `[LABEL: first, second]`.
fn bracketed<'a>(entry: &'a str, label: &str) -> Vec<&'a str> {
    let Some((_, rest)) = entry.split_once(&format!("[{label}: ")) else {
        return Vec::new();
    };
    let (items, _) = rest.split_once(']').unwrap();
    items.split(", ").collect()
}
