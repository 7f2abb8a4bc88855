//! Writes the table of tests in the manual, from the tests' descriptors.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fleet_proto::{Test, TestCards};

/// The table lies between these two lines. The rest of the page is written by hand.
const START: &str =
    "<!-- `cargo xtask tests` writes this table from stress-kernels/src/catalogue. -->\n";
const END: &str = "<!-- End of the generated table. -->\n";

fn path() -> PathBuf {
    crate::workspace_root().join("docs/tests.md")
}

/// Writes 86 as 8.6.
fn compute_capability(target: u32) -> String {
    format!("{}.{}", target / 10, target % 10)
}

fn runs_on(test: Test) -> String {
    let cards = match test.cards() {
        TestCards::All => "Any card".to_owned(),
        TestCards::TensorCoresFrom(oldest) => {
            format!("Tensor cores, from {}", compute_capability(oldest))
        }
        TestCards::Only(targets) => {
            let list: Vec<String> = targets.iter().copied().map(compute_capability).collect();
            format!("Only {}", list.join(", "))
        }
        TestCards::Pairs => "Two cards".to_owned(),
    };
    if test.applies_to_host() {
        format!("{cards}, and the host")
    } else {
        cards
    }
}

fn table() -> String {
    let mut table = String::from("| Test | What one round does | Runs on |\n|---|---|---|\n");
    for test in Test::all() {
        let summary = stress_kernels::summary(test);
        table += &format!("| `{test}` | {summary} | {} |\n", runs_on(test));
    }
    table
}

/// The page, with its table replaced by the current one.
fn with_current_table(page: &str) -> Result<String> {
    let lacks = |marker| format!("docs/tests.md lacks the line {marker}");
    let (before, rest) = page.split_once(START).with_context(|| lacks(START))?;
    let (_, after) = rest.split_once(END).with_context(|| lacks(END))?;
    Ok(format!("{before}{START}\n{}\n{END}{after}", table()))
}

/// Brings the table in `docs/tests.md` up to date.
pub fn write() -> Result<()> {
    let page = fs::read_to_string(path())?;
    fs::write(path(), with_current_table(&page)?)?;
    Ok(())
}

#[test]
fn the_table_is_current() {
    let page = fs::read_to_string(path()).unwrap();
    assert!(
        with_current_table(&page).unwrap() == page,
        "run `cargo xtask tests`"
    );
}
