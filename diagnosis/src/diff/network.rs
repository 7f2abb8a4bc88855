//! Compares what is particular to ports, and the findings against leaf switches.

use std::collections::{BTreeMap, HashSet};

use fleet_proto::text;

use super::{Change, Diff, IndexedReport, Outcome, mended_text};
use crate::{Device, Finding, Report, Verdict};

fn hardware_address(device: &Device) -> Option<&String> {
    device.port.as_ref()?.hardware_address.as_ref()
}

/// Says so if a port has another adapter, or its link has agreed on another rate.
pub(super) fn change_of_port(then: &Device, now: &Device) -> Option<String> {
    if let Some((old, new)) = hardware_address(then).zip(hardware_address(now))
        && old != new
    {
        return Some(format!("hardware address {old} is now {new}"));
    }
    let old = then.port.as_ref()?.rate_gbit_per_s?;
    let new = now.port.as_ref()?.rate_gbit_per_s?;
    (old != new).then(|| format!("link rate {old} is now {new} Gbit/s"))
}

/// Says so if a port's flows have lost over `least_percent` of their speed.
pub(super) fn slowing(then: &Device, now: &Device, least_percent: f64) -> Option<String> {
    let old = then.port.as_ref()?.gbit_per_s?;
    let new = now.port.as_ref()?.gbit_per_s?;
    let percent = 100.0 * (1.0 - new / old);
    // An untested port may only have had a slow partner.
    let has_slowed = percent > least_percent && now.verdict != Verdict::Untested;
    let [old, new] = [old, new].map(text::bit_rate);
    has_slowed.then(|| format!("traffic {percent:.0}% slower, from {old} to {new}"))
}

/// Whether the later run's traffic could have shown what the earlier one found on a port.
pub(super) fn was_port_retested(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    then: &Device,
    now: &Device,
) -> bool {
    let Some(finding) = then
        .reason
        .as_deref()
        .and_then(|code| before.first_with_code.get(code))
    else {
        return true;
    };
    let needed = before.traffic.needed_by_port(finding, then);
    after.traffic.given_to_port(now).meets(&needed)
}

/// The names of the rails that a run tested. It says nothing of the ports on any other.
pub(super) fn rails(report: &Report) -> HashSet<&String> {
    let rails = report.network.iter().flat_map(|network| &network.rails);
    rails.map(|rail| &rail.name).collect()
}

/// The port of the later run that has this one's adapter under another name.
pub(super) fn renamed<'a>(then: &Device, after: &IndexedReport<'a>) -> Option<&'a Device> {
    let identity =
        |port: &Device| Some((port.port.as_ref()?.link, hardware_address(port)?.clone()));
    let wanted = identity(then)?;
    let mut ports = after.traffic.ports_of(&then.node).iter().copied();
    ports.find(|now| identity(now).as_ref() == Some(&wanted))
}

fn blamed_leaves(report: &Report) -> BTreeMap<&String, &Finding> {
    let mut leaves = BTreeMap::new();
    for finding in &report.findings {
        for leaf in &finding.switches {
            leaves.entry(leaf).or_insert(finding);
        }
    }
    leaves
}

/// A leaf with a new finding has slowed. It is not listed as broken, since no node is at fault.
pub(super) fn compare_leaves(
    before: &IndexedReport<'_>,
    after: &IndexedReport<'_>,
    diff: &mut Diff,
) {
    let change = |leaf: &String, finding: &Finding, text: String| Change {
        id: leaf.clone(),
        uuid: None,
        before: None,
        after: None,
        code: Some(finding.code.clone()),
        text,
    };
    let mut earlier = blamed_leaves(before.report);
    for (leaf, finding) in blamed_leaves(after.report) {
        let change = change(leaf, finding, finding.summary.clone());
        match earlier.remove(leaf) {
            Some(_) => diff.add(Outcome::StillUnwell, change),
            None => diff.slowed.push(change),
        }
    }
    for (leaf, finding) in earlier {
        let given = after.traffic.given_to_leaf(leaf);
        if given.shows_anything() && given.meets(&before.traffic.needed_by_leaf(finding, leaf)) {
            diff.add(
                Outcome::Mended,
                change(leaf, finding, mended_text(&finding.summary)),
            );
        } else {
            diff.add(
                Outcome::NotRetested,
                change(leaf, finding, finding.summary.clone()),
            );
        }
    }
}
