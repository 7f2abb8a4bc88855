//! Keeps the state of the fleet in memory and in the store alike.
//!
//! The state's lock is always taken before the store's.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fleet_diagnosis::{
    Acknowledgement, Finding, FleetState, ForgetPortError, NodeStanding, StateUpdate,
};
use fleet_platform::unix_ms;
use fleet_proto::{AcknowledgeRequest, BurnInSpec, NodeVerdict, Run, text};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tonic::Status;

use crate::Error;
use crate::store::Store;

const LONGEST_SILENCE_MS: u64 = 366 * 24 * 3600 * 1000;
/// In characters.
const LONGEST_REASON: usize = 500;
/// How many characters of what the caller named are repeated in an error or in the audit log.
const LONGEST_NAME: usize = 200;
/// No device's id has more characters.
const LONGEST_ID: usize = 2 * fleet_proto::ids::MAX_NAME_BYTES;

/// A handle on the fleet's state. Its clones share that state.
#[derive(Clone)]
pub struct Fleet {
    state: Arc<Mutex<FleetState>>,
    store: Store,
    has_webhook: bool,
    staleness: Arc<Staleness>,
}

/// The reasons why the verdicts that the reconciler last worked out may be out of date.
#[derive(Default)]
struct Staleness {
    state_changed: AtomicBool,
    hardware_changed: AtomicBool,
}

impl Fleet {
    /// Reads the state from the store. With `has_webhook`, new findings are queued for it.
    pub async fn restore(store: Store, has_webhook: bool) -> Result<Self, Error> {
        let state = FleetState::new(store.device_states().await?);
        Ok(Self {
            state: Arc::new(Mutex::new(state)),
            store,
            has_webhook,
            staleness: Arc::default(),
        })
    }

    /// Locks the state for reading. No run can end until the guard is dropped.
    pub async fn state(&self) -> OwnedMutexGuard<FleetState> {
        self.state.clone().lock_owned().await
    }

    async fn state_to_change(&self) -> OwnedMutexGuard<FleetState> {
        let state = self.state().await;
        // Set under the lock, so that whoever sees the flag then waits for the change itself.
        self.staleness.state_changed.store(true, Ordering::SeqCst);
        state
    }

    /// Notes that some node's cards have changed, which may change its verdict.
    pub fn note_new_hardware(&self) {
        self.staleness
            .hardware_changed
            .store(true, Ordering::SeqCst);
    }

    /// Whether the state has changed since this was last called.
    pub fn take_state_change(&self) -> bool {
        self.staleness.state_changed.swap(false, Ordering::SeqCst)
    }

    /// Whether any node's cards have changed since this was last called.
    pub fn take_hardware_change(&self) -> bool {
        self.staleness
            .hardware_changed
            .swap(false, Ordering::SeqCst)
    }

    /// The verdict of every node in the store.
    pub async fn verdicts(&self) -> Result<Vec<NodeVerdict>, Error> {
        let nodes = self.store.inventories().await?;
        let state = self.state().await;
        tokio::task::spawn_blocking(move || state.verdicts(&nodes, unix_ms()))
            .await
            .map_err(|_| Error::Reconciler)
    }

    /// How every node in the store stands against a suite.
    pub async fn standings(&self, suite: BurnInSpec) -> Result<Vec<NodeStanding>, Error> {
        let nodes = self.store.inventories().await?;
        let state = self.state().await;
        tokio::task::spawn_blocking(move || state.standings(&nodes, &suite, unix_ms()))
            .await
            .map_err(|_| Error::Reconciler)
    }

    /// Applies and stores updates, and queues their new findings for the webhook.
    ///
    /// The run that they come from is stored as `ended` in the same transaction, so that after a
    /// crash either all of this has happened or none.
    pub async fn take_in(
        &self,
        updates: Vec<StateUpdate>,
        ended: Option<&Run>,
        simulated: bool,
    ) -> Result<(), Error> {
        let mut state = self.state_to_change().await;
        let changes = state.apply(updates);
        let mut writer = self.store.write().await?;
        writer.save_changes(&changes).await?;
        if self.has_webhook && !changes.findings.is_empty() {
            let message = fleet_report::chat::message(&changes.findings, simulated);
            writer.queue_webhook(serde_json::to_vec(&message)?).await?;
        }
        if let Some(run) = ended {
            writer.update_run(run).await?;
        }
        writer.commit().await
    }

    /// Silences the findings that a request names, or ends their silence, and returns them.
    pub async fn acknowledge(
        &self,
        actor: &str,
        request: &AcknowledgeRequest,
    ) -> Result<Vec<Finding>, Status> {
        if request.new_baseline {
            return self.start_new_baselines(actor, request).await;
        }
        let acknowledgement = acknowledgement_of(actor, request)?;
        let code = (!request.code.is_empty()).then_some(request.code.as_str());
        let nodes = self.store.inventories().await?;
        let mut state = self.state_to_change().await;
        let changes = state.acknowledge(&nodes, &request.name, code, acknowledgement.as_ref());

        let named = format!("{} {}", request.name, request.code);
        let named = text::shorten(named.trim(), LONGEST_NAME);
        if changes.findings.is_empty() {
            let sought = if acknowledgement.is_some() {
                "open"
            } else {
                "silenced"
            };
            return Err(Status::not_found(format!(
                "no {sought} finding fits {named}; `fleetctl report --fleet` lists them"
            )));
        }

        let mut writer = self.store.write().await?;
        writer.save_changes(&changes).await?;
        if let Some(Acknowledgement { until, .. }) = acknowledgement {
            let detail = format!("{named}, until {until}: {}", request.reason);
            writer.audit(actor, "acknowledge", &detail).await?;
        } else {
            writer.audit(actor, "unacknowledge", &named).await?;
        }
        writer.commit().await?;
        Ok(changes.findings)
    }

    /// Has the cards that a request names learn their baselines anew, and returns the findings of
    /// drift that this closes.
    async fn start_new_baselines(
        &self,
        actor: &str,
        request: &AcknowledgeRequest,
    ) -> Result<Vec<Finding>, Status> {
        let reason = reason_of(request)?;
        let nodes = self.store.inventories().await?;
        let newest_run = self.store.runs(1).await?.pop().map_or(0, |run| run.id);
        let mut state = self.state_to_change().await;
        let (cards, changes) = state.close_drifts(&nodes, &request.name);
        let named = text::shorten(&request.name, LONGEST_NAME);
        if cards.is_empty() {
            return Err(Status::not_found(format!(
                "no card fits {named}. Give a card's id or UUID, a node, or the id of a finding of drift"
            )));
        }

        let text = format!("{actor} had its baselines learnt anew: {reason}");
        let event = |card| fleet_diagnosis::new_baseline_event(card, newest_run, &text, unix_ms());
        let events: Vec<_> = cards.iter().filter_map(event).collect();
        let mut writer = self.store.write().await?;
        writer.save_changes(&changes).await?;
        writer.add_card_events(&events).await?;
        writer
            .audit(actor, "new-baseline", &format!("{named}: {reason}"))
            .await?;
        writer.commit().await?;
        Ok(changes.findings)
    }

    /// Drops the state of retired nodes. Their cards keep their findings.
    pub async fn forget(&self, nodes: &BTreeSet<String>) -> Result<(), Error> {
        let mut state = self.state_to_change().await;
        let changes = state.forget(nodes);
        let mut writer = self.store.write().await?;
        writer.save_changes(&changes).await?;
        writer.commit().await
    }

    /// Drops the state of the ports that have these ids, and returns how many they were.
    pub async fn forget_ports(&self, actor: &str, list: &str) -> Result<u32, Status> {
        let ids = list
            .split(',')
            .map(|id| text::shorten(id.trim(), LONGEST_ID));
        let ids: BTreeSet<_> = ids.collect();
        let nodes = self.store.inventories().await?;
        let mut state = self.state_to_change().await;
        let changes = state
            .forget_ports(&nodes, &ids)
            .map_err(|error| match error {
                ForgetPortError::Unknown(_) => Status::not_found(error.to_string()),
                ForgetPortError::Failed(_) => Status::failed_precondition(error.to_string()),
            })?;
        let mut writer = self.store.write().await?;
        writer.save_changes(&changes).await?;
        for id in &ids {
            writer.audit(actor, "forget-port", id).await?;
        }
        writer.commit().await?;
        Ok(ids.len() as u32)
    }
}

fn reason_of(request: &AcknowledgeRequest) -> Result<&str, Status> {
    let reason = request.reason.trim();
    if reason.is_empty() || reason.chars().count() > LONGEST_REASON {
        return Err(Status::invalid_argument(format!(
            "--reason needs from 1 to {LONGEST_REASON} characters"
        )));
    }
    Ok(reason)
}

/// Checks a request. One with no end date is to end a silence, and gives `None`.
fn acknowledgement_of(
    actor: &str,
    request: &AcknowledgeRequest,
) -> Result<Option<Acknowledgement>, Status> {
    let Some(until_ms) = request.until_unix_ms else {
        return Ok(None);
    };
    let now_ms = unix_ms();
    if until_ms <= now_ms || until_ms >= now_ms + LONGEST_SILENCE_MS {
        return Err(Status::invalid_argument(
            "--until must lie in the future, by at most a year",
        ));
    }
    Ok(Some(Acknowledgement {
        by: actor.into(),
        reason: reason_of(request)?.into(),
        until: fleet_diagnosis::timestamp(until_ms),
    }))
}
