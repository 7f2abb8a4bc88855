//! `fleetctl epilog`: stores the outcome of each Slurm job.
//!
//! Slurm runs it twice for a job. As PrologSlurmctld it saves the job's GPUs and its start, because
//! Slurm forgets those as the job ends or is requeued. As EpilogSlurmctld it stores the outcome,
//! which it classifies as `analyze` does the rows of a table.

mod ending;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_diagnosis::classify_failure;
use fleet_logs::Signatures;
use fleet_outcomes::OutcomeReader;
use fleet_proto::{Outcome, hostlist};

use self::ending::{Attempt, Ending, Slurm};
use crate::cli::Connection;
use crate::client::{Need, Session};
use crate::launcher::{Card, JobRecord};
use crate::output::say;

/// Slurm forgets a job five minutes after its end.
const DEADLINE: Duration = Duration::from_secs(280);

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

/// One attempt of a job, which has ended.
struct FinishedJob {
    id: String,
    nodes: Vec<String>,
    /// It is empty if the job had no GPUs, or if no prolog saved them.
    cards: Vec<Card>,
    exit_code: String,
    ending: Ending,
    /// In Unix seconds. It is not known for a requeued job whose start no prolog saved.
    start: Option<u64>,
    end: u64,
}

impl FinishedJob {
    /// This blocks until Slurm knows the job's final state.
    fn read(id: String) -> Result<Self> {
        let now = fleet_platform::unix_ms() / 1000;
        let exit_code = required_variable("SLURM_JOB_EXIT_CODE2")?;
        let nodes = hostlist::expand(&required_variable("SLURM_JOB_NODELIST")?)?;
        let saved = take_saved_details(&id).unwrap_or_default();
        let at_start = JobRecord::find(&saved, &id).unwrap_or_default();
        let mut cards = at_start.cards();
        cards.retain(|card| nodes.contains(&card.node));

        let attempt = Attempt {
            id: &id,
            nodes: &nodes,
            exit_code: &exit_code,
            restarts_at_start: at_start.number("Restarts"),
            restarts_at_end: optional_variable("SLURM_JOB_RESTART_COUNT")
                .parse()
                .unwrap_or(0),
        };
        let ending = attempt.ending(&mut RealSlurm)?;
        if ending.is_inferred {
            say(&format!(
                "fleetctl: job {id} is still COMPLETING, and is stored as {}. One of its nodes may \
                 have a hung GPU, or this was not started in the background",
                ending.state
            ));
        }
        Ok(Self {
            start: ending.start.or(at_start.number("StartTime")),
            end: ending.end.unwrap_or(now),
            id,
            nodes,
            cards,
            exit_code,
            ending,
        })
    }

    fn outcomes(&self) -> Result<Vec<Outcome>> {
        let signatures = Signatures::new(Vec::new())?;
        let mut reader = OutcomeReader::new(&signatures, &[], classify_failure);
        reader.add_rows(&Self::COLUMNS, &self.rows())?;
        Ok(reader.identified().collect())
    }

    /// The header of [`Self::rows`]. With sacct's names, the job gets the id that it would get from
    /// sacct's output, and is stored once if it comes both ways.
    const COLUMNS: [&str; 11] = [
        "JobID",
        "JobName",
        "NodeList",
        "gpu",
        "State",
        "ExitCode",
        "FailedNode",
        "Start",
        "End",
        "Partition",
        "User",
    ];

    /// A row for each GPU of the job, or for each node if its GPUs are not known.
    fn rows(&self) -> Vec<Vec<String>> {
        let row = |node: &str, gpu: &str| {
            vec![
                self.id_in_sacct(),
                optional_variable("SLURM_JOB_NAME"),
                node.into(),
                gpu.into(),
                self.ending.state.clone(),
                self.exit_code.clone(),
                self.ending.failed_node.clone(),
                self.start
                    .map(|start| start.to_string())
                    .unwrap_or_default(),
                self.end.to_string(),
                optional_variable("SLURM_JOB_PARTITION"),
                optional_variable("SLURM_JOB_USER"),
            ]
        };
        let row_of_card = |card: &Card| row(&card.node, &card.index);
        let mut rows: Vec<_> = self.cards.iter().map(row_of_card).collect();
        let with_cards: HashSet<_> = self.cards.iter().map(|card| &card.node).collect();
        let without_cards = self.nodes.iter().filter(|node| !with_cards.contains(node));
        rows.extend(without_cards.map(|node| row(node, "")));
        rows
    }

    /// `4737_2` for a task of an array, and `4737+1` for a part of a heterogeneous job.
    fn id_in_sacct(&self) -> String {
        let joined = |whole: &str, mark: char, part: &str| {
            let whole = std::env::var(whole).ok()?;
            let part = std::env::var(part).ok()?;
            Some(format!("{whole}{mark}{part}"))
        };
        joined("SLURM_ARRAY_JOB_ID", '_', "SLURM_ARRAY_TASK_ID")
            .or_else(|| joined("SLURM_HET_JOB_ID", '+', "SLURM_HET_JOB_OFFSET"))
            .unwrap_or_else(|| self.id.clone())
    }
}

struct RealSlurm;

impl Slurm for RealSlurm {
    fn ask(&mut self, program: &str, arguments: &[&str]) -> Result<String> {
        Ok(fleet_scheduler::slurm::command(program, arguments)?)
    }

    fn wait(&mut self, pause: Duration) {
        std::thread::sleep(pause);
    }
}

fn required_variable(name: &str) -> Result<String> {
    std::env::var(name)
        .with_context(|| format!("{name} is not set: this is for Slurm's EpilogSlurmctld"))
}

fn optional_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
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
    let details = RealSlurm.ask("scontrol", &["--details", "show", "job", id])?;
    fs::write(path, details)?;
    Ok(())
}

fn take_saved_details(id: &str) -> Result<String> {
    let path = details_path(id)?;
    let details = fs::read_to_string(&path);
    fs::remove_file(path).ok();
    Ok(details?)
}
