//! The nodes that `analyze` points to, by the outcomes in the store.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fleet_diagnosis::{Cause, OutcomeTable, Report};
use fleet_platform::unix_ms;
use fleet_proto::{Outcome, ids, outcome};
use tokio::sync::mpsc;

use crate::Error;
use crate::executor::Request;
use crate::store::Store;

/// How often the store is asked whether it has new outcomes.
const POLL: Duration = Duration::from_secs(5);
/// After an analysis, the next waits this many times as long as that took.
const REST_FACTOR: u32 = 100;

/// Each node that the analysis watches or blames, and when a job last failed on it.
pub type WatchList = HashMap<String, u64>;

/// Analyses every stored outcome. One without a time is taken to have ended at `untimed_ms`.
pub async fn of_store(store: &Store, untimed_ms: u64) -> Result<WatchList, Error> {
    let mut table = OutcomeTable::default();
    let mut last_failures = WatchList::new();
    let add = |outcome: Outcome| {
        table.add(&outcome);
        note_failure(&mut last_failures, &outcome, untimed_ms);
    };
    store.each_outcome(add).await?;
    if last_failures.is_empty() {
        return Ok(last_failures);
    }

    let events = store.card_events().await?;
    let analysis = move || suspects(fleet_diagnosis::analyze("the store", table, &events));
    let suspects = tokio::task::spawn_blocking(analysis).await;
    let with_time = |node: String| last_failures.remove_entry(&node);
    let suspects = suspects.map_err(|_| Error::Reconciler)?;
    Ok(suspects.into_iter().filter_map(with_time).collect())
}

fn note_failure(last_failures: &mut WatchList, outcome: &Outcome, untimed_ms: u64) {
    let may_have_hung = outcome.ending() == outcome::Ending::Timeout;
    if outcome.result() != outcome::Result::Fail && !may_have_hung {
        return;
    }
    let ended_ms = match outcome.unix_ms {
        0 => untimed_ms,
        // A time in the future would keep the node due whatever it is given.
        known => known.min(unix_ms()),
    };
    for card in &outcome.cards {
        let last = last_failures.entry(card.node.clone()).or_default();
        *last = ended_ms.max(*last);
    }
}

fn suspects(report: Report) -> Vec<String> {
    let mut nodes = Vec::new();
    for finding in report.findings {
        if finding.cause == Cause::Hardware {
            nodes.extend(finding.devices.iter().map(|id| ids::node_of(id).into()));
            nodes.extend(finding.nodes);
        }
    }
    let watched = report.analysis.into_iter().flat_map(|all| all.watch_list);
    nodes.extend(watched.map(|watched| watched.node));
    nodes
}

/// Gives the executor the list anew whenever outcomes have come. It ends only if the store fails.
pub async fn keep_fresh(store: Store, executor: mpsc::Sender<Request>) -> Result<(), Error> {
    let started_ms = unix_ms();
    let mut analysed = 0;
    loop {
        let stored = store.last_outcome_number().await?;
        if stored != analysed {
            analysed = stored;
            let began = Instant::now();
            let list = of_store(&store, started_ms).await?;
            executor.send(Request::WatchList(list)).await.ok();
            tokio::time::sleep(REST_FACTOR * began.elapsed()).await;
        }
        tokio::time::sleep(POLL).await;
    }
}
