//! The same message as an Adaptive Card, which is what the Workflows hook of Microsoft Teams takes.

use serde_json::{Value, json};

use super::{Entry, Message};

/// Teams takes 28 KB. This leaves room for the rest of the card, even if that is counted in UTF-16.
const MOST_ENTRY_BYTES: usize = 12_000;

/// A paragraph of plain text. A `TextBlock` would read Markdown, and a `TextRun` does not. Both
/// would fill in `{{DATE(...)}}`, so the braces are kept apart.
fn paragraph(text: &str, is_heading: bool) -> Value {
    let run = json!({
        "type": "TextRun",
        "text": text.trim().replace('{', "{\u{200b}"),
        "weight": if is_heading { "bolder" } else { "default" },
    });
    json!({
        "type": "RichTextBlock",
        "spacing": if is_heading { "medium" } else { "small" },
        "inlines": [run],
    })
}

fn paragraphs(entry: &Entry) -> Vec<Value> {
    let lines = entry.iter().enumerate();
    lines
        .map(|(number, line)| paragraph(line, number == 0))
        .collect()
}

/// Turns a body that [`super::message`] or [`super::message_of_changes`] built into one for Teams.
pub fn for_teams(body: &Value) -> serde_json::Result<Value> {
    let message: Message = serde_json::from_value(body.clone())?;
    let mut blocks = vec![paragraph(&message.headline(), true)];
    let mut bytes = 0;
    let mut shown = 0;
    for entry in message.entries() {
        let paragraphs = paragraphs(&entry);
        bytes += serde_json::to_string(&paragraphs)?.len();
        if bytes > MOST_ENTRY_BYTES {
            break;
        }
        blocks.extend(paragraphs);
        shown += 1;
    }
    blocks.extend(message.remainder(shown).map(|more| paragraph(&more, true)));
    blocks.push(paragraph(&message.closing().replace('`', "\""), false));

    let card = json!({
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": blocks,
    });
    let attachment = json!({
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": null,
        "content": card,
    });
    Ok(json!({"type": "message", "attachments": [attachment]}))
}

#[cfg(test)]
mod tests {
    use fleet_diagnosis::Finding;

    use super::*;
    use crate::chat::message;
    use crate::fixture;

    #[test]
    fn a_storm_of_hostile_findings_is_a_small_card_of_plain_text() {
        for hostile in [
            "[a](http://b) <at>all</at> {{DATE(2030-01-01T00:00:00Z)}}",
            "\u{1f525}\"{",
            "a",
        ] {
            let hostile = hostile.repeat(if hostile == "a" { 1 } else { 300 });
            let mut finding: Finding = serde_json::from_value(fixture::finding(&hostile)).unwrap();
            finding.summary = hostile.clone();
            finding.next_step = hostile;

            let body = for_teams(&message(&vec![finding; 500], true)).unwrap();
            assert!(2 * body.to_string().len() < 28_000);
            let blocks = body["attachments"][0]["content"]["body"]
                .as_array()
                .unwrap();
            let mut texts = Vec::new();
            for block in blocks {
                assert_eq!(block["type"], "RichTextBlock");
                texts.push(block["inlines"][0]["text"].as_str().unwrap());
            }
            assert_eq!(texts[0], "fleetctl: 500 new findings on SIMULATED GPUs");
            let shown = (texts.len() - 3) / 3;
            assert!(shown > 0 && texts.contains(&&*format!("and {} more", 500 - shown)));
            assert!(!texts.concat().contains("{{") && !texts.concat().contains("<at>"));
        }
    }
}
