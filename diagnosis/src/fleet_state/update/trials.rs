//! What the trials of `reproduce` say of each card and node.

use std::collections::{BTreeSet, HashMap, HashSet};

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

/// A trial is known to be fast only if this many of its like passed without its card or node.
const BASELINE_TRIALS: usize = 2;

/// What trials share if their times are compared: the number of their cards, and the models.
type SizeAndModels<'a> = (usize, BTreeSet<&'a str>);

/// How the trials on one card or node went.
#[derive(Default)]
struct Record<'a> {
    passes: HashMap<SizeAndModels<'a>, usize>,
    has_failed: bool,
}

/// How all trials went.
#[derive(Default)]
struct Records<'a> {
    /// The record of each card by its id, and of each node by its name.
    by_name: HashMap<&'a str, Record<'a>>,
    all_passes: HashMap<SizeAndModels<'a>, usize>,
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
    let models = models_by_id(evidence);
    let records = Records::of(spec, &report.trials, &models);
    let verdict = |name: &str| records.clears(spec, name).then_some(Verdict::Pass);
    let blamed_nodes: HashSet<&str> = report.findings.iter().flat_map(Finding::places).collect();

    let mut updates = Vec::new();
    for node in evidence.nodes.values() {
        let name = node.name();
        if !records.by_name.contains_key(name) && !blamed_nodes.contains(name) {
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

fn models_by_id(evidence: &Evidence) -> HashMap<String, &str> {
    let mut models = HashMap::new();
    for node in evidence.nodes.values() {
        for gpu in &node.inventory.gpus {
            models.insert(node.inventory.gpu_id(gpu.index), gpu.model.as_str());
        }
    }
    models
}

impl<'a> Records<'a> {
    fn of(spec: &ReproduceSpec, trials: &'a [Trial], models: &HashMap<String, &'a str>) -> Self {
        let mut records = Self::default();
        for trial in trials {
            let own_models = trial.devices.iter().filter_map(|id| models.get(id));
            let likeness = (trial.devices.len(), own_models.copied().collect());
            let passes = usize::from(is_clean(spec, trial));
            let mut names: Vec<&str> = trial.devices.iter().map(String::as_str).collect();
            // A trial counts once for each node, however many of its cards it used.
            let nodes: HashSet<&str> = trial.devices.iter().map(|id| ids::node_of(id)).collect();
            names.extend(nodes);
            for name in names {
                let record = records.by_name.entry(name).or_default();
                *record
                    .passes
                    .entry(SizeAndModels::clone(&likeness))
                    .or_default() += passes;
                record.has_failed |= trial.outcome == TrialOutcome::Fail;
            }
            *records.all_passes.entry(likeness).or_default() += passes;
        }
        records
    }

    /// Whether the trials clear this card or node.
    fn clears(&self, spec: &ReproduceSpec, name: &str) -> bool {
        let Some(record) = self.by_name.get(name) else {
            return false;
        };
        let mut passes = 0;
        for (likeness, own) in &record.passes {
            let elsewhere = self.all_passes[likeness] - own;
            if spec.slow.is_none() || elsewhere >= BASELINE_TRIALS {
                passes += own;
            }
        }
        passes >= CLEAN_TRIALS && !record.has_failed
    }
}

/// Whether a trial passed where it could have failed.
fn is_clean(spec: &ReproduceSpec, trial: &Trial) -> bool {
    let is_too_cool = spec.heat && !trial.heated;
    // The time of a trial that --timeout has stopped says nothing of its speed.
    let is_untimed = spec.compares_wall_times() && trial.exit_status != Some(0);
    trial.outcome == TrialOutcome::Pass && !is_too_cool && !is_untimed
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

#[cfg(test)]
mod tests {
    use fleet_proto::Slowness;
    use serde_json::json;

    use super::*;

    fn pass_on(device: &str) -> Trial {
        let trial = json!({
            "number": 1, "devices": [device], "varied": {}, "heated": false, "sanitized": false,
            "outcome": "pass", "exit_status": 0, "output": "",
        });
        serde_json::from_value(trial).unwrap()
    }

    #[test]
    fn a_trial_that_its_timeout_stopped_clears_a_crash_and_no_slowness() {
        let stopped = Trial {
            exit_status: None,
            ..pass_on("n1/gpu0")
        };
        let mut spec = ReproduceSpec::default();
        assert!(is_clean(&spec, &stopped));
        spec.slow = Some(Slowness::by_wall_time());
        assert!(!is_clean(&spec, &stopped));
    }

    #[test]
    fn only_a_comparison_with_its_own_model_clears_a_slow_node() {
        let spec = ReproduceSpec {
            slow: Some(Slowness::by_wall_time()),
            ..ReproduceSpec::default()
        };
        let mut trials = vec![pass_on("n1/gpu0"); CLEAN_TRIALS];
        trials.extend(vec![pass_on("n2/gpu0"); BASELINE_TRIALS]);
        for (other_model, is_cleared) in [("A100", true), ("V100", false)] {
            let models = [("n1/gpu0".into(), "A100"), ("n2/gpu0".into(), other_model)].into();
            let records = Records::of(&spec, &trials, &models);
            assert_eq!(
                records.clears(&spec, "n1"),
                is_cleared,
                "beside {other_model}"
            );
        }
    }
}
