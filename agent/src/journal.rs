//! Keeps the node's load on disk. A weak supply just switches the box off, and leaves no other trace.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fleet_platform::unix_ms;
use fleet_platform::write_private;
use fleet_proto::Load;
use prost::Message;
use tokio::sync::Mutex;

const FILE: &str = "load";
/// The file is written again when the draw has changed by this much, or this long has passed.
const STEP_WATTS: u32 = 25;
const STALE_MS: u64 = 5000;

/// The load of an earlier boot, which therefore never ended.
pub fn collapse(state_dir: &Path, boot_id: &str) -> Option<Load> {
    Load::decode(&*fs::read(state_dir.join(FILE)).ok()?)
        .ok()
        .filter(|load| load.cards > 0 && load.boot_id != boot_id)
}

pub struct Journal {
    folder: PathBuf,
    /// What is on disk, and the watts of each card.
    state: Mutex<(Load, BTreeMap<String, u32>)>,
}

impl Journal {
    pub fn new(folder: &Path, boot_id: &str) -> Self {
        // A load of this boot ended with its agent. Left there, it would make the next reboot look like a collapse.
        if collapse(folder, boot_id).is_none() {
            fs::remove_file(folder.join(FILE)).ok();
        }
        Self {
            folder: folder.into(),
            state: Mutex::new((
                Load {
                    boot_id: boot_id.into(),
                    ..Load::default()
                },
                BTreeMap::new(),
            )),
        }
    }

    /// Notes a card's draw, or with `None` the end of its load. It returns once that is on disk.
    pub async fn note(&self, run: u64, device: &str, watts: Option<u32>) {
        let (load, cards) = &mut *self.state.lock().await;
        match watts {
            Some(watts) => cards.insert(device.into(), watts),
            None => cards.remove(device),
        };
        let now = unix_ms();
        let count = cards.len() as u32;
        let total = cards.values().sum::<u32>();
        if count == load.cards
            && (count == 0
                || (total.abs_diff(load.watts) < STEP_WATTS && now < load.unix_ms + STALE_MS))
        {
            return;
        }
        let last_joined_unix_ms = if count > load.cards {
            now
        } else {
            load.last_joined_unix_ms
        };
        let is_first = load.unix_ms == 0;
        *load = Load {
            run,
            unix_ms: now,
            cards: count,
            watts: total,
            last_joined_unix_ms,
            ..load.clone()
        };
        let folder = self.folder.clone();
        let load = load.clone();
        if let (Ok(Err(error)), true) = (
            tokio::task::spawn_blocking(move || {
                write_private(&folder.join(FILE), &load.encode_to_vec())
            })
            .await,
            is_first,
        ) {
            tracing::warn!(
                "cannot write in {}: {error}. If the node goes down, it will not be known under what load",
                self.folder.display()
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_load_that_ended_with_its_agent_is_no_collapse() {
        let folder = tempfile::tempdir().unwrap();
        Journal::new(folder.path(), "first")
            .note(1, "n1/gpu0", Some(300))
            .await;
        Journal::new(folder.path(), "second");
        assert!(collapse(folder.path(), "second").is_some());
        Journal::new(folder.path(), "first");
        assert!(collapse(folder.path(), "second").is_none());
    }
}
