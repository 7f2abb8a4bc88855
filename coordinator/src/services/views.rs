//! What the gRPC service and the web pages both read.

use std::collections::HashSet;

use fleet_diagnosis::{Report, Requirement};
use fleet_platform::unix_ms;
use fleet_proto::{Inventory, Run, RunSpec, SignOffRequest};
use tonic::Status;

use super::Services;
use crate::executor::Request;
use crate::reports::Packed;
use crate::scope;

/// The most bytes in the name or the path of a required suite.
const LONGEST_SUITE_ARGUMENT: usize = 4096;

/// What a request for a sign-off requires, if its suite is one that could be run.
pub(super) fn requirement_of(request: &SignOffRequest) -> Result<Requirement, Status> {
    scope::require(
        request.suite.is_some() || request.max_age_ms.is_some(),
        "a sign-off needs a suite, a greatest age, or both",
    )?;
    scope::require(
        request.suite_argument.len() <= LONGEST_SUITE_ARGUMENT,
        format!("a suite's path has at most {LONGEST_SUITE_ARGUMENT} bytes"),
    )?;
    let mut suite_argument = request.suite_argument.clone();
    if let Some(suite) = &request.suite {
        scope::checked(Some(&RunSpec::from(suite.clone())))?;
        if suite_argument.is_empty() {
            suite_argument.clone_from(&suite.suite);
        }
    }
    Ok(Requirement {
        suite: request.suite.clone(),
        suite_argument,
        max_age_ms: request.max_age_ms,
    })
}

impl Services {
    /// The run with that id. 0 is the newest.
    pub async fn find(&self, id: u64) -> Result<Run, Status> {
        let Some(newest) = self.store.runs(1).await?.pop() else {
            return Err(Status::not_found(
                "there is no run yet: start one with `fleetctl burn-in`",
            ));
        };
        if id == 0 {
            return Ok(newest);
        }
        self.store.run(id).await?.ok_or_else(|| {
            Status::not_found(format!(
                "there is no run {id}: the newest is {}, and `fleetctl runs` lists them",
                newest.id
            ))
        })
    }

    /// The run's report, judged anew from its observations unless it has just ended.
    pub async fn run_report(&self, run: Run) -> Result<Packed, Status> {
        if let Some(kept) = self.reports.kept(run.id) {
            return Ok(kept);
        }
        let turn = self.reports.turn().await;
        let mut stored = self.store.load(run).await?;
        self.store
            .add_baselines(&stored.run, &mut stored.evidence)
            .await?;
        turn.make(move || fleet_diagnosis::judge(&stored.run, &stored.evidence))
            .await
    }

    /// A view of the state of the selected nodes.
    pub async fn fleet_view<T: Send + 'static>(
        &self,
        selection: &str,
        view: impl FnOnce(Report) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        self.sign_off_view(selection, Requirement::default(), view)
            .await
    }

    /// The same, in which a device passes only if it meets `requirement`.
    pub async fn sign_off_view<T: Send + 'static>(
        &self,
        selection: &str,
        requirement: Requirement,
        view: impl FnOnce(Report) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.reports.turn().await;
        let known = self
            .ask(|reply| Request::Nodes("all".into(), reply))
            .await?;
        let known: Vec<_> = known.into_nodes().collect();
        let stored = self.store.nodes().await?;
        let nodes: Vec<_> = stored.into_iter().map(|(inventory, _)| inventory).collect();
        let selected = scope::resolve(selection, "", &nodes.iter().collect::<Vec<_>>())?;
        let names: HashSet<_> = selected
            .into_iter()
            .map(|inventory| inventory.node)
            .collect();
        let state = self.fleet.state().await;
        turn.work(move || {
            let is_wanted = |node: &Inventory| names.contains(&node.node);
            let mut report = state.sign_off(&nodes, is_wanted, &requirement, unix_ms());
            // A view can take seconds, and nothing can change the state while it is held.
            drop(state);
            report.set_presence(&known);
            drop(known);
            view(report)
        })
        .await
    }
}
