//! Writes the manual's page of finding codes from the catalogue.

use anyhow::Result;
use fleet_diagnosis::{Cause, Code, Explanation, Meaning, Meanings, Weight};

const INTRODUCTION: &str = "# Finding codes

A finding's `code` is stable: it never gets a second meaning. Its `action` says what to do in one
word for a script, and its `next_step` says the same for a person. `fleetctl explain CODE` prints
an entry of this page.

Some faults have two codes: one when a test finds the fault, and one when a log shows it. Their
entries name each other. `node-went-silent` is one code in both parts, with an action in each.

`cargo xtask findings` generates this page from the catalogue in `diagnosis/src/codes/`.
";

/// The causes that have a table, in the order of the page.
const CAUSES: [Cause; 5] = [
    Cause::Hardware,
    Cause::Code,
    Cause::Capacity,
    Cause::Environment,
    Cause::Undetermined,
];

/// Writes `docs/findings.md`.
pub fn write() -> Result<()> {
    let path = crate::workspace_root().join("docs/findings.md");
    Ok(std::fs::write(path, page())?)
}

fn page() -> String {
    let mut page = INTRODUCTION.to_owned();
    page += "\n## From burn-ins, experiments and tables\n";
    for cause in CAUSES {
        let codes = Code::ALL.iter().copied();
        let codes = codes.filter(|code| code.is_found_by_tests() && code.cause() == cause);
        page += &table(cause, codes.map(Explanation::of_code));
    }
    page += "\n## From logs\n";
    for cause in CAUSES {
        let meanings = Meanings::built_in().all();
        let meanings =
            meanings.filter(|meaning| can_be_a_finding(meaning) && meaning.cause == cause);
        page += &table(cause, meanings.map(Explanation::of_log_code));
    }
    page
}

/// A remark is only ever a note, unless it becomes serious by its number.
fn can_be_a_finding(meaning: &Meaning) -> bool {
    meaning.role != Weight::Remark || meaning.serious_from.is_some()
}

fn table(cause: Cause, entries: impl Iterator<Item = Explanation>) -> String {
    let mut table = format!("\n### Cause `{cause}`\n\n");
    table += "| Code | What to do | What it means |\n|---|---|---|\n";
    for entry in entries {
        let action = entry.action.unwrap_or_default();
        table += &format!("| `{}` | {action} | {} |\n", entry.code, entry.text);
    }
    table
}

#[test]
fn the_page_is_current() {
    assert!(
        page() == include_str!("../../docs/findings.md"),
        "run `cargo xtask findings`"
    );
}
