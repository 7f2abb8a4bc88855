//! Takes a snapshot of the jobs that are running on this node, and leaves them as they are.
//!
//! `process_table` reads the node's processes, `launch` their launchers' variables, and `discovery`
//! picks each job's ranks among them. `sampling` then watches those: it asks `ras` and
//! `flight_recorder` before and after, and `py_spy` in between. Every source has a deadline and a
//! limit on its size, and what it cannot give becomes a gap in the snapshot.

mod blocking;
mod discovery;
mod flight_recorder;
mod hardware;
mod launch;
mod orders;
mod process_table;
mod py_spy;
mod ras;
mod sampling;
mod size;

use fleet_platform::unix_ms;
use fleet_proto::gap::Kind;
use fleet_proto::{Gap, Look, NodeSnapshot};
use tokio::time::timeout;

pub(crate) use self::orders::Looks;
use crate::Config;

/// Whether the cards may be opened. They may not be while one is about to be reset.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cards {
    Read,
    LeaveAlone,
}

/// Watches this machine's jobs, or only the processes that descend from `descendants_of`.
///
/// It never fails, ends by [`Look::deadline`], and is safe to cancel.
pub async fn take_snapshot(
    config: &Config,
    look: &Look,
    descendants_of: Option<u32>,
) -> NodeSnapshot {
    take(config, look, descendants_of, Cards::Read).await
}

async fn take(
    config: &Config,
    look: &Look,
    descendants_of: Option<u32>,
    cards: Cards,
) -> NodeSnapshot {
    let gathering = gather(config, look, descendants_of, cards);
    let Ok(mut snapshot) = timeout(look.deadline(), gathering).await else {
        return NodeSnapshot::missing(&config.node, Kind::NoAnswer);
    };
    size::fit(&mut snapshot);
    snapshot
}

async fn gather(
    config: &Config,
    look: &Look,
    descendants_of: Option<u32>,
    cards: Cards,
) -> NodeSnapshot {
    let mut snapshot = NodeSnapshot {
        node: config.node.clone(),
        ..NodeSnapshot::default()
    };
    hardware::read_cards(config, cards, &mut snapshot).await;

    let table = process_table::read(descendants_of).await;
    let found = discovery::find(&table, &snapshot.cards, look, descendants_of.is_some());
    snapshot.gaps.extend(found.gaps);

    let ports_before = hardware::list_ports(config).await;
    let watched = sampling::watch(found.jobs, look).await;
    snapshot.ports = hardware::ports_since(config, &ports_before).await;
    snapshot.jobs = watched.jobs;
    snapshot.watched_ms = (watched.time.as_millis() as u64).max(1);
    if look.reads_kernel_log {
        hardware::read_kernel_log(config, &mut snapshot).await;
    }
    snapshot.unix_ms = unix_ms();
    snapshot
}

/// Adds a gap, unless one of its kind is there.
fn note_gap(gaps: &mut Vec<Gap>, gap: Gap) {
    if gaps.iter().all(|known| known.kind != gap.kind) {
        gaps.push(gap);
    }
}
