//! What changed between two burn-ins. Its JSON is a public contract, as the report's is.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleet_proto::hostlist;
use serde::Serialize;

use crate::fleet_state::ENOUGH_PEERS;
use crate::{Cause, Device, Finding, Report, Role, RunSummary, Verdict};

/// A shorter round of computing or copying is mostly its launch.
const SHORTEST_SECONDS: f64 = 0.01;
const TESTS_OF_SPEED: [&str; 4] = ["march", "matmul", "tensor-fp16", "copy"];

#[derive(Debug, Serialize)]
pub struct Change {
    /// A device's id in the later run, or a node's name.
    pub id: String,
    pub uuid: Option<String>,
    pub before: Option<Verdict>,
    pub after: Option<Verdict>,
    /// The finding of the later run, or else of the earlier.
    pub code: Option<String>,
    pub text: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Diff {
    pub schema: u32,
    pub simulated: bool,
    pub before: Option<RunSummary>,
    pub after: Option<RunSummary>,
    pub broke: Vec<Change>,
    pub slowed: Vec<Change>,
    pub mended: Vec<Change>,
    pub still_unwell: Vec<Change>,
    /// The later run was meant to test them and did not, or left out the tests that they failed.
    pub not_retested: Vec<Change>,
    /// Cards that were moved, added or taken out, and new drivers and VBIOS versions.
    pub changed: Vec<Change>,
    pub unchanged: usize,
    /// Devices of the earlier run that lie outside the later one's scope.
    pub left_out: usize,
}

impl Diff {
    pub fn cause(&self) -> Cause {
        match (
            self.broke.len(),
            self.slowed.len() + self.not_retested.len(),
        ) {
            (0, 0) => Cause::None,
            (0, _) => Cause::Undetermined,
            _ => Cause::Hardware,
        }
    }
}

fn speeds(device: &Device) -> impl Iterator<Item = (&str, f64, &'static str)> {
    let timed = device.tests.iter().filter(|it| {
        it.role == Role::First
            && (it.name == "march" || it.seconds >= SHORTEST_SECONDS * it.rounds as f64)
    });
    timed
        .filter(|it| TESTS_OF_SPEED.contains(&&*it.name))
        .filter_map(|it| {
            let (speed, unit) = it
                .gflop_per_s
                .zip(Some("GFLOP/s"))
                .or(it.gb_per_s.zip(Some("GB/s")))?;
            Some((&*it.name, speed, unit))
        })
}

fn slowing(before: &Device, after: &Device, least_percent: f64) -> Vec<String> {
    let lost = |(test, now, unit): (&str, f64, &str)| {
        let then = speeds(before).find(|it| it.0 == test)?.1;
        let percent = 100.0 * (1.0 - now / then);
        (percent > least_percent)
            .then(|| format!("{test} {percent:.0}% slower, from {then:.0} to {now:.0} {unit}"))
    };
    speeds(after).filter_map(lost).collect()
}

fn change(before: Option<&Device>, after: Option<&Device>, text: String) -> Option<Change> {
    let now = after.or(before)?;
    let both = || after.into_iter().chain(before);
    Some(Change {
        id: now.id.clone(),
        uuid: now.uuid.clone(),
        before: before.map(|it| it.verdict),
        after: after.map(|it| it.verdict),
        code: both().find_map(|it| it.reason.clone()),
        text,
    })
}

/// How many cards were loaded, by their node and by their model.
fn loaded(report: &Report) -> HashMap<&str, usize> {
    let mut counts = HashMap::new();
    for card in report
        .devices
        .iter()
        .filter(|it| it.kind == crate::DeviceKind::Gpu && it.verdict != Verdict::Untested)
    {
        [&card.node, card.model.as_deref().unwrap_or("")]
            .into_iter()
            .for_each(|name| *counts.entry(name).or_default() += 1);
    }
    counts
}

/// By name, the first finding that blames it.
fn blame(report: &Report) -> HashMap<&str, &Finding> {
    let named = report.findings.iter().rev().flat_map(|it| {
        it.devices
            .iter()
            .chain(&it.nodes)
            .map(move |name| (&**name, it))
    });
    named.collect()
}

pub fn diff(before: &Report, after: &Report, slower_percent: f64) -> Diff {
    let mut diff = Diff {
        schema: crate::SCHEMA,
        simulated: before.simulated || after.simulated,
        before: before.run.clone(),
        after: after.run.clone(),
        ..Diff::default()
    };
    let by_uuid: HashMap<_, _> = before
        .devices
        .iter()
        .filter_map(|it| Some((it.uuid.as_ref()?, it)))
        .collect();
    let by_id: HashMap<_, _> = before.devices.iter().map(|it| (&it.id, it)).collect();
    let blamed = [before, after].map(blame);
    let mut matched = BTreeSet::new();
    let summary = |run: usize, it: &Device| {
        blamed[run]
            .get(&*it.id)
            .or(blamed[run].get(&*it.node))
            .map(|it| it.summary.clone())
            .unwrap_or_default()
    };
    let loaded = [before, after].map(loaded);
    let has_fewer = |name: &str, enough: usize| {
        loaded[1].get(name).copied().unwrap_or(0)
            < loaded[0].get(name).copied().unwrap_or(0).min(enough)
    };
    for now in &after.devices {
        let in_its_place = by_id.get(&now.id).copied();
        let then = now
            .uuid
            .as_ref()
            .and_then(|uuid| by_uuid.get(uuid).copied());
        let then = then.or(in_its_place.filter(|it| it.uuid.is_none() || now.uuid.is_none()));
        matched.extend(then.map(|it| &it.id));
        let facts = match (then, in_its_place) {
            (Some(then), _) if then.id != now.id => Some(format!("moved from {}", then.id)),
            (Some(then), _) => then
                .vbios
                .as_ref()
                .zip(now.vbios.as_ref())
                .filter(|it| it.0 != it.1)
                .map(|(old, new)| format!("VBIOS {old} is now {new}")),
            (None, Some(other)) => Some(format!(
                "in place of {}, which was {}",
                other.uuid.as_deref().unwrap_or("a card"),
                other.verdict
            )),
            (None, None) => Some("not in the earlier run".into()),
        };
        diff.changed
            .extend(facts.clone().and_then(|text| change(then, Some(now), text)));

        let slower = then
            .map(|then| slowing(then, now, slower_percent))
            .unwrap_or_default();
        let mut skipped = then
            .iter()
            .flat_map(|it| &it.tests)
            .filter(|it| it.wrong > 0 && it.role == Role::First);
        let skipped = skipped.find(|old| now.tests.iter().all(|it| it.name != old.name));
        let (list, text) = match (
            then.map_or(Verdict::Untested, |it| it.verdict),
            now.verdict,
            skipped,
        ) {
            (Verdict::Untested, Verdict::Untested, _) => (None, String::new()),
            (_, Verdict::Untested, _) => (Some(&mut diff.not_retested), summary(1, now)),
            (old, new, _) if new < old && new <= Verdict::Suspect => {
                (Some(&mut diff.broke), summary(1, now))
            }
            (_, Verdict::Fail | Verdict::Suspect, _) => {
                (Some(&mut diff.still_unwell), summary(1, now))
            }
            (Verdict::Fail | Verdict::Suspect, _, Some(test)) => (
                Some(&mut diff.not_retested),
                format!("It failed the {} test, which was not run again.", test.name),
            ),
            (Verdict::Fail | Verdict::Suspect, ..)
                if then
                    .and_then(|it| it.reason.as_deref())
                    .is_some_and(crate::needs_peers)
                    && has_fewer(now.model.as_deref().unwrap_or(""), ENOUGH_PEERS) =>
            {
                (
                    Some(&mut diff.not_retested),
                    "It had too few peers to be compared with.".into(),
                )
            }
            (Verdict::Fail | Verdict::Suspect, ..) => (
                Some(&mut diff.mended),
                then.map(|it| summary(0, it)).unwrap_or_default(),
            ),
            _ => (None, String::new()),
        };
        diff.unchanged += usize::from(list.is_none() && slower.is_empty() && facts.is_none());
        list.into_iter()
            .for_each(|list| list.extend(change(then, Some(now), text.clone())));
        diff.slowed
            .extend(change(then, Some(now), slower.join("; ")).filter(|_| !slower.is_empty()));
    }

    // A run of chosen devices says nothing of the others.
    let is_partial = after
        .not_tested
        .iter()
        .any(|it| it == crate::not_tested::OTHER_DEVICES);
    let in_scope: BTreeSet<_> = after
        .devices
        .iter()
        .filter(|_| !is_partial)
        .map(|it| (&it.node, it.kind))
        .collect();
    let taken: BTreeSet<_> = after
        .devices
        .iter()
        .map(|it| (&it.node, &it.pci_address))
        .collect();
    for gone in before.devices.iter().filter(|it| !matched.contains(&it.id)) {
        match in_scope.contains(&(&gone.node, gone.kind)) {
            true if !taken.contains(&(&gone.node, &gone.pci_address)) => {
                diff.not_retested.extend(change(
                    Some(gone),
                    None,
                    "It is gone, and its place is empty.".into(),
                ))
            }
            true => diff
                .changed
                .extend(change(Some(gone), None, "no longer in its node".into())),
            false => diff.left_out += 1,
        }
    }
    nodes(&mut diff, before, after, &blamed, |name| {
        is_partial && has_fewer(name, usize::MAX) || has_fewer(name, 1)
    });
    diff
}

fn nodes(
    diff: &mut Diff,
    before: &Report,
    after: &Report,
    blamed: &[HashMap<&str, &Finding>; 2],
    is_partly_tested: impl Fn(&str) -> bool,
) {
    let earlier: HashMap<_, _> = before.nodes.iter().map(|node| (&node.name, node)).collect();
    let mut drivers = BTreeMap::<_, Vec<_>>::new();
    for now in &after.nodes {
        let then = earlier.get(&now.name);
        if let Some(versions) = then
            .and_then(|it| it.driver.as_ref())
            .zip(now.driver.as_ref())
            .filter(|it| it.0 != it.1)
        {
            drivers.entry(versions).or_default().push(&now.name);
        }
        let [old, new] = blamed
            .each_ref()
            .map(|it| it.get(&*now.name).filter(|it| it.cause == Cause::Hardware));
        let (list, finding) = match (old, new) {
            (None, None) => continue,
            (None, Some(new)) => (&mut diff.broke, new),
            (Some(_), Some(new)) => (&mut diff.still_unwell, new),
            (Some(old), None)
                if now.verdict == Verdict::Untested || is_partly_tested(&now.name) =>
            {
                (&mut diff.not_retested, old)
            }
            (Some(old), None) => (&mut diff.mended, old),
        };
        let id = now.name.clone();
        let code = Some(finding.code.clone());
        let text = finding.summary.clone();
        list.push(Change {
            id,
            uuid: None,
            before: then.map(|it| it.verdict),
            after: Some(now.verdict),
            code,
            text,
        });
    }
    for ((old, new), names) in drivers {
        let id = hostlist::fold(names);
        let text = format!("driver {old} is now {new}");
        diff.changed.push(Change {
            id,
            uuid: None,
            before: None,
            after: None,
            code: None,
            text,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::report;

    #[test]
    fn tells_what_broke_was_mended_slowed_or_went_untested() {
        let before = report(
            "a/gpu0 speed:100; b/gpu0 slowed:50; c/gpu0 speed:100; d/gpu0 ok; e/gpu0 too-hot; f/gpu0 speed:100; g/gpu0 ok",
        );
        let after = report(
            "a/gpu0 lost; b/gpu0 ok; c/gpu0 speed:80; d/gpu0 cancelled; e/gpu0 too-hot; f/gpu0 speed:95",
        );
        let found = diff(&before, &after, 10.0);
        let lists = [
            &found.broke,
            &found.mended,
            &found.slowed,
            &found.not_retested,
            &found.still_unwell,
        ];
        let ids = lists.map(|list| list.iter().map(|it| &*it.id).collect::<String>());
        assert_eq!(ids, ["a/gpu0", "b/gpu0", "c/gpu0", "d/gpu0", "e/gpu0"]);
        assert_eq!(
            (found.unchanged, found.left_out, found.cause()),
            (1, 1, Cause::Hardware)
        );
        assert_eq!(
            found.slowed[0].text,
            "march 20% slower, from 100 to 80 GB/s"
        );
        assert_eq!(diff(&after, &after, 10.0).cause(), Cause::None);

        let straggling =
            report("a/gpu0 speed:50; b/gpu0 speed:100; c/gpu0 speed:100; d/gpu0 speed:100");
        let alone = diff(&straggling, &report("a/gpu0 speed:50"), 10.0);
        assert_eq!((alone.mended.len(), alone.not_retested.len()), (0, 1));
    }
}
