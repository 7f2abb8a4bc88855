//! Limits the connections to the pages, so that idle or slow clients keep no one else waiting.
//!
//! A connection that has not sent a request costs little, and gives way to a newer one. One that is
//! being answered may hold a large page, so fewer of those are allowed. `/metrics` has turns of its
//! own, and never waits for the readers of pages.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};

/// Beyond this, the oldest idle connection is closed. If none is idle, more wait in the socket's queue.
const MOST_CONNECTIONS: usize = 256;
const MOST_PAGES_AT_ONCE: usize = 64;
const MOST_SCRAPES_AT_ONCE: usize = 8;

/// What a request waits its turn among.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Pages,
    Metrics,
}

/// The open connections. Dropping this closes them all.
pub(super) struct Connections {
    tasks: JoinSet<()>,
    /// Those that were idle when they were last looked at, oldest first.
    idle: VecDeque<(AbortHandle, Arc<AtomicBool>)>,
    pages: Arc<Semaphore>,
    scrapes: Arc<Semaphore>,
}

/// One connection's place among the others.
pub(super) struct Place {
    has_asked: Arc<AtomicBool>,
    pages: Arc<Semaphore>,
    scrapes: Arc<Semaphore>,
    /// It is held until the client has read the answer.
    turn: OnceLock<OwnedSemaphorePermit>,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            tasks: JoinSet::new(),
            idle: VecDeque::new(),
            pages: Arc::new(Semaphore::new(MOST_PAGES_AT_ONCE)),
            scrapes: Arc::new(Semaphore::new(MOST_SCRAPES_AT_ONCE)),
        }
    }
}

impl Connections {
    /// Waits until there is room for one more.
    pub(super) async fn make_room(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.idle
            .retain(|(task, has_asked)| !task.is_finished() && !has_asked.load(Ordering::SeqCst));
        if self.tasks.len() < MOST_CONNECTIONS {
            return;
        }
        // A lone idle one has only just come, and is given its time to ask.
        if self.idle.len() > 1
            && let Some((oldest, _)) = self.idle.pop_front()
        {
            oldest.abort();
        }
        self.tasks.join_next().await;
    }

    pub(super) fn spawn<F>(&mut self, serve: impl FnOnce(Place) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let has_asked = Arc::<AtomicBool>::default();
        let task = self.tasks.spawn(serve(Place {
            has_asked: has_asked.clone(),
            pages: self.pages.clone(),
            scrapes: self.scrapes.clone(),
            turn: OnceLock::new(),
        }));
        self.idle.push_back((task, has_asked));
    }
}

impl Place {
    /// Waits until the request of a visitor who has been admitted may be answered.
    pub(super) async fn wait_for_turn(&self, lane: Lane) {
        self.has_asked.store(true, Ordering::SeqCst);
        let turns = match lane {
            Lane::Pages => &self.pages,
            Lane::Metrics => &self.scrapes,
        };
        if let Ok(turn) = turns.clone().acquire_owned().await {
            self.turn.get_or_init(|| turn);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::sync::oneshot;

    use super::*;

    /// Adds a connection that takes a turn and keeps it. The receiver closes if it is dropped.
    async fn ask(connections: &mut Connections, lane: Lane) -> oneshot::Receiver<()> {
        let (answered, is_answered) = oneshot::channel();
        let (alive, is_alive) = oneshot::channel();
        connections.make_room().await;
        connections.spawn(|place| async move {
            let _alive = alive;
            place.wait_for_turn(lane).await;
            answered.send(()).ok();
            pending().await
        });
        is_answered.await.unwrap();
        is_alive
    }

    #[tokio::test]
    async fn a_scrape_waits_neither_for_idle_connections_nor_for_slow_readers() {
        let mut connections = Connections::default();
        let mut readers = Vec::new();
        for _ in 0..MOST_PAGES_AT_ONCE {
            readers.push(ask(&mut connections, Lane::Pages).await);
        }
        for _ in 0..3 * MOST_CONNECTIONS {
            connections.make_room().await;
            connections.spawn(|_place| pending());
            assert!(connections.tasks.len() <= MOST_CONNECTIONS);
        }
        ask(&mut connections, Lane::Metrics).await;
        for mut reader in readers {
            assert_eq!(reader.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        }
    }
}
