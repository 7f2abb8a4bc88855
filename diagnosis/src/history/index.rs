//! Finds cards, and the faults that are on record against them, among the events of all cards.

use std::collections::BTreeMap;

use fleet_proto::card_event::Kind;
use fleet_proto::{CardEvent, ids};

use crate::{Cause, Code, Confidence, Finding, Property, timestamp};

/// A finding quotes this many of each card's last passes and faults.
const EVENTS_CITED: usize = 3;

/// The events of all cards, by card.
pub struct CardHistories<'a> {
    by_uuid: BTreeMap<&'a str, Vec<&'a CardEvent>>,
    /// The UUID of the card that has each device id now.
    occupants: BTreeMap<&'a str, &'a str>,
}

impl<'a> CardHistories<'a> {
    /// Indexes events, which must be oldest first. Those of ports are left out.
    pub fn new(events: &'a [CardEvent]) -> Self {
        let mut by_uuid = BTreeMap::<_, Vec<_>>::new();
        let mut last_seen_as = BTreeMap::new();
        let mut occupants = BTreeMap::new();
        for event in events.iter().filter(|event| event.port.is_none()) {
            by_uuid.entry(event.uuid.as_str()).or_default().push(event);
            if event.kind() == Kind::Seen {
                last_seen_as.insert(event.uuid.as_str(), event.device.as_str());
                occupants.insert(event.device.as_str(), event.uuid.as_str());
            }
        }
        // A card that has been seen elsewhere since has left its old place empty.
        occupants.retain(|device, uuid| last_seen_as.get(uuid) == Some(device));
        Self { by_uuid, occupants }
    }

    /// The UUIDs of the cards that fit a UUID or its start, a serial, or a device id.
    pub fn find(&self, name: &str) -> Vec<&'a str> {
        let uuid_start = format!("gpu-{}", name.to_lowercase().trim_start_matches("gpu-"));
        let occupant = self.occupants.get(name);
        let mut found = Vec::new();
        for (uuid, events) in &self.by_uuid {
            let mut descriptions = events.iter().filter_map(|event| event.gpu.as_ref());
            let has_serial = !name.is_empty() && descriptions.any(|gpu| gpu.serial == name);
            if has_serial || uuid.to_lowercase().starts_with(&uuid_start) || occupant == Some(uuid)
            {
                found.push(*uuid);
            }
        }
        found
    }

    /// The passes and the faults of the card that has this id now, newest first.
    fn verdicts(&self, device: &str) -> impl Iterator<Item = &'a CardEvent> {
        let occupant = self.occupants.get(device);
        let events = occupant.and_then(|uuid| self.by_uuid.get(uuid));
        let newest_first = events.into_iter().flatten().rev().copied();
        newest_first.filter(|event| matches!(event.kind(), Kind::Passed | Kind::Fault))
    }

    /// The fault of a card that has not passed since.
    fn open_fault(&self, device: &str) -> Option<&'a CardEvent> {
        let last = self.verdicts(device).next()?;
        (last.kind() == Kind::Fault).then_some(last)
    }

    /// The cards in service whose last verdict was a fault, by device id.
    pub fn open_faults(&self) -> BTreeMap<&'a str, &'a CardEvent> {
        let with_fault = |&device: &&'a str| Some((device, self.open_fault(device)?));
        self.occupants.keys().filter_map(with_fault).collect()
    }

    /// Adds what is on record of the cards that a finding blames. An open fault confirms it.
    pub fn backing(&self, mut finding: Finding) -> Finding {
        if finding.cause != Cause::Hardware {
            return finding;
        }
        let mut is_confirmed = false;
        let mut lines = Vec::new();
        for device in self.cards_blamed_by(&finding) {
            is_confirmed |= self.open_fault(device).is_some_and(is_independent_of_jobs);
            for event in self.verdicts(device).take(EVENTS_CITED) {
                let time = timestamp(event.unix_ms);
                lines.push(format!("{}, {time}: {}", event.device, event.text));
            }
        }
        // That finding only repeats the record, so the record adds nothing to it.
        if is_confirmed && !finding.is(Code::FaultOnRecord) {
            finding.confidence = Confidence::Confirmed;
        }
        finding.citing(lines)
    }

    /// The ids of the cards that a finding names, and of the cards on the nodes that it names.
    fn cards_blamed_by<'f>(&'f self, finding: &'f Finding) -> Vec<&'f str> {
        let mut cards: Vec<&str> = finding.devices.iter().map(String::as_str).collect();
        if !finding.nodes.is_empty() {
            let is_on_named_node = |id: &&str| {
                let node = ids::node_of(id);
                finding.nodes.iter().any(|named| named == node)
            };
            cards.extend(self.occupants.keys().copied().filter(is_on_named_node));
        }
        cards
    }
}

/// An experiment's trials are among the outcomes that `analyze` weighs, so a fault that was
/// inferred from them would only confirm itself.
fn is_independent_of_jobs(fault: &CardEvent) -> bool {
    let code = Code::from_id(&fault.code);
    !code.is_some_and(|code| code.has(Property::InferredFromJobs))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The confidence of a likely finding against a card, after the card has had these events.
    fn confidence_after(verdicts: &[(Kind, &str)]) -> Confidence {
        let event = |&(kind, code): &(Kind, &str)| CardEvent {
            kind: kind.into(),
            uuid: "GPU-a".into(),
            device: "n1/gpu0".into(),
            code: code.into(),
            ..CardEvent::default()
        };
        let events: Vec<_> = [(Kind::Seen, "")]
            .iter()
            .chain(verdicts)
            .map(event)
            .collect();
        let finding = Code::FailuresFollowCard.finding(Confidence::Likely, "", "");
        let backed = CardHistories::new(&events).backing(finding.on_device("n1/gpu0"));
        assert_eq!(backed.evidence.len(), verdicts.len());
        backed.confidence
    }

    #[test]
    fn only_an_open_fault_that_was_not_inferred_from_jobs_confirms_a_finding() {
        let stuck_bit = (Kind::Fault, "memory-stuck-bit");
        assert_eq!(confidence_after(&[stuck_bit]), Confidence::Confirmed);
        assert_eq!(
            confidence_after(&[stuck_bit, (Kind::Passed, "")]),
            Confidence::Likely
        );
        for code in [
            "failures-follow-card",
            "fails-when-hot",
            "failures-follow-node",
        ] {
            assert_eq!(confidence_after(&[(Kind::Fault, code)]), Confidence::Likely);
        }
    }
}
