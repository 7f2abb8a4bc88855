//! Words the run of `reproduce` that tells whether a job's trouble follows its suspect's hardware.

use fleet_proto::{Job, ReproduceSpec, text};

use crate::commands;

/// The limit on each trial of a job that hangs. One that reaches it has hung.
const TRIAL_TIMEOUT_MINUTES: u64 = 10;

/// How much of the fleet a job takes.
#[derive(Clone, Copy)]
pub(crate) struct Width {
    pub nodes: usize,
    /// 0 if it uses none, or if that is not known.
    pub cards_a_node: usize,
}

/// What triage knows of the experiment that should come next.
pub(crate) struct SuggestedExperiment<'a> {
    /// Nodes or cards.
    pub suspects: &'a [String],
    pub width: Option<Width>,
    /// What starts the job on one node.
    pub launch: Option<Job>,
    /// The job hung, and did not crash.
    pub is_hang: bool,
}

impl SuggestedExperiment<'_> {
    /// Advice with the command, and with what the reader has to fill in.
    pub(crate) fn advice(&self) -> String {
        let command = commands::reproduce(&self.spec());
        let how = match &self.launch {
            Some(launch) if !launch.directory.is_empty() => {
                format!("in {}", text::suggested_word(&launch.directory))
            }
            Some(_) => "in the job's folder".into(),
            None => "with the command that starts the job on one node".into(),
        };
        let mut advice = if self.is_hang {
            format!(
                "To see whether the hang follows the hardware, cut the job to under \
                 {TRIAL_TIMEOUT_MINUTES} minutes, and run `{command}` {how}."
            )
        } else {
            format!("To see whether the failure follows the hardware, run `{command}` {how}.")
        };
        if self.width.is_none() {
            advice += " Add --trial-nodes and --gpus if the job needs more than one of each.";
        }
        advice
    }

    fn spec(&self) -> ReproduceSpec {
        let mut spec = ReproduceSpec {
            job: self.launch.clone(),
            ..ReproduceSpec::default()
        };
        // With more, the experiment is left to find its own.
        if self.suspects.len() <= commands::MOST_SUSPECTS_NAMED {
            spec.suspects = self.suspects.into();
        }
        if let Some(width) = self.width {
            spec.trial_nodes = width.nodes as u32;
            spec.gpus = width.cards_a_node as u32;
        }
        if self.is_hang {
            spec.hang = true;
            spec.timeout_ms = TRIAL_TIMEOUT_MINUTES * 60_000;
        }
        spec
    }
}
