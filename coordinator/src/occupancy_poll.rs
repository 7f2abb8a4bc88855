//! Decides when the scheduler is asked which nodes are idle. A node under test is asked for at every
//! pass, since its test has to give way at once. The nodes that wait may be a whole fleet, and are
//! asked for less often.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::executor::Interest;

/// The least time between two questions about all the nodes that wait.
pub const POLL_WHILE_WAITING: Duration = Duration::from_secs(5);
/// The pause after such a question is this many times as long as its answer took, up to a limit.
/// Past that, a scheduler could not tell any more for how long a job has been passed over.
const REST_FACTOR: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(45);

/// What the scheduler has been asked so far.
#[derive(Default)]
pub struct OccupancyPoll {
    /// The waiting nodes that it has been asked for.
    known: BTreeSet<String>,
    /// When it is asked for those again. `None` is at once.
    refresh_at: Option<Instant>,
}

impl OccupancyPoll {
    /// The nodes to ask for in a pass that begins `now`.
    pub fn names(&mut self, interest: &Interest, now: Instant) -> BTreeSet<String> {
        if self.refresh_at.take_if(|then| now >= *then).is_some() {
            self.known.clear();
        }
        let mut names = interest.under_test.clone();
        names.extend(interest.waiting.difference(&self.known).cloned());
        self.known.clone_from(&interest.waiting);
        names
    }

    /// Notes that the pass which began then is over.
    pub fn note_pass(&mut self, began: Instant, now: Instant) {
        let pause = (REST_FACTOR * (now - began)).clamp(POLL_WHILE_WAITING, LONGEST_PAUSE);
        self.refresh_at.get_or_insert(now + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_node_is_asked_for_when_it_is_new_and_then_now_and_again() {
        let start = Instant::now();
        let mut poll = OccupancyPoll::default();
        let mut pass = |second, waiting: &str| -> String {
            let interest = Interest {
                under_test: ["t".into()].into(),
                waiting: waiting.chars().map(String::from).collect(),
            };
            let now = start + Duration::from_secs(second);
            let names = poll.names(&interest, now);
            poll.note_pass(now, now);
            names.into_iter().collect()
        };
        assert_eq!(pass(0, "ab"), "abt");
        assert_eq!(pass(2, "abc"), "ct");
        assert_eq!(pass(4, "abc"), "t");
        assert_eq!(pass(6, "abc"), "abct");
    }
}
