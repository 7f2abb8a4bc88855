//! `fleetctl backup`: copies a coordinator's SQLite store, to a file or into PostgreSQL.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use fleet_coordinator::{CopiedTable, Database};
use fleet_proto::text::count;
use tempfile::NamedTempFile;

use crate::cli::database;
use crate::client::data_dir::{DataDir, Lock};
use crate::config::folders;
use crate::exit::WrongUsage;
use crate::output::say;

const URL_VARIABLE: &str = "FLEETCTL_TO_POSTGRES";

/// What `fleetctl backup` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write. It must not exist yet
    #[arg(required_unless_present = "to_postgres")]
    file: Option<PathBuf>,
    /// Copy the store into this empty PostgreSQL database, in place of a file:
    /// postgres://USER@HOST/NAME. The coordinator has to be stopped
    #[arg(long, env = URL_VARIABLE, hide_env_values = true, value_name = "URL")]
    to_postgres: Option<String>,
    /// The coordinator's data directory [default: ~/.local/state/fleetctl/coordinator]
    #[arg(long, env = "FLEETCTL_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

/// Writes a consistent copy, or nothing at all.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let data_dir = folders::coordinator_data_dir(arguments.data_dir.as_deref())?;
    let has_store = data_dir.join("fleet.db").try_exists().with_context(|| {
        format!(
            "cannot read {}: run this as root, or as the coordinator's account",
            data_dir.display()
        )
    })?;
    ensure!(
        has_store,
        "{} has no SQLite store: pass --data-dir, or for PostgreSQL use pg_dump",
        data_dir.display()
    );
    match (arguments.file, arguments.to_postgres) {
        (Some(file), None) => copy_to_file(&data_dir, &file).await?,
        (None, Some(url)) => copy_to_postgres(&data_dir, &url).await?,
        _ => bail!(WrongUsage::new(format!(
            "give a file or --to-postgres, and not both. {URL_VARIABLE} counts as the flag"
        ))),
    }
    Ok(ExitCode::SUCCESS)
}

async fn copy_to_file(data_dir: &Path, file: &Path) -> Result<()> {
    // The copy holds the CA's key. A temporary file is private from the start, and gets its name
    // only once it is complete.
    let folder = std::path::absolute(file)?.with_file_name("");
    let copy = NamedTempFile::new_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let copy_path = copy
        .path()
        .to_str()
        .context("the folder's name must be UTF-8")?;
    Database::in_folder(data_dir).back_up(copy_path).await?;
    copy.as_file().sync_all()?;
    copy.persist_noclobber(file)
        .with_context(|| format!("cannot save {}: choose a new name", file.display()))?;
    say(&format!(
        "Saved {}. It holds the CA's key, so keep it private.",
        file.display()
    ));
    Ok(())
}

async fn copy_to_postgres(data_dir: &Path, url: &str) -> Result<()> {
    let target = database::postgres(url, "--to-postgres", URL_VARIABLE)?;
    // What a coordinator stored during the copy, or after it, would be lost with the move.
    let Lock::Acquired(_until_the_end) = DataDir::try_lock(data_dir)? else {
        bail!(
            "another fleetctl is using {}: stop the coordinator first",
            data_dir.display()
        )
    };
    let show = |table: CopiedTable| say(&format!("{}: {}", table.name, count(table.rows, "row")));
    Database::in_folder(data_dir)
        .copy_to(&target, show)
        .await
        .context("the store was not copied")?;
    say(
        "Copied every table, and checked it. Start the coordinator with --database or \
         FLEETCTL_DATABASE, at the same address. Agents and logins need no new token.",
    );
    say(&format!(
        "The store in {} is unchanged. It holds the CA's key, so keep it private or delete it.",
        data_dir.display()
    ));
    Ok(())
}
