//! What the gRPC service and the web pages both read.

use fleet_diagnosis::{CardHistories, CardHistory, Report};
use fleet_platform::unix_ms;
use fleet_proto::{Inventory, Run, ids, outcome};
use tonic::Status;

use super::Services;
use crate::reports::Packed;

impl Services {
    pub async fn find(&self, id: u64) -> Result<Run, Status> {
        let newest = self.store.runs(1).await?.pop();
        let newest = newest.ok_or_else(|| {
            Status::not_found("there is no run yet: start one with `fleetctl burn-in`")
        })?;
        let missing = format!(
            "there is no run {id}: the newest is {}, and `fleetctl runs` lists them",
            newest.id
        );
        if id == 0 {
            Ok(newest)
        } else {
            self.store
                .run(id)
                .await?
                .ok_or_else(|| Status::not_found(missing))
        }
    }

    pub async fn run_report(&self, run: Run) -> Result<Packed, Status> {
        if let Some(kept) = self.reports.kept(run.id) {
            return Ok(kept);
        }
        let turn = self.reports.turn().await;
        let stored = self.store.load(run).await?;
        turn.make(move || fleet_diagnosis::judge(&stored.run, &stored.evidence))
            .await
    }

    /// A view of the state of those nodes.
    pub async fn fleet_view<T: Send + 'static>(
        &self,
        selection: &str,
        view: impl FnOnce(Report) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.reports.turn().await;
        let nodes: Vec<_> = self
            .store
            .nodes()
            .await?
            .into_iter()
            .map(|it| it.0)
            .collect();
        let wanted = crate::scope::resolve(selection, "", &nodes.iter().collect::<Vec<_>>())?;
        let wanted: std::collections::HashSet<_> = wanted.into_iter().map(|it| it.node).collect();
        let ledger = self.fleet.state().await;
        turn.work(move || {
            let report = ledger.report(&nodes, |node| wanted.contains(&node.node), unix_ms());
            drop(ledger);
            view(report)
        })
        .await
    }

    pub async fn card_life(&self, name: String) -> Result<Packed, Status> {
        let turn = self.reports.turn().await;
        let mut events = self.store.card_events().await?;
        let mut outcomes = Vec::new();
        let uuid = match CardHistories::new(&events).find(&name)[..] {
            [] => None,
            [only] => Some(only.to_owned()),
            ref several => {
                return Err(Status::invalid_argument(format!(
                    "{name} fits {} cards: give more of it",
                    several.len()
                )));
            }
        };
        let is_meant = |card: &outcome::Card| match &uuid {
            Some(uuid) => card.uuid == *uuid,
            None => !name.is_empty() && (card.device == name || card.uuid == name),
        };
        self.store
            .each_outcome(|it| outcomes.extend(Some(it).filter(|it| it.cards.iter().any(is_meant))))
            .await?;
        events.retain(|event| Some(&event.uuid) == uuid.as_ref());
        let in_outcomes = outcomes
            .iter()
            .flat_map(|it| &it.cards)
            .rfind(|card| is_meant(card));
        let life = fleet_diagnosis::history_of(&events, &outcomes)
            .or_else(|| fleet_diagnosis::history_in_outcomes(in_outcomes?, &outcomes));
        let life = life.ok_or_else(|| {
            Status::not_found(format!(
                "no agent has seen a card {name}. Give a UUID, a serial, or an id such as n01/gpu0"
            ))
        })?;
        let simulated = self
            .store
            .node(ids::node_of(&life.device))
            .await?
            .as_ref()
            .is_some_and(Inventory::simulated);
        turn.make(move || CardHistory { simulated, ..life }).await
    }
}
