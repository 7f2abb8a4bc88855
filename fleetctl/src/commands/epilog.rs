//! `fleetctl epilog`: stores the outcome of each Slurm job.
//!
//! Slurm runs it twice for a job. As PrologSlurmctld it saves which GPUs the job has, because Slurm
//! forgets that as the job ends. As EpilogSlurmctld it stores the outcome, which it classifies as
//! `analyze` does the rows of a table.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::classify_failure;
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;
use fleet_proto::{Outcome, hostlist};

use crate::cli::Connection;
use crate::client::{Need, Session};
use crate::output::say;

/// Slurm forgets a job five minutes after its end.
const DEADLINE: Duration = Duration::from_secs(280);

/// The pause between asking for a job's state doubles from the first of these until it passes the
/// second. Together the pauses stay within the deadline.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(70);

/// What `fleetctl epilog` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
}

/// It always succeeds, because Slurm takes a failed epilog for a sick node.
pub async fn run(Arguments { connection }: Arguments) -> ExitCode {
    let timed = tokio::time::timeout(DEADLINE, prolog_or_epilog(&connection)).await;
    if let Err(error) = timed.context("it took too long").flatten() {
        say(&format!(
            "fleetctl: the job's outcome was not stored: {error:#}"
        ));
    }
    ExitCode::SUCCESS
}

async fn prolog_or_epilog(connection: &Connection) -> Result<()> {
    let id = required_variable("SLURM_JOB_ID")?;
    if optional_variable("SLURM_SCRIPT_CONTEXT") == "prolog_slurmctld" {
        return save_details(&id);
    }
    let job = tokio::task::spawn_blocking(|| FinishedJob::read(id)).await??;
    let outcomes = job.outcomes()?;
    let store = async |session: &mut Session| session.add_outcomes(outcomes).await;
    Session::with(connection, Need::Store, store).await?;
    Ok(())
}

/// One GPU of a job.
struct Card {
    node: String,
    /// The GPU's number on its node, as Slurm counts.
    index: String,
}

/// What Slurm says of a job that has ended.
struct FinishedJob {
    id: String,
    nodes: Vec<String>,
    /// It is empty if the job had no GPUs, or if no prolog saved them.
    cards: Vec<Card>,
    state: String,
    exit_code: String,
}

impl FinishedJob {
    /// This blocks until Slurm knows the job's final state.
    fn read(id: String) -> Result<Self> {
        let exit_code = required_variable("SLURM_JOB_EXIT_CODE2")?;
        let nodes = hostlist::expand(&required_variable("SLURM_JOB_NODELIST")?)?;
        let mut cards = cards_in(&take_saved_details(&id).unwrap_or_default());
        cards.retain(|card| nodes.contains(&card.node));
        Ok(Self {
            state: final_state(&id)?,
            id,
            nodes,
            cards,
            exit_code,
        })
    }

    fn outcomes(&self) -> Result<Vec<Outcome>> {
        let signatures = Signatures::new(Vec::new())?;
        let mut reader = OutcomeReader::new(&signatures, &[], classify_failure);
        reader.add_rows(&Self::COLUMNS, &self.rows())?;
        let unix_ms = fleet_platform::unix_ms();
        let outcomes = reader.identified();
        Ok(outcomes
            .map(|outcome| Outcome { unix_ms, ..outcome })
            .collect())
    }

    /// The header of [`Self::rows`].
    const COLUMNS: [&str; 9] = [
        "run",
        "job",
        "node",
        "gpu",
        "gpus",
        "state",
        "exit_code",
        "partition",
        "user",
    ];

    /// A row for each GPU of the job, or for each node if its GPUs are not known.
    fn rows(&self) -> Vec<Vec<String>> {
        // A job that is requeued keeps its id.
        let run = format!(
            "{}.{}",
            self.id,
            optional_variable("SLURM_JOB_RESTART_COUNT")
        );
        let row = |node: &str, gpu: &str, gpu_count: &str| {
            vec![
                run.clone(),
                optional_variable("SLURM_JOB_NAME"),
                node.into(),
                gpu.into(),
                gpu_count.into(),
                self.state.clone(),
                self.exit_code.clone(),
                optional_variable("SLURM_JOB_PARTITION"),
                optional_variable("SLURM_JOB_USER"),
            ]
        };
        if self.cards.is_empty() {
            return self.nodes.iter().map(|node| row(node, "", "")).collect();
        }
        let gpu_count = self.cards.len().to_string();
        let row_of_card = |card: &Card| row(&card.node, &card.index, &gpu_count);
        self.cards.iter().map(row_of_card).collect()
    }
}

fn required_variable(name: &str) -> Result<String> {
    std::env::var(name)
        .with_context(|| format!("{name} is not set: this is for Slurm's EpilogSlurmctld"))
}

fn optional_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn slurm(program: &str, arguments: &[&str]) -> Result<String> {
    Ok(fleet_scheduler::slurm::command(program, arguments)?)
}

/// The file in which the prolog leaves a job's details for the epilog.
fn details_path(id: &str) -> Result<PathBuf> {
    let folder = fleet_platform::folders::own_in_temp_dir("fleetctl-slurm")?;
    // Only a number is safe to use as a file's name.
    let number: u64 = id.parse()?;
    Ok(folder.join(number.to_string()))
}

fn save_details(id: &str) -> Result<()> {
    let path = details_path(id)?;
    fs::write(path, slurm("scontrol", &["--details", "show", "job", id])?)?;
    Ok(())
}

fn take_saved_details(id: &str) -> Result<String> {
    let path = details_path(id)?;
    let details = fs::read_to_string(&path);
    fs::remove_file(path).ok();
    Ok(details?)
}

/// A job is COMPLETING until its epilogs have ended. Until then, one that was cancelled looks like
/// any other.
fn final_state(id: &str) -> Result<String> {
    let query = ["--noheader", "--states=all", "--format=%A %T", "--jobs", id];
    let mut pause = FIRST_PAUSE;
    loop {
        let listing = slurm("squeue", &query)?;
        let state = listing
            .lines()
            .find_map(|line| line.strip_prefix(id)?.strip_prefix(' '))
            .context("Slurm has forgotten the job")?;
        if state != "COMPLETING" {
            return Ok(state.into());
        }
        ensure!(
            pause < LONGEST_PAUSE,
            "the job is still COMPLETING. Start this in the background, as the packaged script does"
        );
        std::thread::sleep(pause);
        pause *= 2;
    }
}

/// Reads a job's GPUs from the output of `scontrol --details show job`.
fn cards_in(details: &str) -> Vec<Card> {
    details
        .lines()
        .filter_map(cards_on_line)
        .flatten()
        .collect()
}

/// Reads a line such as `     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=gpu:h100:3(IDX:0-1,3)`.
fn cards_on_line(line: &str) -> Option<Vec<Card>> {
    let (nodes, rest) = line.strip_prefix("     Nodes=")?.split_once(' ')?;
    let (_, resources) = rest.split_once("GRES=")?;
    let indices: Vec<String> = resources
        .split(')')
        .filter_map(gpu_indices)
        .flatten()
        .collect();
    let mut cards = Vec::new();
    for node in hostlist::expand(nodes).ok()? {
        for index in &indices {
            cards.push(Card {
                node: node.clone(),
                index: index.clone(),
            });
        }
    }
    Some(cards)
}

/// Reads one resource such as `,gpu:h100:3(IDX:0-1,3`. Returns `None` if it is not GPUs.
fn gpu_indices(resource: &str) -> Option<Vec<String>> {
    let after_name = resource.trim_start_matches(',').strip_prefix("gpu")?;
    let (_, ranges) = after_name.split_once("(IDX:")?;
    hostlist::expand(&format!("[{ranges}]")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_nodes_cards() {
        let details = [
            "JobId=4 JobName=x",
            "   JobState=COMPLETING Reason=TimeLimit",
            "     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=nic:1(IDX:5),gpu:h100:3(IDX:0-1,3)",
            "     Nodes=b CPU_IDs=0 Mem=0 GRES=",
        ];
        let found: Vec<_> = cards_in(&details.join("\n"))
            .into_iter()
            .map(|card| format!("{}/{}", card.node, card.index))
            .collect();
        assert_eq!(found.join(" "), "a1/0 a1/1 a1/3 a2/0 a2/1 a2/3");
    }
}
