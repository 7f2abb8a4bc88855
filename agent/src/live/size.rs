//! Keeps a snapshot within the size of one message.

use fleet_proto::gap::Kind;
use fleet_proto::{Gap, MAX_MESSAGE_BYTES, NodeSnapshot};
use prost::Message;

use super::note_gap;

const MOST_BYTES: usize = MAX_MESSAGE_BYTES / 2;
/// What is left of each stack in a snapshot that is too large.
const FEWEST_FRAMES: usize = 12;

/// Shortens the stacks, and then leaves out the largest jobs, until the snapshot fits.
pub(super) fn fit(snapshot: &mut NodeSnapshot) {
    if snapshot.encoded_len() <= MOST_BYTES {
        return;
    }
    let detail = format!("a snapshot has up to {} MiB", MOST_BYTES >> 20);
    note_gap(&mut snapshot.gaps, Gap::new(Kind::TooMuch, detail));
    let processes = snapshot.jobs.iter_mut().flat_map(|job| &mut job.processes);
    for stack in processes.flat_map(|process| &mut process.stacks) {
        stack.frames.truncate(FEWEST_FRAMES);
    }
    snapshot.jobs.sort_by_cached_key(Message::encoded_len);
    while snapshot.encoded_len() > MOST_BYTES && snapshot.jobs.pop().is_some() {}
    if snapshot.encoded_len() > MOST_BYTES {
        snapshot.kernel_clues.clear();
    }
}

#[cfg(test)]
mod tests {
    use fleet_proto::stack::Frame;
    use fleet_proto::{JobSnapshot, ProcessSnapshot, Stack};

    use super::*;

    fn job(processes: usize) -> JobSnapshot {
        let frame = Frame {
            function: "f".repeat(1000),
            ..Frame::default()
        };
        let process = ProcessSnapshot {
            stacks: vec![Stack {
                frames: vec![frame; 50],
                samples: 5,
            }],
            ..ProcessSnapshot::default()
        };
        JobSnapshot {
            processes: vec![process; processes],
            ..JobSnapshot::default()
        }
    }

    #[test]
    fn stacks_are_shortened_and_then_the_largest_job_is_left_out() {
        let mut snapshot = NodeSnapshot {
            jobs: vec![job(200), job(50)],
            ..NodeSnapshot::default()
        };
        fit(&mut snapshot);
        assert!(snapshot.encoded_len() <= MOST_BYTES);
        assert_eq!(snapshot.jobs.len(), 1);
        assert_eq!(snapshot.jobs[0].processes.len(), 50);
        assert_eq!(snapshot.gaps[0].kind(), Kind::TooMuch);
    }
}
