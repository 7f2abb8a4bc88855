//! `fleetctl backup`: copies a coordinator's SQLite store.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use fleet_coordinator::Database;
use tempfile::NamedTempFile;

use crate::config::folders;
use crate::output::say;

/// What `fleetctl backup` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write. It must not exist yet
    file: PathBuf,
    /// The coordinator's data directory [default: ~/.local/state/fleetctl/coordinator]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

/// Writes a consistent copy, or nothing at all.
pub async fn run(Arguments { file, data_dir }: Arguments) -> Result<ExitCode> {
    let data_dir = folders::coordinator_data_dir(data_dir.as_deref())?;
    ensure!(
        data_dir.join("fleet.db").exists(),
        "{} has no SQLite store: pass --data-dir, or for PostgreSQL use pg_dump",
        data_dir.display()
    );
    // The copy holds the CA's key. A temporary file is private from the start, and gets its name
    // only once it is complete.
    let folder = std::path::absolute(&file)?.with_file_name("");
    let copy = NamedTempFile::new_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let copy_path = copy
        .path()
        .to_str()
        .context("the folder's name must be UTF-8")?;
    Database::in_folder(&data_dir).back_up(copy_path).await?;
    copy.as_file().sync_all()?;
    copy.persist_noclobber(&file)
        .with_context(|| format!("cannot save {}: choose a new name", file.display()))?;
    say(&format!(
        "Saved {}. It holds the CA's key, so keep it private.",
        file.display()
    ));
    Ok(ExitCode::SUCCESS)
}
