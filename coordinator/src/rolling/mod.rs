//! Rolling tests: the policy, and which nodes it makes due.
//!
//! Nothing is stored for them but their runs. What is due follows from the fleet's state, so a
//! restart loses no node's turn. The executor starts the runs.

mod hours;
pub mod queue;
pub mod watch_list;

use std::time::Duration;

use fleet_proto::{BurnInSpec, RollingPolicy, RunSpec, Selection, text};

pub use self::hours::Hours;
use crate::scope;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_PARALLEL: u32 = 1000;

/// A policy for rolling tests that has been checked.
#[derive(Clone)]
pub struct Policy {
    pub(crate) burn_in: BurnInSpec,
    pub(crate) nodes: Selection,
    pub(crate) every_ms: u64,
    pub(crate) parallel: usize,
    hours: Option<Hours>,
    pub(crate) insist_after_ms: Option<u64>,
}

impl TryFrom<RollingPolicy> for Policy {
    type Error = String;

    fn try_from(policy: RollingPolicy) -> Result<Self, String> {
        let spec = RunSpec::from(policy.burn_in.unwrap_or_default());
        let burn_in =
            scope::checked(Some(&spec)).map_err(|refusal| refusal.message().to_owned())?;
        if burn_in.network.is_some() {
            return Err(
                "a rolling test takes one node, and so cannot test the network. Give \
                        --rolling-devices gpu,host"
                    .into(),
            );
        }
        let every = Duration::from_millis(policy.every_ms);
        if !(SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(&every) {
            return Err("--rolling-every is from 10 seconds to a year".into());
        }
        if !(1..=MAX_PARALLEL).contains(&policy.parallel) {
            return Err(format!("--rolling-parallel is from 1 to {MAX_PARALLEL}"));
        }
        let nodes = burn_in.nodes.parse();
        Ok(Self {
            nodes: nodes.map_err(|why| format!("--rolling-nodes: {why}"))?,
            hours: hours_for(&policy.hours, burn_in)?,
            burn_in: burn_in.clone(),
            every_ms: policy.every_ms,
            parallel: policy.parallel as usize,
            insist_after_ms: policy.insist_after_ms,
        })
    }
}

fn hours_for(written: &str, burn_in: &BurnInSpec) -> Result<Option<Hours>, String> {
    if written.is_empty() {
        return Ok(None);
    }
    let hours: Hours = written
        .parse()
        .map_err(|why| format!("--rolling-hours: {why}"))?;
    if hours.length_ms() <= burn_in.duration_ms {
        return Err(format!(
            "a test of {} does not fit into --rolling-hours. Widen those, or give a shorter \
             --rolling-duration",
            text::duration(burn_in.duration_ms)
        ));
    }
    Ok(Some(hours))
}

impl Policy {
    /// Whether a test that starts now would use up its budget within the policy's hours.
    pub(crate) fn may_start(&self, now_ms: u64) -> bool {
        let fits = |hours: &Hours| hours.left_ms(now_ms) >= self.burn_in.duration_ms.max(1);
        self.hours.as_ref().is_none_or(fits)
    }
}

impl std::fmt::Display for Policy {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "the suite {} every {}, on {} at once",
            self.burn_in.suite,
            text::duration(self.every_ms),
            text::count(self.parallel, "node")
        )?;
        match &self.hours {
            Some(hours) => write!(out, ", {hours}"),
            None => Ok(()),
        }
    }
}
