//! The webhook's message about new findings. Its JSON is a public contract.
//!
//! Slack, Mattermost and Rocket.Chat read `text`, Discord reads `content`, and programs `findings`.

use fleet_diagnosis::Finding;
use fleet_proto::digest::{hex, sha256};
use fleet_proto::text::{count, printable, shorten};
use serde_json::{Value, json};

use crate::wording;

/// Discord takes 2,000 UTF-16 units, and the rest of the message needs some of them.
const MOST_LIST_UNITS: usize = 1700;
const MOST_LINE_CHARACTERS: usize = 250;
const MOST_FINDINGS_AS_JSON: usize = 100;
const ID_BYTES: usize = 8;

/// Makes text safe inside a block of code. No chat tool reads markup there, but a backtick could
/// end the block, Slack still reads `<...>`, and some tools still read mentions.
fn escape(text: &str) -> String {
    printable(text)
        .replace('`', "'")
        .replace('<', "‹")
        .replace('>', "›")
        .replace('@', "@\u{200b}")
}

/// The same findings always give the same id, so a receiver can drop a repeated message.
fn message_id(findings: &[Finding]) -> String {
    let finding_ids: Vec<&str> = findings
        .iter()
        .filter_map(|finding| Some(&*finding.open.as_ref()?.id))
        .collect();
    hex(&sha256(finding_ids.join(" ").as_bytes())[..ID_BYTES])
}

fn entry(finding: &Finding) -> String {
    let lines = [
        wording::title(finding),
        format!("  {}", finding.summary),
        format!("  Next: {}", finding.next_step),
    ];
    lines
        .map(|line| shorten(&escape(&line), MOST_LINE_CHARACTERS) + "\n")
        .concat()
}

/// Lists as many findings as fit a message, and counts the rest.
fn list(findings: &[Finding]) -> String {
    let mut list = String::new();
    for (shown, finding) in findings.iter().enumerate() {
        let entry = entry(finding);
        if list.encode_utf16().count() + entry.encode_utf16().count() > MOST_LIST_UNITS {
            return format!("{list}and {} more\n", findings.len() - shown);
        }
        list += &entry;
    }
    list
}

/// Builds the body that the webhook posts for these findings.
pub fn message(findings: &[Finding], simulated: bool) -> Value {
    let id = message_id(findings);
    let headline = count(findings.len(), "new finding");
    let mark = if simulated { " on SIMULATED GPUs" } else { "" };
    let list = list(findings);
    let text = format!(
        "fleetctl: {headline}{mark}\n```\n{list}```\n\
         Run `fleetctl report --fleet` for the evidence. Message {id}."
    );
    json!({
        "id": id,
        "text": text,
        "content": text,
        "allowed_mentions": {"parse": []},
        "simulated": simulated,
        "count": findings.len(),
        "findings": findings[..findings.len().min(MOST_FINDINGS_AS_JSON)],
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture;

    #[test]
    fn a_storm_of_hostile_findings_is_one_short_message_that_calls_no_one() {
        let hostile = "``` <!channel> @everyone\n".repeat(50);
        let mut finding: Finding = serde_json::from_value(fixture::finding(&hostile)).unwrap();
        finding.summary = hostile.clone();
        finding.next_step = hostile;

        let message = message(&vec![finding; 500], true);
        let text = message["text"].as_str().unwrap();
        assert!(text.encode_utf16().count() <= 2000);
        assert!(text.contains("500 new findings on SIMULATED"), "{text}");
        assert!(text.contains("and 498 more"), "{text}");
        assert_eq!(text.matches("```").count(), 2);
        assert!(!text.contains("<!") && !text.contains("@e"), "{text}");
    }
}
