//! The webhook's message. Slack, Mattermost and Rocket.Chat read `text`, Discord `content`, and programs `findings`.

use fleet_diagnosis::Finding;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::text::{count, printable, shorten};
use serde_json::{Value, json};

use crate::wording;

/// Discord takes 2,000.
const MOST_CHARACTERS: usize = 1700;
const MOST_FINDINGS: usize = 100;

/// Inside a block of code, no chat tool reads markup. Slack still reads `<...>`, and some read mentions.
fn inert(text: &str) -> String {
    printable(text)
        .replace('`', "'")
        .replace('<', "‹")
        .replace('>', "›")
        .replace('@', "@\u{200b}")
}

pub fn message(findings: &[Finding], simulated: bool) -> Value {
    let ids: Vec<_> = findings
        .iter()
        .filter_map(|it| Some(&*it.open.as_ref()?.id))
        .collect();
    let id = hex(&sha256(ids.join(" ").as_bytes())[..8]);
    let mut lines = String::new();
    let mut shown = 0;
    for finding in findings {
        let parts = [
            wording::title(finding),
            format!("  {}", finding.summary),
            format!("  Next: {}", finding.next_step),
        ];
        let entry: String = parts
            .iter()
            .map(|part| shorten(&inert(part), 250) + "\n")
            .collect();
        if (lines.clone() + &entry).encode_utf16().count() > MOST_CHARACTERS {
            break;
        }
        lines = lines + &entry;
        shown = shown + 1;
    }
    lines
        .extend((shown < findings.len()).then(|| format!("and {} more\n", findings.len() - shown)));
    let mark = if simulated { " on SIMULATED GPUs" } else { "" };
    let text = format!(
        "fleetctl: {}{mark}\n```\n{lines}```\n`fleetctl report --latest` has the evidence. Message {id}.",
        count(findings.len(), "new finding")
    );
    json!({
        "id": id, "text": text, "content": text, "allowed_mentions": {"parse": []}, "simulated": simulated,
        "count": findings.len(), "findings": findings[..findings.len().min(MOST_FINDINGS)],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_hostile_findings_is_one_short_message_that_calls_no_one() {
        let text = "``` <!channel> @everyone\n".repeat(50);
        let finding = json!({"code": "c", "cause": "hardware", "confidence": "likely", "follows": [], "confounded_with": [], "devices": [text],
                             "nodes": [], "jobs": [], "summary": text, "evidence": [], "action": "replace", "next_step": text});
        let message = message(&vec![serde_json::from_value(finding).unwrap(); 500], true);
        let said = message["text"].as_str().unwrap();
        assert!(
            said.encode_utf16().count() <= 2000
                && said.contains("500 new findings on SIMULATED")
                && said.contains("and 498 more")
        );
        assert_eq!(
            ["```", "<!", "@e"].map(|mark| said.matches(mark).count()),
            [2, 0, 0]
        );
    }
}
