//! The gRPC services. They check and pass on requests, and read what is past from the store.

use std::pin::Pin;
use std::time::Duration;

use fleet_diagnosis::{Lives, Sheet};
use fleet_proto::agent_message::Message as FromAgent;
use fleet_proto::agents_server::Agents;
use fleet_proto::control_server::Control;
use fleet_proto::*;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request as Call, Response, Status, Streaming};

use crate::executor::{Reply, Request};
use crate::store::{self, Store};

const HELLO_DEADLINE: Duration = Duration::from_secs(10);
const ORDERS_QUEUED: usize = 1024;
const MAX_FACTORS: usize = 128;
const HISTORY_PIECE: usize = 512;
const REPORT_PIECE_BYTES: usize = 256 << 10;

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Services {
    pub executor: mpsc::Sender<Request>,
    pub store: Store,
}

impl From<crate::Error> for Status {
    fn from(error: crate::Error) -> Self {
        Self::internal(error.to_string())
    }
}

fn items<T: Send + 'static>(items: Vec<T>) -> Response<Items<T>> {
    Response::new(Box::pin(tokio_stream::iter(items).map(Ok)))
}

/// Works a report out on a thread of its own, and gives its JSON.
async fn in_pieces<T: serde::Serialize>(
    make: impl FnOnce() -> T + Send + 'static,
) -> Answer<Items<ReportPiece>> {
    let json =
        tokio::task::spawn_blocking(move || serde_json::to_vec(&make())).await.ok().and_then(Result::ok);
    let json = json.ok_or_else(|| Status::internal("the report could not be made"))?;
    Ok(items(json.chunks(REPORT_PIECE_BYTES).map(|piece| ReportPiece { json: piece.into() }).collect()))
}

impl Services {
    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.executor.send(request(reply)).await.ok();
        answer.await.map_err(|_| Status::unavailable("the coordinator is stopping"))?
    }

    async fn find(&self, id: u64) -> Result<Run, Status> {
        let newest = self
            .store
            .runs(1)
            .await?
            .pop()
            .ok_or_else(|| Status::not_found("there is no run yet: start one with `fleetctl burn-in`"))?;
        let missing =
            format!("there is no run {id}: the newest is {}, and `fleetctl runs` lists them", newest.id);
        if id == 0 { Ok(newest) } else { self.store.run(id).await?.ok_or_else(|| Status::not_found(missing)) }
    }

    /// Waiting for room in the executor's queue holds back this agent alone.
    async fn relay(self, node: String, source: String, session: u64, mut incoming: Streaming<AgentMessage>) {
        while let Ok(Some(AgentMessage { message })) = incoming.message().await {
            let Some(FromAgent::Event(Event { sequence, observation: bytes })) = message else { continue };
            // What cannot be decoded is still stored, under no task, so that it is acknowledged and not sent for ever.
            let observation = Observation::decode(&*bytes).unwrap_or_default();
            let event =
                store::Event { node: node.clone(), source: source.clone(), sequence, bytes, observation };
            if self.executor.send(Request::Event(Box::new(event))).await.is_err() {
                return;
            }
        }
        self.executor.send(Request::Leave { node, session }).await.ok();
    }
}

#[tonic::async_trait]
impl Agents for Services {
    type SessionStream = ReceiverStream<Result<CoordinatorMessage, Status>>;

    async fn session(&self, call: Call<Streaming<AgentMessage>>) -> Answer<Self::SessionStream> {
        let mut incoming = call.into_inner();
        let first = tokio::time::timeout(HELLO_DEADLINE, incoming.message()).await;
        let Ok(Ok(Some(AgentMessage { message: Some(FromAgent::Hello(hello)) }))) = first else {
            return Err(Status::invalid_argument("a session begins with a hello"));
        };
        let (node, source) = (
            hello.inventory.as_ref().map(|inventory| inventory.node.clone()).unwrap_or_default(),
            hello.start_id.clone(),
        );
        let ((orders, outgoing), (answer, joined), services) =
            (mpsc::channel(ORDERS_QUEUED), oneshot::channel(), self.clone());
        // On a task of its own: if this call is dropped half way, the node must still be seen to leave.
        tokio::spawn(async move {
            let session = services.ask(|reply| Request::Join(Box::new(hello), orders, reply)).await;
            answer.send(session.clone()).ok();
            if let Ok(session) = session {
                services.relay(node, source, session, incoming).await;
            }
        });
        joined.await.map_err(|_| Status::unavailable("the coordinator is stopping"))??;
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

#[tonic::async_trait]
impl Control for Services {
    type ListNodesStream = Items<Node>;
    type ListRunsStream = Items<Run>;
    type WatchRunStream = Items<Progress>;
    type GetReportStream = Items<ReportPiece>;
    type AnalyzeStream = Items<ReportPiece>;
    type GetCardLifeStream = Items<ReportPiece>;
    type GetHistoryStream = ReceiverStream<Result<NodeHistory, Status>>;

    async fn get_history(&self, call: Call<HistoryRequest>) -> Answer<Self::GetHistoryStream> {
        let HistoryRequest { nodes, period_ms } = call.into_inner();
        let nodes = self.ask(|reply| Request::Nodes(nodes, reply)).await?;
        let (store, since_ms, (pieces, stream)) =
            (self.store.clone(), unix_ms().saturating_sub(period_ms), mpsc::channel(4));
        tokio::spawn(async move {
            for Node { inventory, online, last_seen_unix_ms, .. } in nodes {
                let observations =
                    match store.history(inventory.as_ref().map_or("", |it| &it.node), since_ms).await {
                        Ok(observations) => observations,
                        Err(error) => return pieces.send(Err(error.into())).await,
                    };
                for part in
                    observations.chunks(HISTORY_PIECE).chain(observations.is_empty().then_some(&[][..]))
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
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn list_nodes(&self, call: Call<ListNodesRequest>) -> Answer<Items<Node>> {
        self.ask(|reply| Request::Nodes(call.into_inner().nodes, reply)).await.map(items)
    }

    async fn preview_run(&self, call: Call<PreviewRunRequest>) -> Answer<RunPreview> {
        self.ask(|reply| Request::Preview(call.into_inner().spec, reply)).await.map(Response::new)
    }

    async fn start_run(&self, call: Call<StartRunRequest>) -> Answer<Run> {
        let peer = call.extensions().get::<UdsConnectInfo>().and_then(|peer| peer.peer_cred);
        let mut request = call.into_inner();
        request.user = text::printable(&text::shorten(&request.user, 64))
            + &peer.map(|it| format!(" (uid {})", it.uid())).unwrap_or_default();
        self.ask(|reply| Request::Start(Box::new(request), reply)).await.map(Response::new)
    }

    async fn add_outcomes(&self, call: Call<AddOutcomesRequest>) -> Answer<AddedOutcomes> {
        let outcomes = call.into_inner().outcomes;
        let whole = |it: &Outcome| {
            !it.id.is_empty()
                && !it.cards.is_empty()
                && it.cards.iter().all(|card| card.factors.len() <= MAX_FACTORS)
        };
        if !outcomes.iter().all(whole) {
            return Err(Status::invalid_argument(format!(
                "an outcome needs an id and a node, and has up to {MAX_FACTORS} factors"
            )));
        }
        self.ask(|reply| Request::AddOutcomes(outcomes, reply))
            .await
            .map(|added| Response::new(AddedOutcomes { added }))
    }

    async fn analyze(&self, call: Call<AnalyzeRequest>) -> Answer<Items<ReportPiece>> {
        let (ignored, mut sheet) = (call.into_inner().ignore, Sheet::default());
        let add = |mut outcome: Outcome| {
            outcome.cards.iter_mut().for_each(|card| card.factors.retain(|name, _| !ignored.contains(name)));
            sheet.add(&outcome);
        };
        self.store.each_outcome(add).await?;
        let (events, nodes) = (self.store.card_events().await?, self.store.nodes().await?);
        let simulated = nodes.iter().any(|(node, _)| node.simulated());
        in_pieces(move || fleet_diagnosis::Report {
            simulated,
            ..fleet_diagnosis::analyze("the store", sheet, &events)
        })
        .await
    }

    async fn get_card_life(&self, call: Call<CardLifeRequest>) -> Answer<Items<ReportPiece>> {
        let (name, mut events, mut outcomes) =
            (call.into_inner().card, self.store.card_events().await?, Vec::new());
        let is_named = |card: &outcome::Card| !name.is_empty() && (card.device == name || card.uuid == name);
        let uuid = match Lives::new(&events).find(&name)[..] {
            [only] => only.to_owned(),
            [] => {
                self.store
                    .each_outcome(|it| outcomes.extend(Some(it).filter(|it| it.cards.iter().any(is_named))))
                    .await?;
                let card = outcomes.iter().flat_map(|it| &it.cards).rfind(|card| is_named(card)).cloned();
                let card = card.ok_or_else(|| {
                    Status::not_found(format!(
                        "no agent has seen a card {name}. Give a UUID, a serial, or an id such as n01/gpu0"
                    ))
                })?;
                return in_pieces(move || fleet_diagnosis::life_in_outcomes(&card, &outcomes)).await;
            }
            ref several => {
                return Err(Status::invalid_argument(format!(
                    "{name} fits {} cards: give more of it",
                    several.len()
                )));
            }
        };
        events.retain(|event| event.uuid == uuid);
        self.store
            .each_outcome(|it| {
                outcomes.extend(Some(it).filter(|it| it.cards.iter().any(|card| card.uuid == uuid)))
            })
            .await?;
        in_pieces(move || fleet_diagnosis::life_of(&events, &outcomes)).await
    }

    async fn list_runs(&self, call: Call<ListRunsRequest>) -> Answer<Items<Run>> {
        let limit = Some(call.into_inner().limit).filter(|&limit| limit > 0);
        Ok(items(self.store.runs(limit.unwrap_or(u32::MAX)).await?))
    }

    async fn watch_run(&self, call: Call<RunRequest>) -> Answer<Items<Progress>> {
        let id = self.find(call.into_inner().run).await?.id;
        Ok(match self.ask(|reply| Request::Watch(id, reply)).await? {
            Some(progress) => Response::new(Box::pin(WatchStream::from_changes(progress).map(Ok))),
            None => items(vec![Progress { run: Some(self.find(id).await?), ..Progress::default() }]),
        })
    }

    async fn cancel_run(&self, call: Call<RunRequest>) -> Answer<Run> {
        let id = self.find(call.into_inner().run).await?.id;
        Ok(Response::new(match self.ask(|reply| Request::Cancel(id, reply)).await? {
            Some(run) => run,
            None => self.find(id).await?,
        }))
    }

    async fn get_report(&self, call: Call<RunRequest>) -> Answer<Items<ReportPiece>> {
        let stored = self.store.load(self.find(call.into_inner().run).await?).await?;
        in_pieces(move || fleet_diagnosis::judge(&stored.run, &stored.evidence)).await
    }
}
