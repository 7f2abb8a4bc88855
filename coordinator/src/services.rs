//! The gRPC services. They check and pass on requests, and read what is past from the store.

use std::pin::Pin;
use std::time::Duration;

use fleet_proto::agent_message::Message as FromAgent;
use fleet_proto::agents_server::Agents;
use fleet_proto::control_server::Control;
use fleet_proto::*;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tokio_stream::{Stream, StreamExt};
use tonic::{Request as Call, Response, Status, Streaming};

use crate::executor::{Reply, Request};
use crate::store::{self, Store};

const HELLO_DEADLINE: Duration = Duration::from_secs(10);
const ORDERS_QUEUED: usize = 1024;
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
        self.ask(|reply| Request::Start(Box::new(call.into_inner()), reply)).await.map(Response::new)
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
        let report = tokio::task::spawn_blocking(move || {
            serde_json::to_vec(&fleet_diagnosis::judge(&stored.run, &stored.evidence))
        });
        let json = report
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| Status::internal("the report could not be made"))?;
        Ok(items(json.chunks(REPORT_PIECE_BYTES).map(|piece| ReportPiece { json: piece.into() }).collect()))
    }
}
