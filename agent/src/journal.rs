//! Keeps the node's present load on disk. A weak power supply just switches the node off, and
//! leaves no other trace.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fleet_platform::{unix_ms, write_private};
use fleet_proto::Load;
use fleet_proto::ids::DeviceId;
use prost::Message;
use tokio::sync::Mutex;

const FILE: &str = "load";
/// The file is written again when the draw has changed by this much.
const STEP_WATTS: u32 = 25;
/// Under a steady load it is written this often, so that it tells when the node went down.
const REWRITTEN_EVERY_MS: u64 = 5000;

/// The load that an earlier boot noted and never saw the end of.
pub(crate) fn load_at_crash(state_dir: &Path, boot_id: &str) -> Option<Load> {
    let bytes = fs::read(state_dir.join(FILE)).ok()?;
    let load = Load::decode(&*bytes).ok()?;
    (load.cards > 0 && load.boot_id != boot_id).then_some(load)
}

/// The writer of the file, which all tasks of the node share.
pub(crate) struct Journal {
    /// Absent if nothing is to be written.
    folder: Option<PathBuf>,
    state: Mutex<State>,
}

struct State {
    on_disk: Load,
    watts_by_card: BTreeMap<DeviceId, u32>,
}

impl Journal {
    /// Opens the journal in a state folder. The load at an earlier crash stays there until the
    /// next load replaces it.
    pub(crate) fn new(folder: &Path, boot_id: &str) -> Self {
        // A load of this boot ended with its agent. If it were left, the next reboot would look
        // like a crash.
        if load_at_crash(folder, boot_id).is_none() {
            fs::remove_file(folder.join(FILE)).ok();
        }
        Self::in_folder(Some(folder.into()), boot_id)
    }

    /// A journal that touches no file, for a load beside a daemon whose journal must be left alone.
    pub(crate) fn unwritten() -> Self {
        Self::in_folder(None, "")
    }

    fn in_folder(folder: Option<PathBuf>, boot_id: &str) -> Self {
        let on_disk = Load {
            boot_id: boot_id.into(),
            ..Load::default()
        };
        Self {
            folder,
            state: Mutex::new(State {
                on_disk,
                watts_by_card: BTreeMap::new(),
            }),
        }
    }

    /// Notes a card's draw, or with `None` the end of its load. It returns once that is on disk.
    pub(crate) async fn note(&self, run: u64, device: &str, watts: Option<u32>) {
        let Some(folder) = &self.folder else {
            return;
        };
        // The lock is held during the write, so that writes reach the disk in order.
        let mut state = self.state.lock().await;
        match watts {
            Some(watts) => state.watts_by_card.insert(device.into(), watts),
            None => state.watts_by_card.remove(device),
        };
        let load = state.present_load(run);
        if !is_news(&state.on_disk, &load) {
            return;
        }
        let is_first_write = state.on_disk.unix_ms == 0;
        let bytes = load.encode_to_vec();
        state.on_disk = load;

        let path = folder.join(FILE);
        let written = tokio::task::spawn_blocking(move || write_private(&path, &bytes)).await;
        if let Ok(Err(error)) = written
            && is_first_write
        {
            tracing::warn!(
                "cannot write in {}: {error}. \
                 If the node goes down, it will not be known under what load",
                folder.display()
            );
        }
    }
}

impl State {
    fn present_load(&self, run: u64) -> Load {
        let now = unix_ms();
        let cards = self.watts_by_card.len() as u32;
        let last_joined_unix_ms = if cards > self.on_disk.cards {
            now
        } else {
            self.on_disk.last_joined_unix_ms
        };
        Load {
            boot_id: self.on_disk.boot_id.clone(),
            run,
            unix_ms: now,
            cards,
            watts: self.watts_by_card.values().sum(),
            last_joined_unix_ms,
        }
    }
}

/// Whether the present load differs enough from the one on disk to be written.
fn is_news(on_disk: &Load, present: &Load) -> bool {
    if present.cards != on_disk.cards {
        return true;
    }
    let has_moved = present.watts.abs_diff(on_disk.watts) >= STEP_WATTS;
    let is_old = present.unix_ms >= on_disk.unix_ms + REWRITTEN_EVERY_MS;
    present.cards > 0 && (has_moved || is_old)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_load_that_ended_with_its_agent_is_no_crash() {
        let folder = tempfile::tempdir().unwrap();
        Journal::new(folder.path(), "first")
            .note(1, "n1/gpu0", Some(300))
            .await;
        Journal::new(folder.path(), "second");
        assert!(load_at_crash(folder.path(), "second").is_some());
        Journal::new(folder.path(), "first");
        assert!(load_at_crash(folder.path(), "second").is_none());
    }
}
