//! The service for operators. It checks each caller's role, passes what is live on to the executor,
//! and reads what is past from the store.

use fleet_diagnosis::OutcomeTable;
use fleet_platform::unix_ms;
use fleet_proto::ids::RunId;
use fleet_proto::*;
use fleet_rpc::control_server::Control;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendError;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream, WatchStream};
use tonic::{Request as Call, Response, Status};

use super::{Answer, Services, items, row_limit, to_the_end};
use crate::access::{Caller, Items};
use crate::error::invalid_argument;
use crate::executor::Request;
use crate::reports::{self, Packed};
use crate::store::Store;

const MAX_FACTORS: usize = 128;
const MAX_OUTCOME_ID_BYTES: usize = 256;
/// The most observations in one message of `GetHistory`.
const HISTORY_PIECE: usize = 512;

fn in_pieces(caller: &Caller, report: Packed) -> Answer<Items<ReportPiece>> {
    let pieces = tokio_stream::iter(reports::pieces(report)?);
    Ok(Response::new(caller.guard(pieces)))
}

fn is_well_formed(outcome: &Outcome) -> bool {
    (1..=MAX_OUTCOME_ID_BYTES).contains(&outcome.id.len())
        && !outcome.cards.is_empty()
        && outcome
            .cards
            .iter()
            .all(|card| card.factors.len() <= MAX_FACTORS)
}

/// Sends each node's observations, in pieces. It stops when the reader goes away.
async fn send_histories(
    store: Store,
    nodes: Vec<Node>,
    since_ms: u64,
    reader: mpsc::Sender<Result<NodeHistory, Status>>,
) -> Result<(), SendError<Result<NodeHistory, Status>>> {
    for node in nodes {
        let name = node
            .inventory
            .as_ref()
            .map_or("", |inventory| &inventory.node);
        let observations = match store.history(name, since_ms).await {
            Ok(observations) => observations,
            Err(error) => return reader.send(Err(error.into())).await,
        };
        let mut pieces: Vec<_> = observations.chunks(HISTORY_PIECE).collect();
        if pieces.is_empty() {
            // A node that has seen nothing is still listed.
            pieces.push(&[]);
        }
        for piece in pieces {
            let history = NodeHistory {
                inventory: node.inventory.clone(),
                online: node.online,
                last_seen_unix_ms: node.last_seen_unix_ms,
                observations: piece.into(),
            };
            reader.send(Ok(history)).await?;
        }
    }
    Ok(())
}

#[tonic::async_trait]
impl Control for Services {
    type ListNodesStream = Items<Node>;
    type ListRunsStream = Items<Run>;
    type WatchRunStream = Items<Progress>;
    type GetReportStream = Items<ReportPiece>;
    type ListVerdictsStream = Items<NodeVerdict>;
    type GetFleetStream = Items<ReportPiece>;
    type SignOffStream = Items<ReportPiece>;
    type AcknowledgeStream = Items<AcknowledgedFinding>;
    type AnalyzeStream = Items<ReportPiece>;
    type ListUntimedOutcomesStream = Items<UntimedOutcome>;
    type GetCardLifeStream = Items<ReportPiece>;
    type GetHistoryStream = Items<NodeHistory>;
    type LookAtJobsStream = Items<NodeSnapshot>;
    type ListDueStream = Items<DueNode>;

    async fn list_due(&self, call: Call<ListDueRequest>) -> Answer<Items<DueNode>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let due = self.due_nodes(call.into_inner().policy).await?;
        Ok(items(&caller, due))
    }

    async fn look_at_jobs(&self, call: Call<LookRequest>) -> Answer<Items<NodeSnapshot>> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let caller = caller.with_sight_of_jobs()?;
        let mut request = call.into_inner();
        request.user = caller.name(&request.user);
        let snapshots = self.ask(|reply| Request::Look(request, reply)).await?;
        let snapshots = UnboundedReceiverStream::new(snapshots).map(Ok);
        Ok(Response::new(caller.guard(snapshots)))
    }

    async fn get_history(&self, call: Call<HistoryRequest>) -> Answer<Self::GetHistoryStream> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let HistoryRequest { nodes, period_ms } = call.into_inner();
        let nodes = self.ask(|reply| Request::Nodes(nodes, reply)).await?;
        let nodes = nodes.into_nodes().collect();
        let since_ms = unix_ms().saturating_sub(period_ms);
        let (reader, stream) = mpsc::channel(4);
        tokio::spawn(send_histories(self.store.clone(), nodes, since_ms, reader));
        Ok(Response::new(caller.guard(ReceiverStream::new(stream))))
    }

    async fn list_nodes(&self, call: Call<ListNodesRequest>) -> Answer<Items<Node>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let selection = call.into_inner().nodes;
        let nodes = self.ask(|reply| Request::Nodes(selection, reply)).await?;
        let nodes = tokio_stream::iter(nodes.into_nodes()).map(Ok);
        Ok(Response::new(caller.guard(nodes)))
    }

    async fn preview_run(&self, call: Call<PreviewRunRequest>) -> Answer<RunPreview> {
        self.caller(&call)?.with_role(Role::Viewer)?;
        let spec = call.into_inner().spec.map(Box::new);
        let preview = self.ask(|reply| Request::Preview(spec, reply)).await?;
        Ok(Response::new(preview))
    }

    async fn plan_retest(&self, call: Call<PlanRetestRequest>) -> Answer<BurnInSpec> {
        self.caller(&call)?.with_role(Role::Viewer)?;
        let PlanRetestRequest { run, only } = call.into_inner();
        let run = self.find(run).await?;
        let mut open = Vec::new();
        if !only.is_empty() {
            open = self.fleet_view("all", |state| Ok(state.findings)).await?;
        }
        let packed = self.run_report(run.clone()).await?;
        let plan = move || {
            let report = reports::unpack(&packed)?;
            Ok(crate::rerun::spec(&run, &report, &open, &only))
        };
        match self.reports.turn().await.work(plan).await? {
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
        let caller = if is_job { caller.with_jobs()? } else { caller };
        request.user = caller.name(&request.user);
        if let Some(spec) = &mut request.spec {
            spec.rolling = None;
        }
        let run = self
            .ask(|reply| Request::Start(Box::new(request), reply))
            .await?;
        Ok(Response::new(run))
    }

    async fn add_outcomes(&self, call: Call<AddOutcomesRequest>) -> Answer<AddedOutcomes> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let outcomes = call.into_inner().outcomes;
        if !outcomes.iter().all(is_well_formed) {
            return Err(Status::invalid_argument(format!(
                "an outcome needs a node and an id of up to {MAX_OUTCOME_ID_BYTES} bytes, \
                 and has up to {MAX_FACTORS} factors"
            )));
        }
        let actor = caller.name("");
        let added = self.store.add_outcomes(&outcomes, Some(&actor)).await?;
        Ok(Response::new(AddedOutcomes { added }))
    }

    async fn list_untimed_outcomes(
        &self,
        call: Call<ListUntimedOutcomesRequest>,
    ) -> Answer<Items<UntimedOutcome>> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let _turn = self.reports.turn().await;
        Ok(items(&caller, self.store.untimed_outcomes().await?))
    }

    async fn retire_outcomes(&self, call: Call<RetireOutcomesRequest>) -> Answer<RetiredOutcomes> {
        let caller = self.caller(&call)?.with_role(Role::Operator)?;
        let ids = call.into_inner().ids;
        let prefix = Outcome::UNTIMED_ID_PREFIX;
        if !ids.iter().all(|id| id.starts_with(prefix)) {
            return Err(Status::invalid_argument(format!(
                "only an outcome whose id starts with {prefix} can be retired"
            )));
        }
        let retired = self.store.retire_outcomes(&ids, &caller.name("")).await?;
        Ok(Response::new(RetiredOutcomes { retired }))
    }

    async fn forget_nodes(&self, call: Call<ForgetNodesRequest>) -> Answer<ForgottenNodes> {
        let caller = self.caller(&call)?.with_role(Role::Admin)?;
        let services = self.clone();
        let names = call.into_inner().nodes;
        // No node's name has a slash.
        if names.contains('/') {
            return to_the_end(async move {
                let ports = services
                    .fleet
                    .forget_ports(&caller.name(""), &names)
                    .await?;
                Ok(ForgottenNodes { nodes: 0, ports })
            })
            .await;
        }
        let nodes = Selection::parse_names(&names).map_err(invalid_argument)?;
        to_the_end(async move {
            let enrolled = nodes
                .iter()
                .filter(|name| services.access.knows_node(name))
                .cloned()
                .collect();
            services
                .ask(|reply| Request::Forget {
                    nodes: nodes.clone(),
                    enrolled,
                    reply,
                })
                .await?;
            services.fleet.forget(&nodes).await?;
            services.access.forget(&caller.name(""), &nodes).await?;
            Ok(ForgottenNodes {
                nodes: nodes.len() as u32,
                ports: 0,
            })
        })
        .await
    }

    async fn analyze(&self, call: Call<AnalyzeRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let turn = self.reports.turn().await;
        let ignored = call.into_inner().ignore;
        let mut table = OutcomeTable::default();
        let add = |mut outcome: Outcome| {
            outcome.leave_out(&ignored);
            table.add(&outcome);
        };
        self.store.each_outcome(add).await?;
        let events = self.store.card_events().await?;
        let nodes = self.store.nodes().await?;
        let simulated = nodes.iter().any(|(node, _)| node.simulated());
        let report = move || fleet_diagnosis::Report {
            simulated,
            ..fleet_diagnosis::analyze("the store", table, &events)
        };
        in_pieces(&caller, turn.make(report).await?)
    }

    async fn get_card_life(&self, call: Call<CardLifeRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let turn = self.reports.turn().await;
        let history = self.history(call.get_ref()).await?;
        in_pieces(&caller, turn.make(move || history).await?)
    }

    async fn get_fleet(&self, call: Call<ListNodesRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let selection = call.into_inner().nodes;
        let state = self
            .fleet_view(&selection, |report| reports::pack(&report))
            .await?;
        in_pieces(&caller, state)
    }

    async fn sign_off(&self, call: Call<SignOffRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let request = call.into_inner();
        let requirement = super::views::requirement_of(&request)?;
        let state = self
            .sign_off_view(&request.nodes, requirement, |report| reports::pack(&report))
            .await?;
        in_pieces(&caller, state)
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
        let change = async move { fleet.acknowledge(&actor, call.get_ref()).await };
        let findings = to_the_end(change).await?.into_inner();
        let describe = |finding: &fleet_diagnosis::Finding| AcknowledgedFinding {
            id: finding
                .open
                .as_ref()
                .map(|open| open.id.clone())
                .unwrap_or_default(),
            code: finding.code.clone(),
            title: fleet_report::title(finding),
        };
        Ok(items(&caller, findings.iter().map(describe).collect()))
    }

    async fn list_runs(&self, call: Call<ListRunsRequest>) -> Answer<Items<Run>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let runs = self.store.runs(row_limit(call.into_inner().limit)).await?;
        Ok(items(&caller, runs))
    }

    async fn watch_run(&self, call: Call<RunRequest>) -> Answer<Items<Progress>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let id = self.find(call.into_inner().run).await?.id;
        if let Some(progress) = self.ask(|reply| Request::Watch(RunId(id), reply)).await? {
            let changes = WatchStream::from_changes(progress).map(Ok);
            return Ok(Response::new(caller.guard(changes)));
        }
        // It is read again, because it may have ended since it was found.
        let ended = Progress {
            run: Some(self.find(id).await?),
            ..Progress::default()
        };
        Ok(items(&caller, vec![ended]))
    }

    async fn cancel_run(&self, call: Call<RunRequest>) -> Answer<Run> {
        let actor = self.caller(&call)?.with_role(Role::Operator)?.name("");
        let id = self.find(call.into_inner().run).await?.id;
        let request = |reply| Request::Cancel {
            run: RunId(id),
            actor,
            reply,
        };
        let run = match self.ask(request).await? {
            Some(cancelling) => cancelling,
            None => self.find(id).await?,
        };
        Ok(Response::new(run))
    }

    async fn get_report(&self, call: Call<RunRequest>) -> Answer<Items<ReportPiece>> {
        let caller = self.caller(&call)?.with_role(Role::Viewer)?;
        let run = self.find(call.into_inner().run).await?;
        in_pieces(&caller, self.run_report(run).await?)
    }
}
