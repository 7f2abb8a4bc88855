//! Outcomes that wait on disk, because their store was busy or out of reach when their job ended.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleet_proto::{AddOutcomesRequest, Outcome, digest};
use fleet_rpc::control_client::ControlClient;
use prost::Message;
use tonic::Code;
use tonic::transport::Channel;

use super::data_dir::local_data_dir;
use crate::cli::Connection;
use crate::config::folders;

const FOLDER: &str = "unstored";
const EXTENSION: &str = "outcome";
/// No more than this wait for one store.
const MOST_WAITING: usize = 1000;

/// The outcomes that wait for one store, each in a file.
pub struct Unstored {
    folder: PathBuf,
}

impl Unstored {
    /// Those for the store that a command would use.
    pub fn of(connection: &Connection) -> Result<Self> {
        let Some(addresses) = &connection.remote.coordinator else {
            return Ok(Self::of_data_dir(&local_data_dir(connection)?));
        };
        let name = file_name_for(&addresses.to_string());
        let folder = folders::in_user_state(FOLDER)?.join(name);
        Ok(Self { folder })
    }

    /// Those for the store in a data directory.
    pub(super) fn of_data_dir(path: &Path) -> Self {
        Self {
            folder: path.join(FOLDER),
        }
    }

    /// Puts an outcome among them.
    pub fn keep(&self, outcome: &Outcome) -> io::Result<()> {
        if self.files().len() >= MOST_WAITING {
            let why = format!("{MOST_WAITING} outcomes are waiting already");
            return Err(io::Error::other(why));
        }
        let path = self.folder.join(file_name_for(&outcome.id));
        fleet_platform::write_private(&path.with_extension(EXTENSION), &outcome.encode_to_vec())
    }

    /// Stores them, and removes each that is stored. Two commands may do so at once, since a store
    /// takes each id only once.
    pub async fn store(&self, client: &mut ControlClient<Channel>) -> Result<()> {
        for path in self.files() {
            let Ok(bytes) = fs::read(&path) else { continue };
            // One that is damaged or refused would never be stored, and must not block the rest.
            if let Ok(outcome) = Outcome::decode(&bytes[..]) {
                let outcomes = vec![outcome];
                let answer = client.add_outcomes(AddOutcomesRequest { outcomes }).await;
                if let Err(status) = answer
                    && status.code() != Code::InvalidArgument
                {
                    return Err(status.into());
                }
            }
            fs::remove_file(path).ok();
        }
        Ok(())
    }

    fn files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let paths = entries.map(|entry| entry.path());
        let is_outcome = |path: &PathBuf| path.extension().is_some_and(|end| end == EXTENSION);
        paths.filter(is_outcome).collect()
    }
}

fn file_name_for(text: &str) -> String {
    digest::hex(&digest::sha256(text.as_bytes()))
}
