//! Follows a node's ranks from the worker's main thread, adds up their rounds, and gives them up
//! when they stall. A rank that hangs is left as it is, because the worker ends soon after.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{AllReduceResult, Ending};
use stress_kernels::Supervisor;

use super::Failure;
use super::library::NcclError;
use super::sums::Checked;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a rank tells the main thread.
pub(super) enum News {
    /// It has its communicator.
    Joined,
    /// It has checked a round, in which the all-reduce itself took `time`.
    Round {
        round: u64,
        checked: Checked,
        time: Duration,
    },
    /// It has done its last round.
    Finished,
    /// It can go no further.
    Failed(Failure),
}

/// How long the ranks may go without any news.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub start: Duration,
    pub round: Duration,
    /// For NCCL to close its connections. The result stands if it does not.
    pub close: Duration,
}

impl Patience {
    /// A round gets longer than the 30 s after which NCCL itself names a dead InfiniBand peer.
    pub(super) const USUAL: Self = Self {
        start: Duration::from_secs(180),
        round: Duration::from_secs(60),
        close: Duration::from_secs(10),
    };
}

/// The ranks of one node, as the main thread sees them.
pub(super) struct Watch<'a> {
    pub ranks: usize,
    pub news: Receiver<News>,
    /// Fails if NCCL has met an error that no call has returned.
    pub check_async_errors: &'a dyn Fn() -> Result<(), NcclError>,
    pub patience: Patience,
    pub agent: &'a dyn Supervisor,
}

impl Watch<'_> {
    /// Waits until every rank has finished. `result` keeps what was checked, however that ends.
    pub(super) fn follow(&self, result: &mut AllReduceResult) -> Result<(), Failure> {
        let mut joined = 0;
        let mut finished = 0;
        let mut times = Vec::new();
        while finished < self.ranks {
            match self.next_news(joined == self.ranks)? {
                News::Joined => joined += 1,
                News::Finished => finished += 1,
                News::Failed(failure) => return Err(failure),
                News::Round {
                    round,
                    checked,
                    time,
                } => {
                    add_time(result, &mut times, round, time);
                    self.add_check(result, checked);
                }
            }
        }
        // The channel closes when the last rank's thread has ended.
        self.news.recv_timeout(self.patience.close).ok();
        Ok(())
    }

    fn next_news(&self, have_all_joined: bool) -> Result<News, Failure> {
        let (limit, stalled) = if have_all_joined {
            (self.patience.round, "an all-reduce did not finish")
        } else {
            (self.patience.start, "NCCL did not start")
        };
        let began = Instant::now();
        while began.elapsed() < limit {
            self.agent.alive();
            match self.news.recv_timeout(POLL_INTERVAL) {
                Ok(news) => return Ok(news),
                Err(RecvTimeoutError::Timeout) => (self.check_async_errors)()?,
                Err(RecvTimeoutError::Disconnected) => {
                    let detail = "a rank ended without a result";
                    return Err(Ending::new(Kind::ToolFailed, detail).into());
                }
            }
        }
        let detail = format!("{stalled} within {} s", limit.as_secs());
        Err(NcclError::timeout(detail).into())
    }

    fn add_check(&self, result: &mut AllReduceResult, checked: Checked) {
        let is_first_error = result.wrong == 0 && checked.wrong > 0;
        result.checked += checked.sums;
        result.wrong += checked.wrong;
        result.planted += 1;
        result.planted_caught += checked.planted_caught;
        // The worker may be stopped before its end, and a wrong sum must not be lost with it.
        if is_first_error {
            self.agent.observe(Fact::AllReduceResult(result.clone()));
        }
    }
}

/// Counts each round by its quickest rank, since the others' times include waiting for that one.
/// `times` has the shortest so far of each round. NCCL connects in round 0, so that is left out.
fn add_time(result: &mut AllReduceResult, times: &mut Vec<u64>, round: u64, time: Duration) {
    let Some(index) = round.checked_sub(1) else {
        return;
    };
    let ns = time.as_nanos() as u64;
    match times.get_mut(index as usize) {
        Some(shortest) => {
            result.ns -= shortest.saturating_sub(ns);
            *shortest = ns.min(*shortest);
        }
        None => {
            times.push(ns);
            result.ns += ns;
            result.rounds += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, mpsc};

    use super::*;

    #[derive(Default)]
    struct Agent(Mutex<Vec<Fact>>);

    impl Supervisor for Agent {
        fn elapsed(&self) -> Duration {
            Duration::ZERO
        }

        fn alive(&self) {}

        fn observe(&self, fact: Fact) {
            self.0.lock().unwrap().push(fact);
        }

        fn temperature(&self, _ago: Duration) -> Option<i32> {
            None
        }
    }

    struct Followed {
        result: AllReduceResult,
        error: Option<NcclError>,
        early_facts: Vec<Fact>,
    }

    /// Follows two ranks that send this news, and then hang.
    fn follow(all_news: Vec<News>, async_error: Option<u32>) -> Followed {
        let (sender, news) = mpsc::channel();
        for news in all_news {
            sender.send(news).unwrap();
        }
        let check_async_errors = || {
            let detail = String::new();
            async_error.map_or(Ok(()), |code| Err(NcclError { code, detail }))
        };
        let agent = Agent::default();
        let watch = Watch {
            ranks: 2,
            news,
            check_async_errors: &check_async_errors,
            patience: Patience {
                start: Duration::from_millis(300),
                round: Duration::from_millis(300),
                close: Duration::ZERO,
            },
            agent: &agent,
        };
        let mut result = AllReduceResult::default();
        let error = match watch.follow(&mut result) {
            Err(Failure::Nccl(error)) => Some(error),
            Err(Failure::Node(ending)) => panic!("{ending:?}"),
            Ok(()) => None,
        };
        Followed {
            result,
            error,
            early_facts: agent.0.into_inner().unwrap(),
        }
    }

    fn round(round: u64, ns: u64, wrong: u64) -> News {
        let checked = Checked {
            sums: 10,
            wrong,
            planted_caught: 1,
        };
        News::Round {
            round,
            checked,
            time: Duration::from_nanos(ns),
        }
    }

    #[test]
    fn every_round_is_checked_and_all_but_the_first_are_timed_by_their_quickest_rank() {
        let mut news = vec![News::Joined, News::Joined];
        for (number, ns) in [(0, 9000), (0, 9000), (1, 50), (1, 20), (2, 30), (2, 70)] {
            news.push(round(number, ns, 0));
        }
        news.extend([News::Finished, News::Finished]);
        let Followed { result, error, .. } = follow(news, None);
        assert_eq!(error, None);
        assert_eq!((result.rounds, result.ns), (2, 50));
        assert_eq!((result.checked, result.planted_caught), (60, 6));
    }

    #[test]
    fn a_hang_is_a_timeout_that_keeps_the_wrong_sums_before_it() {
        let at_start = follow(vec![News::Joined], None).error.unwrap();
        assert!(at_start.detail.starts_with("NCCL did not start"));

        let later = follow(vec![News::Joined, News::Joined, round(0, 1, 3)], None);
        let error = later.error.unwrap();
        assert_eq!(error.code, 8);
        assert!(error.detail.starts_with("an all-reduce did not finish"));
        assert_eq!(later.result.wrong, 3);
        assert_eq!(later.early_facts, [Fact::AllReduceResult(later.result)]);
    }

    #[test]
    fn an_asynchronous_error_ends_the_wait() {
        let followed = follow(vec![News::Joined, News::Joined], Some(6));
        assert_eq!(followed.error.unwrap().code, 6);
    }
}
