//! How the ranks of a communicator pass data to each other: as files in the fleet's folder, which
//! the processes of all nodes share.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::{REMOTE_ERROR, SYSTEM_ERROR, UniqueId, error};
use crate::driver::{NODE, Status};

const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

fn system_error(problem: io::Error) -> u32 {
    error(SYSTEM_ERROR, problem.to_string())
}

/// The name depends on every byte of the id, so a caller must pass all of it on.
fn folder_of(id: UniqueId) -> Status<PathBuf> {
    let add_byte = |hash: u64, &byte| hash.wrapping_mul(257).wrapping_add(u64::from(byte));
    let hash = id.0.iter().fold(0, add_byte);
    let node = NODE.as_ref().ok_or(SYSTEM_ERROR)?;
    Ok(node.folder.with_file_name(format!("nccl-{hash:016x}")))
}

/// Makes the folder of a new communicator, and returns its id.
pub fn create() -> Status<UniqueId> {
    let id = UniqueId(std::array::from_fn(|_| fastrand::u8(..)));
    fs::create_dir(folder_of(id)?).map_err(system_error)?;
    Ok(id)
}

/// One rank's place in a communicator's folder.
pub struct Exchange {
    folder: PathBuf,
    own_rank: usize,
    ranks: usize,
    /// It is locked until the rank leaves or its process ends.
    presence: File,
    /// How many times it has shared.
    turns: u64,
}

impl Exchange {
    /// Takes a rank's place, which no other may have taken.
    pub fn join(id: UniqueId, own_rank: usize, ranks: usize) -> Status<Self> {
        let folder = folder_of(id)?;
        // The file is locked before it gets its name, or the rank would seem to have left.
        let draft = folder.join(format!("joining-{own_rank}"));
        let presence = File::create_new(&draft).map_err(system_error)?;
        presence.lock().map_err(system_error)?;
        let exchange = Self {
            folder,
            own_rank,
            ranks,
            presence,
            turns: 0,
        };
        fs::hard_link(draft, exchange.presence_file(own_rank)).map_err(system_error)?;
        Ok(exchange)
    }

    fn presence_file(&self, rank: usize) -> PathBuf {
        self.folder.join(format!("rank-{rank}"))
    }

    fn data_file(&self, turn: u64, rank: usize) -> PathBuf {
        self.folder.join(format!("data-{turn}-{rank}"))
    }

    fn has_left(&self, rank: usize) -> bool {
        File::open(self.presence_file(rank)).is_ok_and(|file| file.try_lock_shared().is_ok())
    }

    /// Gives `data` to all ranks, and calls `take` with what each of them gives, in their order.
    pub fn share(&mut self, data: &[u8], mut take: impl FnMut(&[u8]) -> Status) -> Status {
        let draft = self.folder.join(format!("draft-{}", self.own_rank));
        fs::write(&draft, data).map_err(system_error)?;
        fs::rename(draft, self.data_file(self.turns, self.own_rank)).map_err(system_error)?;
        for rank in 0..self.ranks {
            take(&self.wait_for(rank)?)?;
        }
        // Every rank has reached this turn, so all have read the one before.
        if let Some(earlier) = self.turns.checked_sub(1) {
            fs::remove_file(self.data_file(earlier, self.own_rank)).map_err(system_error)?;
        }
        self.turns += 1;
        Ok(())
    }

    fn wait_for(&self, rank: usize) -> Status<Vec<u8>> {
        let mut pause = FIRST_PAUSE;
        loop {
            let had_left = self.has_left(rank);
            if let Ok(data) = fs::read(self.data_file(self.turns, rank)) {
                return Ok(data);
            }
            if had_left {
                return Err(error(REMOTE_ERROR, format!("rank {rank} has gone")));
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Gives the place up. The last rank to do so removes the folder.
    pub fn leave(&self) {
        self.presence.unlock().ok();
        if (0..self.ranks).all(|rank| self.has_left(rank)) {
            fs::remove_dir_all(&self.folder).ok();
        }
    }
}
