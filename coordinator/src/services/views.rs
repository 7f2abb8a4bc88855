//! What the gRPC service and the web pages both read.

use std::collections::HashSet;

use fleet_diagnosis::{
    CardHistories, CardHistory, Report, Requirement, history_of_port, listed_port,
};
use fleet_platform::unix_ms;
use fleet_proto::{CardEvent, Inventory, Outcome, Run, RunSpec, SignOffRequest, ids, outcome};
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

/// The UUID of the one card that an agent has seen under that UUID, serial or id.
fn uuid_of(name: &str, events: &[CardEvent]) -> Result<Option<String>, Status> {
    match CardHistories::new(events).find(name)[..] {
        [] => Ok(None),
        [only] => Ok(Some(only.to_owned())),
        ref several => Err(Status::invalid_argument(format!(
            "{name} fits {} cards: give more of it",
            several.len()
        ))),
    }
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
        let stored = self.store.load(run).await?;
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

    /// The history of the card with that UUID, serial or id, or of the port with that id.
    pub async fn card_life(&self, name: String) -> Result<Packed, Status> {
        let turn = self.reports.turn().await;
        let mut events = self.store.card_events().await?;
        let node = self.store.node(ids::node_of(&name)).await?;
        let port = node.as_ref().and_then(|node| listed_port(node, &name));
        if let Some(mut history) = history_of_port(&name, port, &events) {
            history.simulated = node.as_ref().is_some_and(Inventory::simulated);
            return turn.make(move || history).await;
        }
        let uuid = uuid_of(&name, &events)?;
        events.retain(|event| Some(&event.uuid) == uuid.as_ref());

        // A card that no agent has seen may still be in imported outcomes.
        let is_meant = |card: &outcome::Card| match &uuid {
            Some(uuid) => card.uuid == *uuid,
            None => !name.is_empty() && (card.device == name || card.uuid == name),
        };
        let mut outcomes = Vec::new();
        let keep_if_meant = |outcome: Outcome| {
            if outcome.cards.iter().any(is_meant) {
                outcomes.push(outcome);
            }
        };
        self.store.each_outcome(keep_if_meant).await?;
        let in_outcomes = outcomes
            .iter()
            .flat_map(|outcome| &outcome.cards)
            .rfind(|card| is_meant(card));

        let history = fleet_diagnosis::history_of(&events, &outcomes)
            .or_else(|| fleet_diagnosis::history_in_outcomes(in_outcomes?, &outcomes));
        let Some(history) = history else {
            return Err(Status::not_found(format!(
                "no agent has seen a card {name}. Give a UUID, a serial, or an id such as n01/gpu0"
            )));
        };
        let node = self.store.node(ids::node_of(&history.device)).await?;
        let simulated = node.as_ref().is_some_and(Inventory::simulated);
        turn.make(move || CardHistory {
            simulated,
            ..history
        })
        .await
    }
}
