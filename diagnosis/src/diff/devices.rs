//! Matches the devices of two runs, and says what became of each.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Change, Diff, IndexedReport, Outcome, mended_text, network, speed};
use crate::fleet_state::ENOUGH_PEERS;
use crate::{Code, Device, DeviceKind, Property, Report, Role, TestResult, Verdict};

pub(super) fn compare(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    slower_percent: f64,
    diff: &mut Diff,
) {
    let earlier = EarlierDevices::new(before.report);
    let mut matched = HashSet::new();
    for now in &after.report.devices {
        let then = earlier.same_as(now);
        let hardware = match then {
            Some(then) => change_of_card(then, now).or_else(|| network::change_of_port(then, now)),
            None => Some(arrival(earlier.in_place_of(now))),
        };
        let outcome = outcome(before, after, then, now);
        let slowing = then.and_then(|then| match now.kind {
            DeviceKind::Port if !after.traffic.has_rate_of(&before.traffic) => None,
            DeviceKind::Port => network::slowing(then, now, slower_percent),
            _ => speed::slowing(then, now, slower_percent),
        });

        if hardware.is_none() && outcome.is_none() && slowing.is_none() {
            diff.unchanged += 1;
        }
        if let Some(text) = hardware {
            diff.changed.push(change(then, now, text));
        }
        if let Some((outcome, text)) = outcome {
            diff.add(outcome, change(then, now, text));
        }
        if let Some(text) = slowing {
            diff.slowed.push(change(then, now, text));
        }
        if let Some(then) = then {
            matched.insert(&then.id);
        }
    }

    let earlier_devices = before.report.devices.iter();
    let unmatched = earlier_devices.filter(|device| !matched.contains(&device.id));
    account_for_the_absent(unmatched, after, diff);
}

/// The devices of the earlier run.
struct EarlierDevices<'a> {
    by_uuid: HashMap<&'a String, &'a Device>,
    by_id: HashMap<&'a String, &'a Device>,
}

impl<'a> EarlierDevices<'a> {
    fn new(report: &'a Report) -> Self {
        let mut by_uuid = HashMap::new();
        let mut by_id = HashMap::new();
        for device in &report.devices {
            by_id.insert(&device.id, device);
            if let Some(uuid) = &device.uuid {
                by_uuid.insert(uuid, device);
            }
        }
        Self { by_uuid, by_id }
    }

    fn in_place_of(&self, now: &Device) -> Option<&'a Device> {
        self.by_id.get(&now.id).copied()
    }

    /// A card is known by its UUID. Where either run lacks that, its place has to do.
    fn same_as(&self, now: &Device) -> Option<&'a Device> {
        if let Some(uuid) = &now.uuid
            && let Some(then) = self.by_uuid.get(uuid)
        {
            return Some(then);
        }
        let then = self.in_place_of(now)?;
        (then.uuid.is_none() || now.uuid.is_none()).then_some(then)
    }
}

fn change(then: Option<&Device>, now: &Device, text: String) -> Change {
    Change {
        id: now.id.clone(),
        uuid: now.uuid.clone(),
        before: then.map(|then| then.verdict),
        after: Some(now.verdict),
        code: now.reason.clone().or_else(|| then?.reason.clone()),
        text,
    }
}

/// Says so if a card has moved, or has another VBIOS.
fn change_of_card(then: &Device, now: &Device) -> Option<String> {
    if then.id != now.id {
        return Some(format!("moved from {}", then.id));
    }
    let old = then.vbios.as_ref()?;
    let new = now.vbios.as_ref()?;
    (old != new).then(|| format!("VBIOS {old} is now {new}"))
}

/// Describes a device that the earlier run did not have.
fn arrival(predecessor: Option<&Device>) -> String {
    let Some(predecessor) = predecessor else {
        return "not in the earlier run".into();
    };
    let name = predecessor.uuid.as_deref().unwrap_or("a card");
    format!("in place of {name}, which was {}", predecessor.verdict)
}

fn is_unwell(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Fail | Verdict::Suspect)
}

/// The list that a device's two verdicts put it in, if any, and the text for it there.
fn outcome(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    then: Option<&Device>,
    now: &Device,
) -> Option<(Outcome, String)> {
    let old_verdict = then.map_or(Verdict::Untested, |then| then.verdict);
    let outcome = match now.verdict {
        Verdict::Pass => return recovery(before, after, then?, now),
        Verdict::Untested if old_verdict == Verdict::Untested => return None,
        Verdict::Untested => Outcome::NotRetested,
        // Verdicts sort from the gravest.
        new_verdict if new_verdict < old_verdict => Outcome::Broke,
        Verdict::Fail | Verdict::Suspect => Outcome::StillUnwell,
    };
    Some((outcome, after.summary_for(now).into()))
}

/// A device that was unwell and has passed is mended only if the later run could have shown the
/// same fault.
fn recovery(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    then: &Device,
    now: &Device,
) -> Option<(Outcome, String)> {
    if !is_unwell(then.verdict) {
        return None;
    }
    if let Some(test) = failed_test_left_out(then, now) {
        let text = format!("It failed the {} test, which was not run again.", test.name);
        return Some((Outcome::NotRetested, text));
    }
    if now.kind == DeviceKind::Port && !network::was_port_retested(before, after, then, now) {
        let text = "Its traffic was capped lower, or did not come from GPU memory again.".into();
        return Some((Outcome::NotRetested, text));
    }
    let code = then.reason.as_deref().and_then(Code::from_id);
    let was_compared = code.is_some_and(|code| code.has(Property::ComparesCards));
    let peers_needed = before.cards_loaded_like(now).min(ENOUGH_PEERS);
    if was_compared && after.cards_loaded_like(now) < peers_needed {
        let text = "It had too few peers to be compared with.".into();
        return Some((Outcome::NotRetested, text));
    }
    Some((Outcome::Mended, mended_text(before.summary_for(then))))
}

fn failed_test_left_out<'a>(then: &'a Device, now: &Device) -> Option<&'a TestResult> {
    let was_repeated = |old: &TestResult| now.tests.iter().any(|new| new.name == old.name);
    let mut results = then.tests.iter();
    results.find(|old| old.role == Role::First && old.wrong > 0 && !was_repeated(old))
}

/// Sorts the devices that only the earlier run has into the missing, the replaced and the left out.
fn account_for_the_absent<'a>(
    absent: impl Iterator<Item = &'a Device>,
    after: &IndexedReport<'_>,
    diff: &mut Diff,
) {
    let is_partial = after.report.is_partial();
    let rails = network::rails(after.report);
    let nodes: HashSet<_> = after.report.nodes.iter().map(|node| &node.name).collect();
    let mut kinds_tested = BTreeSet::new();
    let mut slots_taken = BTreeSet::new();
    for device in &after.report.devices {
        kinds_tested.insert((&device.node, device.kind));
        slots_taken.insert((&device.node, &device.pci_address));
    }

    for device in absent {
        let change = |text: &str| Change {
            id: device.id.clone(),
            uuid: device.uuid.clone(),
            before: Some(device.verdict),
            after: None,
            code: device.reason.clone(),
            text: text.into(),
        };
        let is_port = device.kind == DeviceKind::Port;
        let rail = device.port.as_ref().and_then(|port| port.rail.as_ref());
        let is_in_scope = if is_port {
            rail.is_some_and(|rail| rails.contains(rail)) && nodes.contains(&device.node)
        } else {
            kinds_tested.contains(&(&device.node, device.kind))
        };
        // A run of chosen devices says nothing of the others.
        if is_partial || !is_in_scope {
            diff.left_out += 1;
        } else if let Some(now) = network::renamed(device, after) {
            diff.changed.push(change(&format!("is now {}", now.id)));
        } else if !is_port && slots_taken.contains(&(&device.node, &device.pci_address)) {
            diff.changed.push(change("no longer in its node"));
        } else {
            diff.not_retested
                .push(change("It is gone, and its place is empty."));
        }
    }
}
