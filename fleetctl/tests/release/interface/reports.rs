//! Lists what scripts read of a report: its fields, its finding codes and its exit statuses.

use serde_json::Value;

use super::List;
use crate::harness::{Machine, Release};

/// Each field by its path from the top, with its types and its values. The names of the schema's
/// definitions are left out, since no report holds them.
pub fn fields(machine: &Machine) -> List {
    let schema = machine.run("schema").json();
    let mut list = List::new();
    describe("report", &schema, &schema, &mut list);
    list
}

fn describe(path: &str, part: &Value, schema: &Value, list: &mut List) {
    if let Some(reference) = part["$ref"].as_str() {
        let definition = schema.pointer(reference.trim_start_matches('#')).unwrap();
        describe(path, definition, schema, list);
    }
    for kind in items(&part["type"]) {
        list.insert(format!("{path} is {}", kind.as_str().unwrap()));
    }
    for value in items(&part["enum"]).iter().chain(items(&part["const"])) {
        list.insert(format!("{path} may be {value}"));
    }
    for choice in items(&part["anyOf"]).iter().chain(items(&part["oneOf"])) {
        describe(path, choice, schema, list);
    }
    for element in items(&part["items"]) {
        describe(&format!("{path}[]"), element, schema, list);
    }
    for entry in items(&part["additionalProperties"]) {
        describe(&format!("{path}.*"), entry, schema, list);
    }
    if let Some(properties) = part["properties"].as_object() {
        for (name, property) in properties {
            describe(&format!("{path}.{name}"), property, schema, list);
        }
    }
}

/// A schema's keyword may be missing, or hold one value, or hold several.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(values) => values,
        single => std::slice::from_ref(single),
    }
}

/// Each code with its cause, which decides the exit status.
pub fn finding_codes(machine: &Machine) -> List {
    let explanations = machine.run("explain --format json").json();
    let mut list = List::new();
    for explanation in items(&explanations) {
        let code = explanation["code"].as_str().unwrap();
        let cause = explanation["usual_cause"].as_str().unwrap();
        list.insert(format!("{code} {cause}"));
    }
    list
}

/// The status of a report with each cause, and of each way in which a command can go wrong.
pub fn exit_statuses(machine: &Machine, release: &Release) -> List {
    let mut commands = Vec::from(
        [
            "--version",
            "runs --no-such-flag",
            "report --from no-such-file",
            "epilog --no-such-flag",
            "health --no-such-flag",
            "health --status-file no-such-file --for nagios",
            "health --status-file no-such-file --for npd",
            "health --status-file no-such-file --for slurm",
            "health --status-file no-such-file --for container",
        ]
        .map(str::to_owned),
    );

    let printed = release.printed("sqlite");
    let burn_in = printed
        .iter()
        .find(|printed| printed.arguments == "report 1");
    let mut report = burn_in.unwrap().stdout.clone();
    for cause in [
        "none",
        "hardware",
        "code",
        "capacity",
        "environment",
        "undetermined",
    ] {
        report["cause"] = cause.into();
        let file = format!("cause-{cause}.json");
        machine.write(&file, report.to_string().as_bytes());
        commands.push(format!("report --from {file}"));
    }

    let with_status = |command: &String| format!("{} {command}", machine.run(command).status);
    commands.iter().map(with_status).collect()
}
