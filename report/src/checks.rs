//! The results of `fleetctl doctor`. Their JSON is a public contract.

use serde::Serialize;

use crate::layout::Style;

/// How one check turned out.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    /// Nothing needs doing.
    Ok,
    /// Tests can run, but they will detect less.
    Warning,
    /// Something has to be fixed first.
    Problem,
}

/// One thing that `fleetctl doctor` looked at.
#[derive(Serialize)]
pub struct Check {
    /// What was checked, in a word or two.
    pub name: &'static str,
    /// How the check turned out.
    pub status: Grade,
    /// What was found.
    pub detail: String,
    /// What the user can do about it, if anything needs doing.
    pub remedy: Option<String>,
}

/// Lists the checks for a terminal, each with its remedy below it.
pub fn checks_text(checks: &[Check], style: Style) -> String {
    let mut out = String::new();
    for check in checks {
        let lead = match check.status {
            Grade::Ok => "ok       ",
            Grade::Warning => "warning  ",
            Grade::Problem => "PROBLEM  ",
        };
        out += &style.paragraph(lead, &format!("{}: {}", check.name, check.detail));
        if let Some(remedy) = &check.remedy {
            out += &style.paragraph(&" ".repeat(lead.len()), remedy);
        }
    }
    out
}
