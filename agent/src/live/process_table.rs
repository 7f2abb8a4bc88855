//! Reads what is needed of each of the node's processes to tell which are a job's ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use fleet_platform::processes::{self, Activity};
use fleet_platform::users;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::blocking;
use super::launch::Variables;

const LISTING_DEADLINE: Duration = Duration::from_secs(10);
/// The deadlines for reading one process, and for reading them all.
const PROCESS_DEADLINE: Duration = Duration::from_secs(5);
const TABLE_DEADLINE: Duration = Duration::from_secs(15);
/// An account's name may come from a directory server, which a node that is cut off waits for.
const NAME_DEADLINE: Duration = Duration::from_secs(5);
const READ_AT_ONCE: usize = 16;
/// Ids are reused, so a chain of parents that is read one by one could be a loop.
const MOST_ANCESTORS: usize = 256;
/// A longer command is left out.
const MOST_COMMAND_BYTES: usize = 8 << 10;
/// The verb of the agents that `--ssh` and `--srun` start.
const TEMPORARY_AGENT: &str = "temporary-agent";

/// What sort of program a process runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Program {
    Python,
    /// A shell, or another program that only starts the one that matters.
    Wrapper,
    /// fleetctl itself, which has a rank too when srun starts it.
    Ours,
    #[default]
    Other,
}

/// How much of a process could be read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Access {
    Whole,
    /// It is another account's.
    Denied,
    /// The kernel did not answer in time.
    #[default]
    Stuck,
}

/// One process.
#[derive(Clone, Default)]
pub(super) struct Entry {
    pub pid: u32,
    pub own_pid: u32,
    pub parent: u32,
    pub start_ticks: u64,
    pub user_id: u32,
    pub user_name: String,
    pub access: Access,
    pub program: Program,
    pub command: Vec<String>,
    pub directory: String,
    pub variables: Variables,
    pub shares_network: bool,
}

/// Processes, by their ids.
#[derive(Default)]
pub(super) struct ProcessTable(pub BTreeMap<u32, Entry>);

impl ProcessTable {
    /// Its parent, and so on upwards, as far as the table goes.
    pub(super) fn ancestors<'a>(&'a self, entry: &Entry) -> impl Iterator<Item = &'a Entry> {
        let parent = self.0.get(&entry.parent);
        std::iter::successors(parent, |child| self.0.get(&child.parent)).take(MOST_ANCESTORS)
    }
}

/// Reads every process, or only those that descend from one. The table is empty if the kernel does
/// not list them in time.
pub(super) async fn read(descendants_of: Option<u32>) -> ProcessTable {
    let listing = blocking::within(LISTING_DEADLINE, move || list(descendants_of));
    let mut table = listing.await.unwrap_or_default();

    let deadline = Instant::now() + TABLE_DEADLINE;
    let mut readings = stream::iter(table.0.values().cloned().collect::<Vec<_>>())
        .map(|entry| blocking::within(PROCESS_DEADLINE, move || with_details(entry)))
        .buffer_unordered(READ_AT_ONCE);
    while let Ok(Some(reading)) = timeout_at(deadline, readings.next()).await {
        table.0.extend(reading.map(|entry| (entry.pid, entry)));
    }
    name_users(&mut table, NAME_DEADLINE, users::name_of).await;
    table
}

/// An account whose name does not come in time goes by its id.
async fn name_users(table: &mut ProcessTable, deadline: Duration, name_of: fn(u32) -> String) {
    let ids: BTreeSet<_> = table.0.values().map(|entry| entry.user_id).collect();
    let look_up = |id| async move { (id, blocking::within(deadline, move || name_of(id)).await) };
    let names = BTreeMap::from_iter(join_all(ids.into_iter().map(look_up)).await);
    for entry in table.0.values_mut() {
        let name = names.get(&entry.user_id).cloned().flatten();
        entry.user_name = name.unwrap_or_else(|| format!("uid {}", entry.user_id));
    }
}

/// Lists the processes with those facts that cannot block.
fn list(descendants_of: Option<u32>) -> ProcessTable {
    let entries = processes::all().into_iter().filter_map(|pid| {
        let status = processes::status(pid)?;
        if status.is_kernel_thread || status.activity == Activity::Ended {
            return None;
        }
        let accounting = processes::accounting(pid)?;
        let entry = Entry {
            pid,
            own_pid: accounting.own_id.unwrap_or(pid),
            parent: status.parent,
            start_ticks: status.start_ticks,
            user_id: accounting.user_id,
            ..Entry::default()
        };
        Some((pid, entry))
    });
    let all = ProcessTable(entries.collect());
    let Some(root) = descendants_of else {
        return all;
    };
    let descends = |entry: &&Entry| all.ancestors(entry).any(|ancestor| ancestor.pid == root);
    let descendants = all.0.values().filter(descends);
    ProcessTable(
        descendants
            .map(|entry| (entry.pid, entry.clone()))
            .collect(),
    )
}

fn with_details(mut entry: Entry) -> Entry {
    let pid = entry.pid;
    entry.access = Access::Whole;
    match processes::environment(pid, Variables::is_wanted) {
        Ok(variables) => entry.variables = variables.into_iter().collect(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => entry.access = Access::Denied,
        // It has ended since it was listed.
        Err(_) => {}
    }
    let command = processes::command(pid).unwrap_or_default();
    let called = command.first().map_or("", String::as_str);
    entry.program = match Program::named(Path::new(called)) {
        // A process may have given itself a title in the place of its command.
        Program::Other => Program::named(&processes::program(pid).unwrap_or_default()),
        program => program,
    };
    // A site's script may stand between srun and a temporary agent, and has that agent's rank.
    if pid == std::process::id() || command.iter().any(|word| word == TEMPORARY_AGENT) {
        entry.program = Program::Ours;
    }
    if command.iter().map(|word| word.len() + 1).sum::<usize>() <= MOST_COMMAND_BYTES {
        entry.command = command;
    }
    let directory = processes::directory(pid).unwrap_or_default();
    entry.directory = directory.to_string_lossy().into();
    entry.shares_network = processes::shares_network(pid).unwrap_or(true);
    entry
}

impl Program {
    pub(super) fn named(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match &*name {
            "fleetctl" => Self::Ours,
            "sh" | "bash" | "dash" | "zsh" | "tee" | "time" | "timeout" | "uv" | "nsys"
            | "srun" | "orted" | "prted" | "hydra_pmi_proxy" => Self::Wrapper,
            _ if name.starts_with("python") => Self::Python,
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_directory_server_that_never_answers_leaves_an_account_with_its_id() {
        let mut table = ProcessTable([(7, Entry::default())].into());
        name_users(&mut table, Duration::from_secs(600), |_| "ann".into()).await;
        assert_eq!(table.0[&7].user_name, "ann");

        let never = |_| loop {
            std::thread::park();
        };
        name_users(&mut table, Duration::from_millis(10), never).await;
        assert_eq!(table.0[&7].user_name, "uid 0");
    }
}
