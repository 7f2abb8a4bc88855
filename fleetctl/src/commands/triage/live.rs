//! `fleetctl triage --live`: has the nodes look at the jobs that are running on them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fleet_proto::gap::Kind;
use fleet_proto::{Look, LookRequest, NodeSnapshot, Selection};
use tonic::Code;

use crate::cli::{Connection, Reach, Remote, parse};
use crate::client::{Need, Session, replies};
use crate::launcher::Launcher;
use crate::output::say;

/// The flags of a look at running jobs.
#[derive(clap::Args)]
#[command(next_help_heading = "A job that is hanging now")]
pub struct Options {
    /// Look at the jobs that are running on the nodes, and name the rank that holds one up. It
    /// leaves them as they are
    #[arg(long)]
    pub live: bool,
    /// Only the job with this Slurm id, or with this name in an earlier report
    #[arg(long, requires = "live", value_name = "NAME")]
    job: Option<String>,
    /// How long to watch them. Make it longer than a step of the job
    #[arg(long, default_value = "10s", value_parser = watch, requires = "live")]
    watch: Duration,
    /// Start temporary agents on these hosts with your own ssh. It needs no coordinator
    #[arg(
        long,
        value_parser = parse::node_names,
        requires = "live",
        conflicts_with = "srun",
        value_name = "HOSTLIST"
    )]
    pub ssh: Option<String>,
    /// Start temporary agents with srun on the nodes of this Slurm allocation. In an allocation
    /// this is the default, unless a coordinator is configured
    #[arg(long, requires = "live")]
    srun: bool,
    /// The path of fleetctl on those nodes
    /// [default: ssh sends this binary, and srun uses this binary's path]
    #[arg(long, env = "FLEETCTL_REMOTE_BINARY", value_name = "PATH")]
    remote_binary: Option<String>,
}

fn watch(text: &str) -> Result<Duration> {
    let watch = parse::duration(text)?;
    ensure!(
        (Look::SHORTEST_WATCH..=Look::LONGEST_WATCH).contains(&watch),
        "a job is watched for 100ms to 5m"
    );
    Ok(watch)
}

impl Options {
    /// What the nodes are asked for.
    pub fn look(&self) -> Look {
        Look {
            watch_ms: parse::milliseconds(self.watch),
            job: self.job.clone().unwrap_or_default(),
            ..Look::default()
        }
    }

    /// Says that the look has begun, since it takes a while.
    pub fn announce(&self) {
        let watch = humantime::format_duration(self.watch);
        say(&format!("Watching the running jobs for {watch}."));
    }

    /// Looks through temporary agents. Gives `None` if neither the flags nor a Slurm allocation
    /// call for any.
    pub async fn look_with_own_agents(
        &self,
        remote: &Remote,
        selection: &str,
    ) -> Result<Option<Vec<NodeSnapshot>>> {
        let reach = Reach {
            ssh: self.ssh.clone(),
            srun: self.srun,
            remote_binary: self.remote_binary.clone(),
            on_drained: false,
        };
        let mut connection = Connection {
            remote: remote.clone(),
            data_dir: None,
        };
        let Some(launcher) = Launcher::choose(&reach, &connection)? else {
            return Ok(None);
        };
        // The usual store may be in use, by the very experiment that hangs.
        let store = fleet_platform::folders::private_temporary()
            .context("cannot make a folder in TMPDIR")?;
        connection.data_dir = Some(store.path().into());
        let look = Look {
            reads_kernel_log: true,
            ..self.look()
        };
        let work = async |session: &mut Session| {
            self.announce();
            ask(session, "all", look).await
        };
        let mut snapshots = Session::with_nodes(&connection, &reach, Need::Agent, work).await?;

        for node in &launcher.nodes {
            if snapshots.iter().all(|snapshot| snapshot.node != *node) {
                snapshots.push(NodeSnapshot::missing(node, Kind::Offline));
            }
        }
        // Temporary agents have no labels.
        let selection: Selection = selection.parse()?;
        snapshots.retain(|snapshot| selection.admits(&snapshot.node, &Default::default()));
        ensure!(
            !snapshots.is_empty(),
            "--nodes takes none of the nodes that were reached"
        );
        Ok(Some(snapshots))
    }
}

/// Has the coordinator ask the agents of the selected nodes.
pub async fn ask(session: &mut Session, selection: &str, look: Look) -> Result<Vec<NodeSnapshot>> {
    let request = LookRequest {
        nodes: selection.into(),
        look: Some(look),
        user: fleet_platform::users::current_name(),
    };
    match session.client.look_at_jobs(request).await {
        Ok(reply) => replies::collect(reply).await,
        Err(status) if status.code() == Code::Unimplemented => {
            bail!("this coordinator is too old for --live: upgrade it, or pass --ssh HOSTLIST")
        }
        Err(status) => Err(status.into()),
    }
}
