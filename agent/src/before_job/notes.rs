//! How a check before a job tells the node's daemon of a fault: by a file beside the card's lock.
//!
//! The check has no credentials and no time for a network. The daemon reports the note as it would
//! an Xid, so the card is suspect, the webhook fires, and only a burn-in clears it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fleet_platform::{shared_lock, unix_ms, write_public};
use fleet_proto::observation::Fact;
use fleet_proto::{Clue, Gpu, Moment, Observation, text};
use prost::Message;
use tokio::sync::mpsc;

use crate::card_lock;
use crate::watch::observed;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_TEXT: usize = 1000;
const MAX_NOTE_BYTES: u64 = 16 << 10;

fn path_of(lock_dir: &Path, gpu: &Gpu) -> PathBuf {
    card_lock::path_of(lock_dir, gpu).with_extension("failed")
}

/// Leaves word of a card's fault. It fails if no daemon has made the folder of locks.
pub fn leave_note(lock_dir: &Path, gpu: &Gpu, what: &str) -> io::Result<()> {
    let at = Some(Moment::utc(unix_ms()));
    let clue = Clue {
        code: Clue::FAILED_BEFORE_JOB.into(),
        about_node: true,
        text: text::shorten(what, LONGEST_TEXT),
        count: 1,
        at,
        last_at: at,
        pci_address: gpu.pci_address.clone(),
        ..Clue::default()
    };
    write_public(&path_of(lock_dir, gpu), &clue.encode_to_vec())
}

/// Sends each new note on one of these cards, until no one takes the observations.
///
/// A note is root's, so the daemon cannot remove it, and sends it again when it restarts. Its time
/// then shows the coordinator that it is no news.
pub(crate) async fn follow(lock_dir: PathBuf, gpus: Vec<Gpu>, sender: mpsc::Sender<Observation>) {
    let mut sent = HashMap::new();
    while !sender.is_closed() {
        for gpu in &gpus {
            if let Some(clue) = read(&lock_dir, gpu)
                && sent.insert(gpu.index, clue.at) != Some(clue.at)
            {
                tracing::warn!(
                    "gpu{} failed the check before a job: {}",
                    gpu.index,
                    clue.text
                );
                sender.send(observed("", Fact::Clue(clue))).await.ok();
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn read(lock_dir: &Path, gpu: &Gpu) -> Option<Clue> {
    let bytes = shared_lock::read_trusted(&path_of(lock_dir, gpu), MAX_NOTE_BYTES).ok()?;
    let clue = Clue::decode(&*bytes).ok()?;
    let is_note = clue.code == Clue::FAILED_BEFORE_JOB && clue.pci_address == gpu.pci_address;
    is_note.then_some(clue)
}
