//! The ledger as a report, with a row for each card where it is now.

use std::collections::{HashMap, HashSet};

use fleet_proto::text::count;
use fleet_proto::{BurnInSpec, Inventory, NodeVerdict, Test, TestPlan, hostlist, ids};

use super::{Fault, FleetState, joined, subject_of, subject_of_node};
use crate::device::{describe, known};
use crate::{
    Cause, Confidence, Device, DeviceKind, Finding, Node, NodeEvidence, Report, Verb, Verdict,
    codes, timestamp,
};

/// A node's cards and its host, with no results.
pub(super) fn devices(inventory: &Inventory) -> Vec<Device> {
    let tests = vec![TestPlan {
        test: Test::March.into(),
        ..TestPlan::default()
    }];
    let spec = BurnInSpec {
        gpus: true,
        host: true,
        tests,
        ..BurnInSpec::default()
    };
    let node = NodeEvidence {
        inventory: inventory.clone(),
        ..NodeEvidence::default()
    };
    node.targets(&spec)
        .iter()
        .map(|target| describe(target, Verdict::Untested, None))
        .collect()
}

/// A device, and the subjects whose standing is its own.
type Row = (Device, Vec<String>);

impl FleetState {
    /// For each node. A faulty card that the driver no longer lists keeps a row until another takes its place.
    pub(super) fn rows(&self, nodes: &[Inventory]) -> impl Iterator<Item = Vec<Row>> {
        let present: HashSet<_> = nodes
            .iter()
            .flat_map(|node| &node.gpus)
            .map(|gpu| &*gpu.uuid)
            .collect();
        let mut missing = HashMap::<_, Vec<_>>::new();
        for (subject, standing) in &self.0 {
            let is_missing = |card: &&Device| {
                card.uuid
                    .as_ref()
                    .is_some_and(|uuid| !present.contains(&**uuid))
            };
            if let Some(card) = standing.card.as_deref().filter(is_missing) {
                missing
                    .entry(ids::node_of(&standing.place))
                    .or_default()
                    .push((subject, card));
            }
        }
        let of_node = move |node: &Inventory| {
            let mut rows: Vec<Row> = devices(node)
                .into_iter()
                .map(|it| (subject_of(&it), it))
                .map(|(subject, it)| (it, vec![subject]))
                .collect();
            // Many sites test only their cards.
            let has_cards = rows.len() > 1;
            rows.retain(|(it, subjects)| {
                it.kind == DeviceKind::Gpu || !has_cards || self.0.contains_key(&subjects[0])
            });
            for &(subject, card) in missing.get(&*node.node).into_iter().flatten() {
                match rows.iter_mut().find(|row| {
                    row.0.kind == DeviceKind::Gpu && row.0.pci_address == card.pci_address
                }) {
                    Some((tenant, subjects)) => {
                        subjects.extend(tenant.uuid.is_none().then(|| subject.clone()))
                    }
                    None => {
                        let place = card
                            .pci_address
                            .as_ref()
                            .or(card.uuid.as_ref())
                            .map_or("", String::as_str);
                        rows.push((
                            Device {
                                id: format!("{}/{place}", node.node),
                                ..card.clone()
                            },
                            vec![subject.clone()],
                        ));
                    }
                }
            }
            rows
        };
        nodes.iter().map(of_node)
    }

    /// With their culprits as they are called now, and no acknowledgement that is over.
    fn faults(&self, subject: &str, place: &str, now: &str) -> Vec<Fault> {
        let mut faults = self
            .0
            .get(subject)
            .map(|it| it.faults.clone())
            .unwrap_or_default();
        // A node's fault does not go with a card into another box.
        faults.retain(|it| {
            it.finding
                .nodes
                .iter()
                .all(|node| node == ids::node_of(place))
        });
        for Fault { finding, .. } in &mut faults {
            if let Some(then) = finding
                .devices
                .first()
                .filter(|_| place.contains("/gpu"))
                .cloned()
            {
                let commands = finding
                    .open
                    .iter_mut()
                    .flat_map(|open| &mut open.retest)
                    .chain(&mut finding.replay);
                commands.for_each(|it| {
                    *it = format!("{it} ")
                        .replace(&format!(" {then} "), &format!(" {place} "))
                        .trim_end()
                        .into()
                });
            }
            finding.devices.fill(place.into());
            finding
                .open
                .iter_mut()
                .for_each(|open| drop(open.acknowledgement.take_if(|it| *it.until <= *now)));
        }
        faults
    }

    pub fn verdicts(&self, nodes: &[Inventory], now_ms: u64) -> Vec<NodeVerdict> {
        let now = timestamp(now_ms);
        let of_node = |(node, rows): (&Inventory, Vec<Row>)| {
            let of_itself = self
                .faults(&subject_of_node(&node.node), &node.node, &now)
                .into_iter()
                .map(|it| (it, "node"));
            let (mut faults, mut untested): (Vec<_>, _) = (of_itself.collect(), 0);
            for (device, subjects) in &rows {
                let part = device.id.rsplit('/').next().unwrap_or("");
                let before = faults.len();
                faults.extend(
                    subjects
                        .iter()
                        .flat_map(|it| self.faults(it, &device.id, &now))
                        .map(|it| (it, part)),
                );
                let is_known = |it: &String| self.0.get(it).is_some_and(|it| it.tested.is_some());
                untested += usize::from(faults.len() == before && !subjects.iter().any(is_known));
            }
            let sound = faults.is_empty() && untested == 0;
            faults.retain(|it| !is_silenced(&it.0.finding));
            let condemns = |Fault {
                                finding, verdict, ..
                            }: &Fault| {
                (*verdict, finding.cause, finding.confidence)
                    == (Verdict::Fail, Cause::Hardware, Confidence::Confirmed)
            };
            faults.sort_by_key(|it| (!condemns(&it.0), it.0.verdict));
            let (verdict, summary) = match (faults.first(), untested) {
                (Some((worst, part)), _) => {
                    let more =
                        (faults.len() > 1).then(|| format!(", and {} more", faults.len() - 1));
                    (
                        worst.verdict,
                        format!("{part} {}{}", worst.finding.code, more.unwrap_or_default()),
                    )
                }
                (None, 0) if sound => (
                    Verdict::Pass,
                    format!("{} passed", count(rows.len(), "device")),
                ),
                (None, 0) => (Verdict::Pass, "its findings are silenced".into()),
                (None, _) => (
                    Verdict::Untested,
                    format!("{} never tested", count(untested, "device")),
                ),
            };
            let condemned = faults.iter().any(|it| condemns(&it.0));
            let simulated = node.simulated();
            NodeVerdict {
                node: node.node.clone(),
                verdict: verdict.to_string(),
                summary,
                condemned,
                sound,
                simulated,
            }
        };
        nodes.iter().zip(self.rows(nodes)).map(of_node).collect()
    }

    /// `nodes` are all that the fleet has, and `is_wanted` says which of them to tell of.
    pub fn report(
        &self,
        nodes: &[Inventory],
        is_wanted: impl Fn(&Inventory) -> bool,
        now_ms: u64,
    ) -> Report {
        let now = timestamp(now_ms);
        let mut all = Vec::new();
        let mut devices = Vec::new();
        let mut summaries = Vec::new();
        let mut nodes: Vec<_> = nodes
            .iter()
            .zip(self.rows(nodes))
            .filter(|it| is_wanted(it.0))
            .collect();
        nodes.sort_by(|left, right| hostlist::compare(&left.0.node, &right.0.node));
        let simulated = nodes.iter().any(|it| it.0.simulated());
        let mut excluded = Vec::new();
        for (node, rows) in nodes {
            let mut faults = self.faults(&subject_of_node(&node.node), &node.node, &now);
            let mut verdict = Verdict::Pass;
            for (mut device, subjects) in rows {
                let own: Vec<_> = subjects
                    .iter()
                    .flat_map(|it| self.faults(it, &device.id, &now))
                    .collect();
                let worst = own.iter().min_by_key(|fault| fault.verdict);
                device.tested = subjects
                    .iter()
                    .find_map(|it| self.0.get(it)?.tested.clone());
                (device.verdict, device.reason) = match (worst, &device.tested) {
                    (Some(fault), _) => (fault.verdict, Some(fault.finding.code.clone())),
                    (None, Some(_)) => (Verdict::Pass, None),
                    (None, None) => (Verdict::Untested, Some(codes::NEVER_TESTED.id.into())),
                };
                verdict = verdict.min(device.verdict);
                faults.extend(own);
                devices.push(device);
            }
            let is_grave =
                |fault: &Fault| fault.verdict <= Verdict::Suspect && !is_silenced(&fault.finding);
            excluded.extend(faults.iter().any(is_grave).then_some(&node.node));
            summaries.push(Node {
                name: node.node.clone(),
                verdict: faults
                    .iter()
                    .map(|fault| fault.verdict)
                    .fold(verdict, Verdict::min),
                labels: node.labels.clone(),
                driver: known(node.driver_version()),
                infiniband_ports: None,
                infiniband_ports_accepted: false,
            });
            all.extend(faults);
        }
        let (acknowledged, mut findings): (Vec<_>, Vec<_>) =
            joined(all).into_iter().partition(is_silenced);
        findings.extend(never_tested(&devices, summaries.is_empty()));
        Report {
            simulated,
            exclude: known(&hostlist::fold(excluded)),
            acknowledged,
            not_tested: not_tested(&devices),
            notes: vec![format!(
                "This is the state at {now}. A finding stays until a retest as thorough as its own test passes."
            )],
            nodes: summaries,
            devices,
            ..Report::new(Verb::Fleet, findings)
        }
    }
}

fn is_silenced(finding: &Finding) -> bool {
    finding
        .open
        .as_ref()
        .is_some_and(|open| open.acknowledgement.is_some())
}

fn some_of<'a>(devices: impl Iterator<Item = &'a Device> + Clone) -> Option<(String, String)> {
    let nodes = known(&hostlist::fold(devices.clone().map(|it| &it.node)))?;
    Some((count(devices.count(), "device"), nodes))
}

fn never_tested(devices: &[Device], has_no_node: bool) -> Option<Finding> {
    if has_no_node {
        let next_step = "Run `fleetctl burn-in --nodes all`.";
        return Some(codes::NEVER_TESTED.finding(
            Confidence::Confirmed,
            "No node is known yet.",
            next_step,
        ));
    }
    let (some, nodes) = some_of(
        devices
            .iter()
            .filter(|it| it.reason.as_deref() == Some(codes::NEVER_TESTED.id)),
    )?;
    Some(codes::NEVER_TESTED.finding(
        Confidence::Confirmed,
        format!("No burn-in has tested {some} of {nodes}."),
        format!("Run `fleetctl burn-in --nodes '{nodes}'`."),
    ))
}

fn not_tested(devices: &[Device]) -> Vec<String> {
    let partly = devices
        .iter()
        .filter(|it| it.tested.as_ref().is_some_and(|tested| !tested.every_test));
    let partly =
        some_of(partly).map(|(some, nodes)| format!("what --tests left out, on {some} of {nodes}"));
    partly
        .into_iter()
        .chain(["whatever each run's own report lists".into()])
        .collect()
}
