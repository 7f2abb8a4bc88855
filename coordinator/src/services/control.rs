//! The service for operators. It checks and passes on requests, and reads what is past from the store.

use fleet_diagnosis::OutcomeTable;
use fleet_platform::unix_ms;
use fleet_proto::*;
use fleet_rpc::control_server::Control;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{Request as Call, Response, Status};

use super::{Answer, Services, items, to_the_end};
use crate::access::{Caller, Items};
use crate::executor::Request;
use crate::reports::{self, Packed};

const MAX_FACTORS: usize = 128;
const MAX_OUTCOME_ID_BYTES: usize = 256;
const HISTORY_PIECE: usize = 512;

fn in_pieces(caller: &Caller, report: Packed) -> Answer<Items<ReportPiece>> {
    Ok(Response::new(
        caller.guard(tokio_stream::iter(reports::pieces(report)?)),
    ))
}

#[tonic::async_trait]
impl Control for Services {
    type ListNodesStream = Items<Node>;
    type ListRunsStream = Items<Run>;
    type WatchRunStream = Items<Progress>;
    type GetReportStream = Items<ReportPiece>;
    type ListVerdictsStream = Items<NodeVerdict>;
    type GetFleetStream = Items<ReportPiece>;
    type AcknowledgeStream = Items<AcknowledgedFinding>;
    type AnalyzeStream = Items<ReportPiece>;
    type GetCardLifeStream = Items<ReportPiece>;
    type GetHistoryStream = Items<NodeHistory>;

    async fn get_history(&self, call: Call<HistoryRequest>) -> Answer<Self::GetHistoryStream> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let HistoryRequest { nodes, period_ms } = call.into_inner();
        let nodes = self.ask(|reply| Request::Nodes(nodes, reply)).await?;
        let store = self.store.clone();
        let since_ms = unix_ms().saturating_sub(period_ms);
        let (pieces, stream) = mpsc::channel(4);
        tokio::spawn(async move {
            for Node {
                inventory,
                online,
                last_seen_unix_ms,
                ..
            } in nodes
            {
                let observations = match store
                    .history(inventory.as_ref().map_or("", |it| &it.node), since_ms)
                    .await
                {
                    Ok(observations) => observations,
                    Err(error) => return pieces.send(Err(error.into())).await,
                };
                for part in observations
                    .chunks(HISTORY_PIECE)
                    .chain(observations.is_empty().then_some(&[][..]))
                {
                    pieces
                        .send(Ok(NodeHistory {
                            inventory: inventory.clone(),
                            online,
                            last_seen_unix_ms,
                            observations: part.into(),
                        }))
                        .await?;
                }
            }
            Ok(())
        });
        Ok(Response::new(caller.guard(ReceiverStream::new(stream))))
    }

    async fn list_nodes(&self, call: Call<ListNodesRequest>) -> Answer<Items<Node>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        Ok(items(
            &caller,
            self.ask(|reply| Request::Nodes(call.into_inner().nodes, reply))
                .await?,
        ))
    }

    async fn preview_run(&self, call: Call<PreviewRunRequest>) -> Answer<RunPreview> {
        self.caller(&call)?.with_role(Role::Viewer)?;
        self.ask(|reply| Request::Preview(call.into_inner().spec.map(Box::new), reply))
            .await
            .map(Response::new)
    }

    async fn plan_retest(&self, call: Call<PlanRetestRequest>) -> Answer<BurnInSpec> {
        self.caller(&call)?.with_role(Role::Viewer)?;
        let PlanRetestRequest { run, only } = call.into_inner();
        let run = self.find(run).await?;
        let open = self.fleet_view("all", |state| Ok(state.findings)).await?;

        let turn = self.reports.turn().await;
        let stored = self.store.load(run).await?;
        let plan = move || {
            let report = fleet_diagnosis::judge(&stored.run, &stored.evidence);
            Ok(crate::rerun::spec(&stored.run, &report, &open, &only))
        };
        match turn.work(plan).await? {
            Ok(spec) => Ok(Response::new(spec)),
            Err(refusal) => Err(Status::failed_precondition(refusal.to_string())),
        }
    }

    async fn start_run(&self, call: Call<StartRunRequest>) -> Answer<Run> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let mut request = call.into_inner();
        let is_job = request
            .spec
            .as_ref()
            .is_some_and(|spec| spec.burn_in().is_none());
        request.user = if is_job { caller.with_jobs()? } else { caller }.name(&request.user);
        self.ask(|reply| Request::Start(Box::new(request), reply))
            .await
            .map(Response::new)
    }

    async fn add_outcomes(&self, call: Call<AddOutcomesRequest>) -> Answer<AddedOutcomes> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let outcomes = call.into_inner().outcomes;
        let whole = |it: &Outcome| {
            (1..=MAX_OUTCOME_ID_BYTES).contains(&it.id.len())
                && !it.cards.is_empty()
                && it
                    .cards
                    .iter()
                    .all(|card| card.factors.len() <= MAX_FACTORS)
        };
        if !outcomes.iter().all(whole) {
            return Err(Status::invalid_argument(format!(
                "an outcome needs a node and an id of up to {MAX_OUTCOME_ID_BYTES} bytes, and has up to {MAX_FACTORS} factors"
            )));
        }
        Ok(Response::new(AddedOutcomes {
            added: self
                .store
                .add_outcomes(&outcomes, Some(&caller.name("")))
                .await?,
        }))
    }

    async fn forget_nodes(&self, call: Call<ForgetNodesRequest>) -> Answer<ForgottenNodes> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let services = self.clone();
        let nodes =
            Selection::parse_names(&call.into_inner().nodes).map_err(Status::invalid_argument)?;
        to_the_end(async move {
            let enrolled = nodes
                .iter()
                .filter(|name| services.access.knows_node(name))
                .cloned()
                .collect();
            services
                .ask(|reply| Request::Forget(nodes.clone(), enrolled, reply))
                .await?;
            services.fleet.forget(&nodes).await?;
            services.access.forget(&caller.name(""), &nodes).await?;
            Ok(ForgottenNodes {
                nodes: nodes.len() as u32,
            })
        })
        .await
    }

    async fn analyze(&self, call: Call<AnalyzeRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let turn = self.reports.turn().await;
        let ignored = call.into_inner().ignore;
        let mut sheet = OutcomeTable::default();
        let add = |mut outcome: Outcome| {
            outcome
                .cards
                .iter_mut()
                .for_each(|card| card.factors.retain(|name, _| !ignored.contains(name)));
            sheet.add(&outcome);
        };
        self.store.each_outcome(add).await?;
        let events = self.store.card_events().await?;
        let nodes = self.store.nodes().await?;
        let simulated = nodes.iter().any(|(node, _)| node.simulated());
        let report = move || fleet_diagnosis::Report {
            simulated,
            ..fleet_diagnosis::analyze("the store", sheet, &events)
        };
        in_pieces(&caller, turn.make(report).await?)
    }

    async fn get_card_life(&self, call: Call<CardLifeRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        in_pieces(&caller, self.card_life(call.into_inner().card).await?)
    }

    async fn get_fleet(&self, call: Call<ListNodesRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        in_pieces(
            &caller,
            self.fleet_view(&call.into_inner().nodes, |report| reports::pack(&report))
                .await?,
        )
    }

    async fn list_verdicts(&self, call: Call<ListVerdictsRequest>) -> Answer<Items<NodeVerdict>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let _turn = self.reports.turn().await;
        Ok(items(&caller, self.fleet.verdicts().await?))
    }

    async fn acknowledge(
        &self,
        call: Call<AcknowledgeRequest>,
    ) -> Answer<Items<AcknowledgedFinding>> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let fleet = self.fleet.clone();
        let actor = caller.name(&call.get_ref().user);
        let findings = to_the_end(async move { fleet.acknowledge(&actor, call.get_ref()).await })
            .await?
            .into_inner();
        let describe = |it: &fleet_diagnosis::Finding| AcknowledgedFinding {
            id: it
                .open
                .as_ref()
                .map(|open| open.id.clone())
                .unwrap_or_default(),
            code: it.code.clone(),
            title: fleet_report::title(it),
        };
        Ok(items(&caller, findings.iter().map(describe).collect()))
    }

    async fn list_runs(&self, call: Call<ListRunsRequest>) -> Answer<Items<Run>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let limit = Some(call.into_inner().limit).filter(|&limit| limit > 0);
        Ok(items(
            &caller,
            self.store.runs(limit.unwrap_or(u32::MAX)).await?,
        ))
    }

    async fn watch_run(&self, call: Call<RunRequest>) -> Answer<Items<Progress>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;

        let id = self.find(call.into_inner().run).await?.id;
        Ok(match self.ask(|reply| Request::Watch(id, reply)).await? {
            Some(progress) => {
                Response::new(caller.guard(WatchStream::from_changes(progress).map(Ok)))
            }
            None => items(
                &caller,
                vec![Progress {
                    run: Some(self.find(id).await?),
                    ..Progress::default()
                }],
            ),
        })
    }

    async fn cancel_run(&self, call: Call<RunRequest>) -> Answer<Run> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;

        let id = self.find(call.into_inner().run).await?.id;
        Ok(Response::new(
            match self
                .ask(|reply| Request::Cancel {
                    run: id,
                    actor: caller.name(""),
                    reply,
                })
                .await?
            {
                Some(run) => run,
                None => self.find(id).await?,
            },
        ))
    }

    async fn get_report(&self, call: Call<RunRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        in_pieces(
            &caller,
            self.run_report(self.find(call.into_inner().run).await?)
                .await?,
        )
    }
}
