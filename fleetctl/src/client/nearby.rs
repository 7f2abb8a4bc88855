//! Notices that a command with no coordinator was probably meant for a fleet. It would otherwise
//! answer from this machine's own store, which knows nothing of that fleet's faults.

use std::path::PathBuf;

use anyhow::{Result, bail};
use fleet_rpc::Address;

use super::data_dir::{self, Holder};
use crate::cli::Connection;
use crate::config::folders;
use crate::output::say;

/// The data directory of the package's unit.
const PACKAGED_DATA_DIR: &str = "/var/lib/fleetctl";

/// The socket of a coordinator daemon that runs here, in one of the usual folders that this account
/// can read.
pub fn local_daemon() -> Option<Address> {
    let own_folder = folders::coordinator_data_dir(None).ok();
    let mut folders = own_folder
        .into_iter()
        .chain([PathBuf::from(PACKAGED_DATA_DIR)]);
    folders.find_map(|folder| match data_dir::last_holder(&folder) {
        Ok(Holder::Daemon(address)) if data_dir::is_locked(&folder) => Some(address),
        _ => None,
    })
}

/// The address of a coordinator that this user has logged in to.
fn login() -> Option<String> {
    let files = std::fs::read_dir(folders::in_user_state("credentials").ok()?).ok()?;
    let names = files.filter_map(|file| file.ok()?.file_name().into_string().ok());
    let addresses = names.filter_map(|name| Some(name.strip_suffix(".pem")?.to_owned()));
    addresses.min()
}

/// Whether nothing says which store the user means.
fn uses_default_store(connection: &Connection) -> bool {
    !connection.has_coordinator() && connection.data_dir.is_none()
}

/// Tells the user how to reach the fleet, if the command is about to read the default store.
pub(super) fn remark(connection: &Connection) {
    if !uses_default_store(connection) {
        return;
    }
    let (reason, address) = if let Some(address) = local_daemon() {
        ("A coordinator runs on this machine", address.to_string())
    } else if let Some(address) = login() {
        ("You have logged in to a coordinator", address)
    } else {
        return;
    };
    say(&format!(
        "{reason}, but none is configured, so this uses the store of this machine alone. For the \
         fleet, pass --coordinator {address} or set FLEETCTL_COORDINATOR."
    ));
}

/// Refuses to give the default store's state as the fleet's, on the machine of the fleet's own
/// coordinator. A script would take the exit status for a sign-off.
pub fn refuse_lone_store(connection: &Connection) -> Result<()> {
    if uses_default_store(connection)
        && let Some(address) = local_daemon()
    {
        bail!(
            "a coordinator runs on this machine, but none is configured. For its fleet, pass \
             --coordinator {address}. For this machine's own runs, pass --data-dir {}",
            data_dir::local_data_dir(connection)?.display()
        );
    }
    Ok(())
}
