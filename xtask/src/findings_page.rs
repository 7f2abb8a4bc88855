//! Writes the manual's page of finding codes from the rules.

use anyhow::Result;
use fleet_diagnosis::{Meanings, Weight, finding_codes};

const INTRODUCTION: &str = "# Finding codes

A finding's `code` is stable: it never gets a second meaning. `action` is one word for a script, and the finding's
`next_step` says the same for a person. `fleetctl explain CODE` prints an entry. This page is made from the rules, by
`cargo xtask findings`.
";

fn page() -> String {
    let meanings = Meanings::built_in();
    let is_remark = |code: &str| {
        meanings
            .get(code)
            .is_some_and(|it| it.role == Weight::Remark && it.serious_from.is_none())
    };
    let mut page = INTRODUCTION.to_owned();
    for (title, of_logs) in [
        ("From burn-ins, experiments and tables", false),
        ("From logs", true),
    ] {
        page += &format!("\n## {title}\n");
        for cause in [
            "hardware",
            "code",
            "capacity",
            "environment",
            "undetermined",
        ] {
            page += &format!(
                "\n### Cause `{cause}`\n\n| Code | What to do | What it means |\n|---|---|---|\n"
            );
            let own = finding_codes(meanings).into_iter().filter(|it| {
                it.usual_cause == cause && meanings.get(&it.code).is_some() == of_logs
            });
            page.extend(own.filter(|it| !is_remark(&it.code)).map(|it| {
                format!(
                    "| `{}` | {} | {} |\n",
                    it.code,
                    it.action.unwrap_or_default(),
                    it.text
                )
            }));
        }
    }
    page
}

pub fn write() -> Result<()> {
    Ok(std::fs::write(
        crate::workspace_root().join("docs/findings.md"),
        page(),
    )?)
}

#[test]
fn the_page_is_current() {
    assert!(
        page() == include_str!("../../docs/findings.md"),
        "run `cargo xtask findings`"
    );
}
