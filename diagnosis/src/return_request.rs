//! Picks the evidence against one card, for a request to return it to its vendor.
//!
//! That evidence leaves the site, so it holds the card, its controls and the findings that blame
//! it, and nothing about the rest of the fleet or about anyone's jobs. A network port is taken
//! as a card is, with its partners for controls.
//!
//! It takes two steps, because the caller has to fetch a run's report in between:
//! [`CardRecord::best_run`] says which, and [`CardRecord::into_evidence`] cuts it down.

use crate::{CardHistory, Cause, Device, DeviceKind, Finding, HistoryKind, Report};

/// All that is on record of one card, apart from the reports of its runs.
pub struct CardRecord {
    history: CardHistory,
    fleet_state: Report,
    /// The card as the fleet's state has it. It is `None` if the card has left the fleet.
    in_fleet: Option<Device>,
    /// The open findings of hardware that blame it, silenced or not. The most serious is first.
    open_findings: Vec<Finding>,
}

/// What a return request says of one card.
#[derive(Debug)]
pub struct ReturnEvidence {
    /// The card's history, without the names and errors of the jobs that failed on it.
    pub history: CardHistory,
    /// A report that is cut down to the card and its controls.
    pub report: Report,
    /// The card under the id that it has in that report. It may have been moved since.
    pub card: Device,
    /// The card is still in the fleet, and none of the report's findings is open any more.
    pub is_cleared: bool,
}

impl CardRecord {
    /// Finds the card of `history` in the state of the whole fleet.
    pub fn new(history: CardHistory, fleet_state: Report) -> Self {
        let in_fleet = device_of(&fleet_state, &history).cloned();
        let mut open_findings = Vec::new();
        if let Some(card) = &in_fleet {
            let all_open = fleet_state.findings.iter().chain(&fleet_state.acknowledged);
            open_findings.extend(all_open.filter(|finding| blames(finding, card)).cloned());
        }
        // The most drastic action and the highest confidence sort first.
        open_findings.sort_by_key(|finding| (finding.action, finding.confidence));
        Self {
            history,
            fleet_state,
            in_fleet,
            open_findings,
        }
    }

    /// The run with the best evidence: that of the card's most serious open finding, or with none
    /// open its last run with a fault, or else its last burn-in.
    ///
    /// It is `None` if there is no such run, as when an agent saw the fault outside any.
    pub fn best_run(&self) -> Option<u64> {
        if let Some(most_serious) = self.open_findings.first() {
            return most_serious.open.as_ref()?.run;
        }
        self.last_run_with_fault().or(self.last_burn_in())
    }

    /// Takes the evidence from a run's report, or without one from the fleet's state. Returns
    /// `None` if the card was not in that run.
    pub fn into_evidence(self, run_report: Option<Report>) -> Option<ReturnEvidence> {
        let card = self.card_in(run_report.as_ref().unwrap_or(&self.fleet_state))?;
        let report = cut_down(run_report.unwrap_or(self.fleet_state), &card);
        let is_still_open = |finding: &Finding| {
            let mut open = self.open_findings.iter();
            open.any(|open| open.code == finding.code)
        };
        let is_cleared = self.in_fleet.is_some() && !report.findings.iter().any(is_still_open);
        Some(ReturnEvidence {
            history: without_job_details(self.history),
            report,
            card,
            is_cleared,
        })
    }

    fn last_run_with_fault(&self) -> Option<u64> {
        let newest_first = self.history.events.iter().rev();
        newest_first
            .filter(|event| event.is(HistoryKind::Fault))
            .find_map(|event| event.run)
    }

    fn last_burn_in(&self) -> Option<u64> {
        Some(self.in_fleet.as_ref()?.tested.as_ref()?.run)
    }

    fn card_in(&self, report: &Report) -> Option<Device> {
        if !report.devices.is_empty() {
            return device_of(report, &self.history).cloned();
        }
        // An experiment's report lists no devices, and its findings use the ids of that time.
        let mut card = self.in_fleet.clone()?;
        if let Some(run) = &report.run
            && let Some(id) = self.id_during(run.id)
        {
            card.id = id.into();
        }
        Some(card)
    }

    fn id_during(&self, run: u64) -> Option<&str> {
        let mut events = self.history.events.iter();
        Some(&events.rfind(|event| event.run == Some(run))?.device)
    }
}

/// A card is known by its UUID, and a port by its id.
fn device_of<'a>(report: &'a Report, history: &CardHistory) -> Option<&'a Device> {
    report.devices.iter().find(|device| match device.kind {
        DeviceKind::Port => device.id == history.device,
        _ => device.uuid.as_ref() == Some(&history.uuid),
    })
}

/// Leaves of the network only this device's own flows, and gives the ports that took part in them.
fn keep_own_flows(report: &mut Report, device: &Device) -> Vec<String> {
    let Some(mut network) = report.network.take() else {
        return Vec::new();
    };
    network.collectives.clear();
    network.flows.retain(|flow| flow.ports.contains(&device.id));
    let flows = &network.flows;
    network
        .rails
        .retain(|rail| flows.iter().any(|flow| flow.rail == rail.name));
    let ports = flows.iter().flat_map(|flow| flow.ports.clone()).collect();
    report.network = (!flows.is_empty()).then_some(network);
    ports
}

fn blames(finding: &Finding, card: &Device) -> bool {
    finding.cause == Cause::Hardware && finding.devices.contains(&card.id)
}

/// Leaves the card, its controls, their nodes, its links, and the findings that blame it.
fn cut_down(mut report: Report, card: &Device) -> Report {
    report.findings.append(&mut report.acknowledged);
    report.findings.retain(|finding| blames(finding, card));
    let partners = keep_own_flows(&mut report, card);
    let devices = &mut report.devices;
    devices.retain(|device| {
        let is_control = device.control_for.contains(&card.id) || partners.contains(&device.id);
        device.id == card.id || is_control
    });
    report
        .nodes
        .retain(|node| devices.iter().any(|device| device.node == node.name));
    report.links.retain(|link| link.devices.contains(&card.id));
    report.trends.retain(|trend| trend.device == card.id);
    for trial in &mut report.trials {
        trial.output.clear();
    }
    report.cause = if report.findings.is_empty() {
        Cause::None
    } else {
        Cause::Hardware
    };
    report.exclude = None;
    report.notes = vec![format!(
        "This is the part about {} and its controls.",
        card.id
    )];
    report
}

fn without_job_details(mut history: CardHistory) -> CardHistory {
    for event in &mut history.events {
        if event.is(HistoryKind::JobFailed) {
            event.text.clear();
        }
    }
    history
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const CARD: &str = "n1/gpu0";
    const UUID: &str = "GPU-1";

    fn device(id: &str, uuid: &str) -> Value {
        json!({
            "id": id,
            "node": fleet_proto::ids::node_of(id),
            "uuid": uuid,
            "kind": "gpu",
            "verdict": "pass",
            "tests": [],
            "errors": [],
            "tested": {"run": 9, "time": "", "suite": "quick", "every_test": true},
        })
    }

    /// An open finding of hardware, which `run` showed.
    fn finding(device: &str, code: &str, action: &str, run: Option<u64>) -> Value {
        json!({
            "code": code,
            "cause": "hardware",
            "confidence": "confirmed",
            "follows": [],
            "confounded_with": [],
            "devices": [device],
            "nodes": [],
            "jobs": [],
            "summary": "",
            "evidence": [],
            "action": action,
            "next_step": "",
            "open": {"id": code, "since": "", "run": run},
        })
    }

    /// A report of run 3, with these fields set.
    fn report(fields: Value) -> Report {
        let mut report = json!({
            "schema": 1,
            "kind": "burn-in",
            "simulated": false,
            "cause": "hardware",
            "run": {"id": 3, "kind": "burn-in", "state": "finished", "started": ""},
            "findings": [],
            "nodes": [],
            "devices": [],
            "not_tested": [],
            "notes": [],
        });
        for (name, value) in fields.as_object().unwrap() {
            report[name] = value.clone();
        }
        from_value(report).unwrap()
    }

    fn event(kind: &str, device: &str, run: Option<u64>) -> Value {
        json!({"time": "", "kind": kind, "device": device, "run": run, "text": "details"})
    }

    fn history(events: &[Value]) -> CardHistory {
        let history = json!({
            "uuid": UUID,
            "device": CARD,
            "incidents": 0,
            "repeat_offender": false,
            "jobs": 0,
            "failed_jobs": 0,
            "events": events,
        });
        from_value(history).unwrap()
    }

    /// The record of a card that is in the fleet.
    fn record(events: &[Value], open: &[Value], silenced: &[Value]) -> CardRecord {
        let devices = [device(CARD, UUID), device("n2/gpu0", "GPU-2")];
        let state = json!({"devices": devices, "findings": open, "acknowledged": silenced});
        CardRecord::new(history(events), report(state))
    }

    fn run_with_stuck_bit() -> Report {
        let findings = [finding(CARD, "memory-stuck-bit", "replace", None)];
        report(json!({"devices": [device(CARD, UUID)], "findings": findings}))
    }

    #[test]
    fn a_port_takes_its_own_flows_and_partners_along_and_a_card_takes_none() {
        let port = |id: &str| {
            let mut port = device(id, "");
            port["kind"] = json!("port");
            port["uuid"] = Value::Null;
            port
        };
        let flow = |first: &str, second: &str| {
            json!({
                "round": 1, "stage": "first", "rail": "r", "ports": [first, second],
                "outcome": "slow", "gbit_per_s": [1, 1], "wrong": 0,
            })
        };
        let flows = [flow("n2/eth0", "n1/eth0"), flow("n2/eth0", "n3/eth0")];
        let run = report(json!({
            "devices": [device(CARD, UUID), port("n1/eth0"), port("n2/eth0"), port("n3/eth0")],
            "network": {"rounds": 1, "rails": [], "flows": flows, "collectives": []},
        }));
        let cut_for = |history| {
            let record = CardRecord::new(history, run.clone());
            record.into_evidence(Some(run.clone())).unwrap().report
        };
        assert!(cut_for(history(&[])).network.is_none());

        let cut = cut_for(CardHistory {
            uuid: String::new(),
            device: "n1/eth0".into(),
            port: Some(crate::PortLink::Ip),
            ..history(&[])
        });
        let ids: Vec<_> = cut.devices.iter().map(|device| &device.id).collect();
        assert_eq!(ids, ["n1/eth0", "n2/eth0"]);
        assert_eq!(cut.network.unwrap().flows.len(), 1);
    }

    #[test]
    fn the_best_run_is_that_of_the_most_serious_open_finding_even_if_it_is_silenced() {
        let open = [
            finding(CARD, "overheats", "fix-cooling", Some(5)),
            finding("n2/gpu0", "memory-stuck-bit", "replace", Some(6)),
        ];
        let silenced = [finding(CARD, "memory-stuck-bit", "replace", Some(4))];
        assert_eq!(record(&[], &open, &silenced).best_run(), Some(4));
    }

    #[test]
    fn with_nothing_open_the_best_run_is_the_last_fault_or_else_the_last_burn_in() {
        let events = [
            event("fault", CARD, Some(2)),
            event("fault", CARD, Some(3)),
            event("fault", CARD, None),
            event("passed", CARD, Some(9)),
        ];
        assert_eq!(record(&events, &[], &[]).best_run(), Some(3));
        assert_eq!(record(&[], &[], &[]).best_run(), Some(9));
    }

    #[test]
    fn a_fault_outside_any_run_is_taken_from_the_fleets_state() {
        let silenced = [finding(CARD, "card-lost", "reseat", None)];
        let record = record(&[event("fault", CARD, Some(2))], &[], &silenced);
        assert_eq!(record.best_run(), None);
        let evidence = record.into_evidence(None).unwrap();
        assert_eq!(evidence.report.findings[0].code, "card-lost");
        assert!(evidence.report.acknowledged.is_empty());
        assert!(!evidence.is_cleared);
    }

    #[test]
    fn only_the_card_and_its_controls_are_left() {
        let mut control = device("n2/gpu0", "GPU-2");
        control["control_for"] = json!([CARD]);
        let nodes =
            ["n1", "n2", "n3"].map(|name| json!({"name": name, "verdict": "pass", "labels": {}}));
        let run = report(json!({
            "devices": [device(CARD, UUID), control, device("n3/gpu0", "GPU-3")],
            "nodes": nodes,
            "findings": [finding("n3/gpu0", "overheats", "fix-cooling", None)],
            "exclude": "n3",
        }));
        let left = record(&[], &[], &[])
            .into_evidence(Some(run))
            .unwrap()
            .report;
        let ids: Vec<_> = left.devices.iter().map(|device| &device.id).collect();
        assert_eq!(ids, [CARD, "n2/gpu0"]);
        assert_eq!(left.cause, Cause::None);
        assert!(!serde_json::to_string(&left).unwrap().contains("n3"));
    }

    #[test]
    fn the_details_of_failed_jobs_are_left_out() {
        let events = [event("job-failed", CARD, None), event("xid", CARD, None)];
        let evidence = record(&events, &[], &[]).into_evidence(None).unwrap();
        assert_eq!(evidence.history.events[0].text, "");
        assert_eq!(evidence.history.events[1].text, "details");
    }

    #[test]
    fn a_card_is_cleared_only_if_it_is_in_the_fleet_with_that_finding_closed() {
        let is_cleared = |record: CardRecord| {
            let evidence = record.into_evidence(Some(run_with_stuck_bit()));
            evidence.unwrap().is_cleared
        };
        let open = [finding(CARD, "memory-stuck-bit", "replace", Some(3))];
        assert!(is_cleared(record(&[], &[], &[])));
        assert!(!is_cleared(record(&[], &open, &[])));
        assert!(!is_cleared(CardRecord::new(
            history(&[]),
            report(json!({}))
        )));
    }

    #[test]
    fn an_experiment_blames_a_moved_card_by_its_old_id_and_keeps_its_output_private() {
        let trial = json!({
            "number": 1,
            "devices": ["n7/gpu3"],
            "varied": {},
            "heated": false,
            "sanitized": false,
            "outcome": "fail",
            "output": "private",
        });
        let findings = [finding("n7/gpu3", "failures-follow-card", "diagnose", None)];
        let experiment = report(json!({"findings": findings, "trials": [trial]}));
        let record = record(&[event("fault", "n7/gpu3", Some(3))], &[], &[]);
        let evidence = record.into_evidence(Some(experiment)).unwrap();
        assert_eq!(evidence.card.id, "n7/gpu3");
        assert_eq!(evidence.report.findings.len(), 1);
        assert_eq!(evidence.report.trials[0].output, "");
    }

    #[test]
    fn a_run_without_the_card_gives_no_evidence() {
        let run = report(json!({"devices": [device(CARD, "GPU-of-its-predecessor")]}));
        assert!(record(&[], &[], &[]).into_evidence(Some(run)).is_none());
    }
}
