//! Carries out the coordinator's orders for a look, beside the agent's tasks.

use fleet_proto::agent_message::Message as Said;
use fleet_proto::gap::Kind;
use fleet_proto::{AgentMessage, LookAnswer, LookOrder, NodeSnapshot};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Cards;
use crate::{Config, Jobs};

const MOST_LOOKS_AT_ONCE: usize = 4;

/// The looks that are going on. They end when this is dropped.
#[derive(Default)]
pub(crate) struct Looks(JoinSet<()>);

impl Looks {
    /// Starts a look. Its answer goes straight to `stream`, so that it never reaches the spool.
    pub(crate) fn start(
        &mut self,
        order: LookOrder,
        config: &Config,
        cards: Cards,
        stream: &mpsc::Sender<AgentMessage>,
    ) {
        while self.0.try_join_next().is_some() {}
        let id = order.id;
        let answer = move |snapshot| AgentMessage {
            message: Some(Said::LookAnswer(Box::new(LookAnswer {
                id,
                snapshot: Some(snapshot),
            }))),
        };
        if let Some(reason) = self.obstacle(config) {
            let refusal = NodeSnapshot::missing(&config.node, reason);
            stream.try_send(answer(refusal)).ok();
            return;
        }
        tracing::info!("looking at the running jobs, as the coordinator asks");
        let look = order.look.unwrap_or_default();
        let config = config.clone();
        let stream = stream.clone();
        self.0.spawn(async move {
            tokio::select! {
                snapshot = super::take(&config, &look, None, cards) => {
                    stream.send(answer(snapshot)).await.ok();
                }
                () = stream.closed() => {}
            }
        });
    }

    /// The coordinator checks the right too, but it is the node's to give.
    fn obstacle(&self, config: &Config) -> Option<Kind> {
        if matches!(config.jobs, Jobs::Refused) {
            return Some(Kind::JobsNotAllowed);
        }
        (self.0.len() >= MOST_LOOKS_AT_ONCE).then_some(Kind::AgentBusy)
    }
}
