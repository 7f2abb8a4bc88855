//! The state of the fleet, in memory and in the store. Its lock is always taken before the store's.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fleet_diagnosis::{Acknowledgement, Finding, FleetState, StateUpdate};
use fleet_platform::unix_ms;
use fleet_proto::{AcknowledgeRequest, NodeVerdict, Run, text};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tonic::Status;

use crate::Error;
use crate::store::Store;

const LONGEST_SILENCE_MS: u64 = 366 * 24 * 3600 * 1000;
const LONGEST_REASON: usize = 500;

#[derive(Clone)]
pub struct Fleet {
    ledger: Arc<Mutex<FleetState>>,
    store: Store,
    has_webhook: bool,
    /// Since the verdicts were last asked for: a change in the ledger, and one in some node's cards.
    news: Arc<[AtomicBool; 2]>,
}

impl Fleet {
    pub async fn restore(store: Store, has_webhook: bool) -> Result<Self, Error> {
        Ok(Self {
            ledger: Arc::new(Mutex::new(FleetState::new(store.standings().await?))),
            store,
            has_webhook,
            news: Arc::default(),
        })
    }

    pub async fn state(&self) -> OwnedMutexGuard<FleetState> {
        self.ledger.clone().lock_owned().await
    }

    async fn ledger_to_change(&self) -> OwnedMutexGuard<FleetState> {
        let ledger = self.state().await;
        self.news[0].store(true, Ordering::SeqCst);
        ledger
    }

    pub fn note_new_hardware(&self) {
        self.news[1].store(true, Ordering::SeqCst);
    }

    /// Whether the ledger has changed since it was last asked, or with `or_hardware`, any node's cards.
    pub fn take_news(&self, or_hardware: bool) -> bool {
        self.news[0].swap(false, Ordering::SeqCst)
            | (or_hardware && self.news[1].swap(false, Ordering::SeqCst))
    }

    pub async fn verdicts(&self) -> Result<Vec<NodeVerdict>, Error> {
        let nodes: Vec<_> = self
            .store
            .nodes()
            .await?
            .into_iter()
            .map(|it| it.0)
            .collect();
        let ledger = self.state().await;
        tokio::task::spawn_blocking(move || ledger.verdicts(&nodes, unix_ms()))
            .await
            .map_err(|_| Error::Reconciler)
    }

    /// A run ends in the transaction that stores its verdicts and queues its news, so a crash repeats neither.
    pub async fn take_in(
        &self,
        words: Vec<StateUpdate>,
        ended: Option<&Run>,
        simulated: bool,
    ) -> Result<(), Error> {
        let mut ledger = self.ledger_to_change().await;
        let changes = ledger.take_in(words);
        let mut writer = self.store.write().await?;
        writer.save_standings(&changes.standings).await?;
        if self.has_webhook && !changes.findings.is_empty() {
            writer
                .queue_webhook(serde_json::to_vec(&fleet_report::chat::message(
                    &changes.findings,
                    simulated,
                ))?)
                .await?;
        }
        if let Some(run) = ended {
            writer.update_run(run).await?;
        }
        writer.commit().await
    }

    pub async fn acknowledge(
        &self,
        actor: &str,
        request: &AcknowledgeRequest,
    ) -> Result<Vec<Finding>, Status> {
        let AcknowledgeRequest {
            name,
            code,
            reason,
            until_unix_ms,
            ..
        } = request;
        if until_unix_ms
            .is_some_and(|until| !(unix_ms() + 1..unix_ms() + LONGEST_SILENCE_MS).contains(&until))
        {
            return Err(Status::invalid_argument(
                "--until must lie in the future, by at most a year",
            ));
        }
        if until_unix_ms.is_some() && !(1..=LONGEST_REASON).contains(&reason.trim().chars().count())
        {
            return Err(Status::invalid_argument(format!(
                "--reason needs from 1 to {LONGEST_REASON} characters"
            )));
        }
        let until = until_unix_ms.map(fleet_diagnosis::timestamp);
        let silence = until.clone().map(|until| Acknowledgement {
            by: actor.into(),
            reason: reason.trim().into(),
            until,
        });
        let nodes: Vec<_> = self
            .store
            .nodes()
            .await?
            .into_iter()
            .map(|it| it.0)
            .collect();
        let mut ledger = self.ledger_to_change().await;
        let changes = ledger.acknowledge(&nodes, name, code, silence);
        let what = text::shorten(format!("{name} {code}").trim(), 200);
        if changes.findings.is_empty() {
            let state = if until.is_some() { "open" } else { "silenced" };
            return Err(Status::not_found(format!(
                "no {state} finding fits {what}; `fleetctl report --latest` lists them"
            )));
        }
        let mut writer = self.store.write().await?;
        writer.save_standings(&changes.standings).await?;
        match until {
            Some(until) => {
                writer
                    .audit(
                        actor,
                        "acknowledge",
                        &format!("{what}, until {until}: {reason}"),
                    )
                    .await?
            }
            None => writer.audit(actor, "unacknowledge", &what).await?,
        }
        Ok(writer.commit().await.map(|()| changes.findings)?)
    }

    pub async fn forget(&self, nodes: &BTreeSet<String>) -> Result<(), Error> {
        let mut ledger = self.ledger_to_change().await;
        let (gone, changed) = ledger.forget(nodes);
        let mut writer = self.store.write().await?;
        for subject in &gone {
            writer.delete_standing(subject).await?;
        }
        writer.save_standings(&changed).await?;
        writer.commit().await
    }
}
