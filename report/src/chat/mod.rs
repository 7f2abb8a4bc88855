//! The webhook's message about new findings, or about cards that were swapped. Its JSON is a public contract.
//!
//! Slack, Mattermost and Rocket.Chat read `text`, Discord reads `content`, and programs `findings`.

mod teams;

use fleet_diagnosis::{CardChange, Finding};
use fleet_proto::digest::{hex, sha256};
use fleet_proto::text::{count, printable, shorten};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::teams::for_teams;
use crate::wording;

/// Discord takes 2,000 UTF-16 units, and the rest of the message needs some of them.
const MOST_LIST_UNITS: usize = 1700;
const MOST_LINE_CHARACTERS: usize = 250;
const MOST_ENTRIES_AS_JSON: usize = 100;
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

/// The same news always gives the same id, so a receiver can drop a repeated message.
fn message_id(parts: &[&str]) -> String {
    hex(&sha256(parts.join(" ").as_bytes())[..ID_BYTES])
}

/// The lines about one finding or one change, of which the first is its title.
type Entry = Vec<String>;

/// What a body holds besides its text. It has findings or changes, and never both.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Message {
    id: String,
    simulated: bool,
    count: usize,
    findings: Vec<Finding>,
    change_count: usize,
    changes: Vec<CardChange>,
}

impl Message {
    fn headline(&self) -> String {
        let news = match self.change_count {
            0 => count(self.count, "new finding"),
            changes => count(changes, "hardware change"),
        };
        let mark = if self.simulated {
            " on SIMULATED GPUs"
        } else {
            ""
        };
        format!("fleetctl: {news}{mark}")
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        let of_findings = self.findings.iter().map(|finding| {
            vec![
                wording::title(finding),
                format!("  {}", finding.summary),
                format!("  Next: {}", finding.next_step),
            ]
        });
        let of_changes = self.changes.iter().map(|change| {
            vec![
                format!(
                    "{} ({}): {}",
                    change.device, change.pci_address, change.kind
                ),
                format!("  {}", change.text),
            ]
        });
        let safe = |line: &String| shorten(&escape(line), MOST_LINE_CHARACTERS);
        of_findings
            .chain(of_changes)
            .map(move |lines| lines.iter().map(safe).collect())
    }

    /// Counts the entries that follow the first `shown`.
    fn remainder(&self, shown: usize) -> Option<String> {
        let more = (self.count + self.change_count).saturating_sub(shown);
        (more > 0).then(|| format!("and {more} more"))
    }

    fn closing(&self) -> String {
        let advice = match self.change_count {
            0 => "Run `fleetctl report --fleet` for the evidence.",
            _ => "Run `fleetctl history NODE` for the cards that each slot has had.",
        };
        format!("{advice} Message {}.", self.id)
    }

    /// Lists as many entries as fit a message, and counts the rest.
    fn list(&self) -> String {
        let mut list = String::new();
        let mut shown = 0;
        for entry in self.entries() {
            let entry = entry.join("\n") + "\n";
            if list.encode_utf16().count() + entry.encode_utf16().count() > MOST_LIST_UNITS {
                break;
            }
            list += &entry;
            shown += 1;
        }
        list.extend(self.remainder(shown).map(|more| more + "\n"));
        list
    }

    fn body(&self) -> Value {
        let text = format!(
            "{}\n```\n{}```\n{}",
            self.headline(),
            self.list(),
            self.closing()
        );
        let mut body = json!(self);
        body["text"] = json!(text);
        body["content"] = json!(text);
        body["allowed_mentions"] = json!({"parse": []});
        body
    }
}

/// Builds the body that the webhook posts for these findings.
pub fn message(findings: &[Finding], simulated: bool) -> Value {
    let open = findings.iter().filter_map(|finding| finding.open.as_ref());
    let ids: Vec<_> = open.map(|open| open.id.as_str()).collect();
    let message = Message {
        id: message_id(&ids),
        simulated,
        count: findings.len(),
        findings: findings
            .iter()
            .take(MOST_ENTRIES_AS_JSON)
            .cloned()
            .collect(),
        ..Message::default()
    };
    message.body()
}

/// Builds the body that the webhook posts for these changes to nodes' cards.
pub fn message_of_changes(changes: &[CardChange], simulated: bool) -> Value {
    let parts = changes
        .iter()
        .flat_map(|change| [&change.time, &change.device, &change.text]);
    let parts: Vec<_> = parts.map(String::as_str).collect();
    let message = Message {
        id: message_id(&parts),
        simulated,
        change_count: changes.len(),
        changes: changes.iter().take(MOST_ENTRIES_AS_JSON).cloned().collect(),
        ..Message::default()
    };
    message.body()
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
