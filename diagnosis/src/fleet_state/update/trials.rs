//! What the trials of `reproduce` say of each card and node.

use std::collections::{HashMap, HashSet};

use fleet_proto::{ReproduceSpec, ids};

use super::StateUpdate;
use super::run_findings::RunFindings;
use crate::fleet_state::criteria::ClearCriteria;
use crate::fleet_state::fault::Fault;
use crate::fleet_state::rows;
use crate::{Cause, Confidence, Evidence, Finding, Report, Trial, TrialOutcome, Verdict, commands};

/// This many passes and no failure clear a finding. A job that fails in half of its trials would
/// get through once in 1,000 times.
const CLEAN_TRIALS: usize = 10;

/// A trial is known to be fast only if this many passed without its card or node.
const BASELINE_TRIALS: usize = 2;

/// How the trials on one card or node went.
#[derive(Default)]
struct Record {
    passes: usize,
    has_failed: bool,
}

pub(super) fn updates(
    spec: &ReproduceSpec,
    evidence: &Evidence,
    report: &Report,
    findings: &RunFindings<'_>,
) -> Vec<StateUpdate> {
    let criteria = ClearCriteria {
        job: report
            .job
            .as_ref()
            .map(|job| job.name.clone() + &commands::reproduce_options(spec)),
        ..ClearCriteria::default()
    };
    let records = records(spec, report);
    let trials = report.trials.iter();
    let all_passes = trials.filter(|trial| is_clean(spec, trial)).count();
    let verdict = |name: &str| {
        let record = records.get(name)?;
        let has_baseline = spec.slow.is_none() || all_passes - record.passes >= BASELINE_TRIALS;
        (record.passes >= CLEAN_TRIALS && has_baseline && !record.has_failed)
            .then_some(Verdict::Pass)
    };
    let blamed_nodes: HashSet<&str> = report.findings.iter().flat_map(Finding::places).collect();

    let mut updates = Vec::new();
    for node in evidence.nodes.values() {
        let name = node.name();
        if !records.contains_key(name) && !blamed_nodes.contains(name) {
            continue;
        }
        let faults = hardware_faults(findings.blaming_node(name), &criteria);
        updates.push(StateUpdate::of_node(
            name,
            verdict(name),
            criteria.clone(),
            faults,
        ));
        for device in rows::devices_of(&node.inventory) {
            let faults = hardware_faults(findings.blaming_device(&device.id), &criteria);
            let verdict = verdict(&device.id);
            updates.push(StateUpdate::of_device(
                &device,
                verdict,
                criteria.clone(),
                faults,
            ));
        }
    }
    updates
}

/// The record of each card by its id, and of each node by its name.
fn records<'a>(spec: &ReproduceSpec, report: &'a Report) -> HashMap<&'a str, Record> {
    let mut records = HashMap::<_, Record>::new();
    for trial in &report.trials {
        let mut names: Vec<&str> = trial.devices.iter().map(String::as_str).collect();
        // A trial counts once for each node, however many of its cards it used.
        let nodes: HashSet<&str> = trial.devices.iter().map(|id| ids::node_of(id)).collect();
        names.extend(nodes);
        for name in names {
            let record = records.entry(name).or_default();
            record.passes += usize::from(is_clean(spec, trial));
            record.has_failed |= trial.outcome == TrialOutcome::Fail;
        }
    }
    records
}

/// With --heat, a pass on a cool card says nothing of a fault that needs heat.
fn is_clean(spec: &ReproduceSpec, trial: &Trial) -> bool {
    trial.outcome == TrialOutcome::Pass && (trial.heated || !spec.heat)
}

/// Only a finding against the hardware stays open. The others are about the job.
fn hardware_faults(mut findings: Vec<Finding>, needs: &ClearCriteria) -> Vec<Fault> {
    findings.retain(|finding| finding.cause == Cause::Hardware);
    let fault = |finding: Finding| Fault {
        verdict: match finding.confidence {
            Confidence::Confirmed => Verdict::Fail,
            Confidence::Likely | Confidence::Possible => Verdict::Suspect,
        },
        finding,
        needs: needs.clone(),
        logged: None,
    };
    findings.into_iter().map(fault).collect()
}
