//! What the entries of one task add up to, within bounds.

use fleet_diagnosis::{Recorded, RecordedTask, TaskState, condense_observations};
use fleet_logs::Signatures;
use fleet_proto::recording_entry::News;
use fleet_proto::{Log, Observation, RecordingEntry, UsedCards};
use prost::Message;

use super::kept_output::KeptOutput;
use super::pace::Pace;

/// All that is kept of one task.
#[derive(Clone, Default)]
pub struct Contents {
    /// All but its output.
    pub recorded: Recorded,
    pub(super) output: KeptOutput,
    observation_bytes: usize,
}

impl Contents {
    /// Takes in the next entry.
    pub(super) fn add(&mut self, entry: RecordingEntry) {
        let recorded = &mut self.recorded;
        recorded.last_unix_ms = entry.unix_ms;
        match entry.news {
            Some(News::Start(start)) => recorded.start = start,
            Some(News::Inventory(inventory)) => recorded.inventory = inventory,
            Some(News::Observation(observation)) => self.observe(observation),
            Some(News::Printed(piece)) => self.output.add(piece),
            Some(News::Cards(cards)) => recorded.cards = cards.indexes,
            Some(News::Stall(stall)) => recorded.stall = Some(stall),
            Some(News::WokeUnixMs(unix_ms)) => {
                if let Some(stall) = &mut recorded.stall {
                    stall.woke_unix_ms = Some(unix_ms);
                }
            }
            Some(News::End(end)) => recorded.end = Some(end),
            // A heartbeat, or something that only a newer version knows.
            None => {}
        }
    }

    fn observe(&mut self, observation: Observation) {
        let observations = &mut self.recorded.observations;
        self.observation_bytes += observation.encoded_len();
        observations.push(observation);
        let most_bytes = Pace::of(self.recorded.start.tasks).observation_bytes();
        if self.observation_bytes > most_bytes {
            condense_observations(observations, most_bytes * 3 / 4);
            self.observation_bytes = observations.iter().map(Message::encoded_len).sum();
        }
    }

    /// The fewest entries that add up to the same.
    pub(super) fn entries(&self) -> impl Iterator<Item = RecordingEntry> {
        let recorded = &self.recorded;
        let cards = UsedCards {
            indexes: recorded.cards.clone(),
        };
        let mut news = vec![
            News::Start(recorded.start.clone()),
            News::Inventory(recorded.inventory.clone()),
            News::Cards(cards),
        ];
        news.extend(recorded.observations.iter().cloned().map(News::Observation));
        news.extend(self.output.pieces().cloned().map(News::Printed));
        news.extend(recorded.stall.clone().map(News::Stall));
        news.extend(recorded.end.clone().map(News::End));
        news.into_iter().map(|news| RecordingEntry {
            unix_ms: recorded.last_unix_ms,
            news: Some(news),
        })
    }

    /// The clues in what is kept of its output.
    pub fn scan_output(&self, signatures: &Signatures) -> Vec<Log> {
        self.output.scan(signatures)
    }

    /// The task, ready to be judged. `is_running` counts only if it has no end.
    pub fn into_task(self, is_running: bool, signatures: &Signatures) -> RecordedTask {
        let end = self.recorded.end.as_ref();
        let job_end = end.and_then(|end| end.job_end.as_ref());
        let state = match job_end {
            Some(_) => TaskState::Ended,
            None if is_running => TaskState::Running,
            None => TaskState::CutOff,
        };
        let stall = self.recorded.stall.as_ref();
        let open_stall = stall.filter(|stall| stall.woke_unix_ms.is_none());
        let logs = match (open_stall, job_end) {
            // The errors that a hung job gives as it is stopped do not say why it hung.
            (Some(stall), _) => stall.logs.clone(),
            // These come from the whole output, and not only from what is kept.
            (None, Some(job_end)) => job_end.logs.clone(),
            (None, None) => self.scan_output(signatures),
        };
        RecordedTask {
            recorded: self.recorded,
            state,
            logs,
        }
    }
}
