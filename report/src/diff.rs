//! `fleetctl diff`, for a person.

use fleet_diagnosis::{Change, Diff, RunSummary};
use fleet_proto::text::count;

use crate::layout::Style;
use crate::wording::SIMULATED;

const MOST_A_LIST: usize = 50;

fn line(change: &Change, with_verdicts: bool) -> String {
    let verdicts = match (change.before, change.after) {
        _ if !with_verdicts => String::new(),
        (Some(before), Some(after)) if before != after => format!("{before}, now {after}"),
        (_, after) => after.map(|it| it.to_string()).unwrap_or_default(),
    };
    let code = change
        .code
        .as_ref()
        .filter(|_| with_verdicts)
        .map(|code| format!(" ({code}). "));
    format!(
        "{}: {verdicts}{}{}",
        change.id,
        code.unwrap_or_default(),
        change.text
    )
}

pub fn diff_text(diff: &Diff, style: Style) -> String {
    let name = |run: &Option<RunSummary>| {
        run.as_ref()
            .map(|it| format!("run {} ({})", it.id, it.started))
            .unwrap_or_default()
    };
    let mut out = style.bold(&style.paragraph(
        "",
        &format!("From {} to {}", name(&diff.before), name(&diff.after)),
    ));
    out.extend(diff.simulated.then(|| style.paragraph("", SIMULATED)));
    for (title, changes, with_verdicts) in [
        ("Broke", &diff.broke, true),
        ("Slowed", &diff.slowed, false),
        ("Mended", &diff.mended, true),
        ("Still unwell", &diff.still_unwell, true),
        ("Not tested again", &diff.not_retested, true),
        ("Changed", &diff.changed, false),
    ] {
        out.extend(
            (!changes.is_empty())
                .then(|| format!("\n{}\n", style.bold(&format!("{title}: {}", changes.len())))),
        );
        out.extend(
            changes
                .iter()
                .take(MOST_A_LIST)
                .map(|it| style.paragraph("- ", &line(it, with_verdicts))),
        );
        out.extend(
            (changes.len() > MOST_A_LIST)
                .then(|| style.paragraph("- ", "and more, which --format json lists")),
        );
    }
    let left_out = (diff.left_out > 0).then(|| {
        format!(
            " The later run left out {}.",
            count(diff.left_out, "device")
        )
    });
    let counts = format!(
        "{} broke, {} slowed, {} mended",
        diff.broke.len(),
        diff.slowed.len(),
        diff.mended.len()
    );
    let summary = format!(
        "{counts}, {} unchanged.{}",
        diff.unchanged,
        left_out.unwrap_or_default()
    );
    out + "\n" + &style.paragraph("", &summary)
}
