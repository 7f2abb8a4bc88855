//! Compares a release's JSON with today's. Fields may be added and sentences reworded; nothing else
//! may change.

use serde_json::{Value, json};

use crate::harness::{Machine, Printed};

/// Describes each thing in `then` that `now` has lost or changed.
///
/// A field named in `prose` may say anything, as long as it still says something.
pub fn losses(then: &Value, now: &Value, prose: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    compare("", then, now, prose, &mut found);
    found
}

fn compare(path: &str, then: &Value, now: &Value, prose: &[&str], found: &mut Vec<String>) {
    match (then, now) {
        (Value::Object(old_fields), Value::Object(new_fields)) => {
            for (name, old) in old_fields {
                let path = format!("{path}.{name}");
                match new_fields.get(name) {
                    None => found.push(format!("{path} is gone")),
                    Some(new) if prose.contains(&name.as_str()) => {
                        if says_something(old) && !says_something(new) {
                            found.push(format!("{path} was {old}, and is empty"));
                        }
                    }
                    Some(new) => compare(&path, old, new, prose, found),
                }
            }
        }
        (Value::Array(old_items), Value::Array(new_items))
            if old_items.len() == new_items.len() =>
        {
            for (index, (old, new)) in old_items.iter().zip(new_items).enumerate() {
                compare(&format!("{path}[{index}]"), old, new, prose, found);
            }
        }
        // jq, which made the fixtures, writes 70.0 as 70.
        (Value::Number(old), Value::Number(new)) if old.as_f64() == new.as_f64() => {}
        _ if then == now => {}
        _ => found.push(format!("{path} was {then}, and is {now}")),
    }
}

fn says_something(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        other => !other.is_null(),
    }
}

/// Runs a release's command again, and checks its exit status and its output.
#[track_caller]
pub fn assert_prints_the_same(machine: &Machine, printed: &Printed, prose: &[&str]) {
    let arguments = &printed.arguments;
    let outcome = machine.run(&format!("{arguments} --format json"));
    let lost = losses(&printed.stdout, &outcome.json(), prose);
    assert!(
        lost.is_empty(),
        "fleetctl {arguments}:\n{}",
        lost.join("\n")
    );
    assert_eq!(outcome.status, printed.status, "fleetctl {arguments}");
}

#[test]
fn only_new_fields_and_new_wording_are_let_through() {
    let then = json!({"cards": [{"id": "a", "text": "old"}], "count": 1});
    let lost = |now: Value| losses(&then, &now, &["text"]);

    let grown = json!({"cards": [{"id": "a", "text": "new", "slot": 3}], "count": 1});
    assert!(lost(grown).is_empty());
    assert_eq!(
        lost(json!({"cards": [{"id": "b", "text": ""}]})),
        [
            r#".cards[0].id was "a", and is "b""#,
            r#".cards[0].text was "old", and is empty"#,
            ".count is gone"
        ]
    );
    assert_eq!(lost(json!({"cards": [], "count": "1"})).len(), 2);
}
