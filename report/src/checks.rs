//! What `fleetctl doctor` found. Its JSON is a public contract.

use serde::Serialize;

use crate::layout::Style;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    /// Tests run, and see less.
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Grade,
    pub detail: String,
    pub remedy: Option<String>,
}

pub fn checks_text(checks: &[Check], style: Style) -> String {
    let one = |check: &Check| {
        let lead = match check.status {
            Grade::Ok => "ok       ",
            Grade::Warning => "warning  ",
            Grade::Problem => "PROBLEM  ",
        };
        let remedy = check
            .remedy
            .iter()
            .map(|remedy| style.paragraph(&" ".repeat(lead.len()), remedy));
        style.paragraph(lead, &format!("{}: {}", check.name, check.detail))
            + &remedy.collect::<String>()
    };
    checks.iter().map(one).collect()
}
