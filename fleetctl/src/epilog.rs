//! `fleetctl epilog`, for Slurm's EpilogSlurmctld and PrologSlurmctld. A job's outcome goes the way of a table's row.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_logs::Signatures;
use fleet_outcomes::Outcomes;
use fleet_proto::{AddOutcomesRequest, hostlist};
use serde_json::json;

use crate::cli::Connection;
use crate::output::say;
use crate::session::{Need, Session};

/// Slurm forgets a job five minutes after its end.
const DEADLINE: Duration = Duration::from_secs(280);

/// From `scontrol --details show job`: each node with each of its cards, as Slurm numbers them.
fn cards(details: &str) -> Vec<(String, String)> {
    let of_line = |line: &str| {
        let nodes = hostlist::expand(line.strip_prefix("     Nodes=")?.split(' ').next()?).ok()?;
        let (_, gres) = line.split_once("GRES=")?;
        let of_gpus = gres.split(')').filter_map(|it| {
            it.trim_start_matches(',')
                .strip_prefix("gpu")?
                .split_once("(IDX:")
        });
        let indices: Vec<_> = of_gpus
            .filter_map(|it| hostlist::expand(&format!("[{}]", it.1)).ok())
            .flatten()
            .collect();
        Some(
            nodes
                .into_iter()
                .flat_map(|node| {
                    indices
                        .iter()
                        .map(move |index| (node.clone(), index.clone()))
                })
                .collect::<Vec<_>>(),
        )
    };
    details.lines().filter_map(of_line).flatten().collect()
}

fn variable(name: &str) -> Result<String> {
    std::env::var(name)
        .with_context(|| format!("{name} is not set: this is for Slurm's EpilogSlurmctld"))
}

fn details(id: &str) -> Result<String> {
    fleet_scheduler::slurm::command("scontrol", &["--details", "show", "job", id])
        .map_err(anyhow::Error::msg)
}

/// A job is COMPLETING until its epilogs have ended, and until then one that was cancelled looks like any other.
fn final_state(id: &str) -> Result<String> {
    let mut pause = Duration::from_millis(250);
    loop {
        let said = fleet_scheduler::slurm::command(
            "squeue",
            &["--noheader", "--states=all", "--format=%A %T", "--jobs", id],
        );
        let said = said.map_err(anyhow::Error::msg)?;
        match said
            .lines()
            .find_map(|line| line.strip_prefix(id)?.strip_prefix(' '))
            .context("Slurm has forgotten the job")?
        {
            "COMPLETING" => ensure!(
                pause < DEADLINE / 4,
                "the job is still COMPLETING. Start this in the background, as the packaged script does"
            ),
            state => return Ok(state.into()),
        }
        std::thread::sleep(pause);
        pause *= 2;
    }
}

/// Slurm forgets which cards a job had as it ends, so the prolog notes them here.
fn note_of(id: &str) -> Result<PathBuf> {
    let own = rustix::process::geteuid().as_raw();
    let folder = std::env::temp_dir().join(format!("fleetctl-slurm-{own}"));
    DirBuilder::new().mode(0o700).create(&folder).ok();
    let found = fs::symlink_metadata(&folder)?;
    ensure!(
        found.is_dir() && found.uid() == own,
        "{} is someone else's",
        folder.display()
    );
    Ok(folder.join(id.parse::<u64>()?.to_string()))
}

fn rows() -> Result<String> {
    let id = variable("SLURM_JOB_ID")?;
    let exit_code = variable("SLURM_JOB_EXIT_CODE2")?;
    let nodes = hostlist::expand(&variable("SLURM_JOB_NODELIST")?)?;
    let note = note_of(&id).ok();
    let details = note
        .as_ref()
        .and_then(|path| fs::read_to_string(path).ok())
        .unwrap_or_default();
    note.map(fs::remove_file);
    let state = final_state(&id)?;
    let mut places = cards(&details);
    places.retain(|(node, _)| nodes.contains(node));
    let gpus = Some(places.len()).filter(|&count| count > 0);
    if places.is_empty() {
        places = nodes
            .into_iter()
            .map(|node| (node, String::new()))
            .collect();
    }
    let [job, partition, user, restarts] =
        ["JOB_NAME", "JOB_PARTITION", "JOB_USER", "JOB_RESTART_COUNT"]
            .map(|name| variable(&format!("SLURM_{name}")).unwrap_or_default());
    let row = |(node, gpu): &(String, String)| {
        let row = json!({
            "run": format!("{id}.{restarts}"), "job": job, "node": node, "gpu": gpu, "gpus": gpus, "state": state,
            "exit_code": exit_code, "partition": partition, "user": user,
        });
        row.to_string() + "\n"
    };
    Ok(places.iter().map(row).collect())
}

async fn store(connection: &Connection) -> Result<u8> {
    if variable("SLURM_SCRIPT_CONTEXT").is_ok_and(|context| context == "prolog_slurmctld") {
        let id = variable("SLURM_JOB_ID")?;
        return Ok(fs::write(note_of(&id)?, details(&id)?).map(|()| 0)?);
    }
    let rows = tokio::task::spawn_blocking(rows).await??;
    let signatures = Signatures::new(Vec::new()).map_err(anyhow::Error::msg)?;
    let mut table = Outcomes::new(&signatures, &[]);
    table.read(rows.as_bytes())?;
    let outcomes = table
        .identified()
        .map(|it| fleet_proto::Outcome {
            unix_ms: fleet_platform::unix_ms(),
            ..it
        })
        .collect();
    let add = async |session: &mut Session| {
        Ok(session
            .client
            .add_outcomes(AddOutcomesRequest { outcomes })
            .await
            .map(|_| 0)?)
    };
    Session::with(connection, Need::Store, add).await
}

pub async fn run(connection: &Connection) -> u8 {
    if let Err(error) = tokio::time::timeout(DEADLINE, store(connection))
        .await
        .context("it took too long")
        .flatten()
    {
        say(&format!(
            "fleetctl: the job's outcome was not stored: {error:#}"
        ));
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_nodes_cards() {
        let details = "JobId=4 JobName=x\n   JobState=COMPLETING Reason=TimeLimit\n     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=nic:1(IDX:5),gpu:h100:3(IDX:0-1,3)\n     Nodes=b CPU_IDs=0 Mem=0 GRES=\n";
        let found: Vec<_> = cards(details)
            .into_iter()
            .map(|(node, gpu)| format!("{node}/{gpu}"))
            .collect();
        assert_eq!(found.join(" "), "a1/0 a1/1 a1/3 a2/0 a2/1 a2/3");
    }
}
