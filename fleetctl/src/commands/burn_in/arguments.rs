//! The flags of `fleetctl burn-in`.

use std::time::Duration;

use fleet_agent::before_job::SlurmOrder;
use fleet_proto::Test;

use super::network::NetworkFlags;
use crate::cli::{Connection, Limits, Reach, ReportOptions, parse};
use crate::config::suite_network::Devices;

/// What `fleetctl burn-in` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    /// The nodes to test: `all`, a hostlist such as gpu[01-16,20], or labels such as rack=r1
    /// [default: this machine, if there is no coordinator and no Slurm allocation]
    #[arg(long, value_parser = parse::selection, value_name = "SELECTION")]
    pub nodes: Vec<String>,
    /// Test only these devices: ids such as n02/gpu1 or n02/eth1, UUIDs, or whole nodes. With
    /// --retest, a leaf switch too
    #[arg(long, value_delimiter = ',', value_name = "DEVICE")]
    pub only: Vec<String>,
    /// Test again whatever did not pass in this run (a number, or `latest`), with the same suite
    /// and seed
    #[arg(
        long,
        value_parser = parse::run_id,
        conflicts_with_all = ["nodes", "expect_nodes", "suite", "tests", "devices"],
        value_name = "RUN"
    )]
    pub retest: Option<u64>,
    /// Nodes that ought to exist. One that has never joined is reported as untested
    #[arg(long, value_parser = parse::node_names, value_name = "HOSTLIST")]
    pub expect_nodes: Vec<String>,
    /// What to test on each node. `host` is its memory and CPU cores, and `network` its ports.
    /// A suite may choose others, as `cluster` does [default: gpu,host]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    pub devices: Vec<Devices>,
    /// The suite of tests: quick, standard, soak, acceptance, cluster, or a TOML file.
    /// `fleetctl suites` describes them
    #[arg(long, default_value = "quick")]
    pub suite: String,
    /// How long to test each device, such as 90s or 2h. It takes longer if that is too short for
    /// every test to run [default: the suite's]
    #[arg(long, value_parser = parse::duration)]
    pub duration: Option<Duration>,
    /// Run only these tests, such as heat,march,tensor-bf16
    #[arg(long, value_delimiter = ',')]
    pub tests: Vec<Test>,
    /// The seed for all test data [default: a random one, which the report gives]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Load at most this many nodes at once
    #[arg(long, value_name = "NODES", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_parallel: Option<u32>,
    /// How long to wait after starting one node before starting the next
    #[arg(long, default_value = "50ms", value_parser = parse::duration, value_name = "DURATION")]
    pub stagger: Duration,
    /// Print the plan, and start nothing
    #[arg(long, conflicts_with_all = ["detach", "output"])]
    pub dry_run: bool,
    /// Test a node's idle GPUs even if another of its GPUs is in use
    #[arg(long)]
    pub share_node: bool,
    /// Wait for each node to be idle, and give way to jobs. A busy node is tested later
    #[arg(long, conflicts_with = "share_node")]
    pub when_idle: bool,
    /// With --when-idle, how long to wait for busy nodes. Those still busy are then untested
    #[arg(
        long,
        requires = "when_idle",
        default_value = "24h",
        value_parser = parse::duration,
        value_name = "DURATION"
    )]
    pub max_wait: Duration,
    /// Print the run's number and return at once. `fleetctl watch` follows the run
    #[arg(long, conflicts_with = "output")]
    pub detach: bool,
    /// Check only this job's GPUs, for a Slurm prolog or an init container. It takes less than 20 s,
    /// or than --duration. It exits with 10 on a confirmed fault, and otherwise with 0
    #[arg(
        long,
        conflicts_with_all = [
            "nodes", "only", "retest", "expect_nodes", "devices", "suite", "dry_run", "detach",
            "when_idle", "ssh", "srun",
        ]
    )]
    pub before_job: bool,
    /// For --before-job in a prolog: how Slurm numbers a node's GPUs. It is `pci`, `minor`, or the N
    /// of each /dev/nvidiaN in gres.conf, such as 1,2,3,4
    #[arg(long, env = "FLEETCTL_SLURM_GPU_ORDER", value_name = "ORDER")]
    pub slurm_gpu_order: Option<SlurmOrder>,
    /// Do not ask before loading several nodes
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub connection: Connection,
    #[command(flatten)]
    pub report: ReportOptions,
}

impl Arguments {
    /// Whether any flag says which nodes to test.
    pub fn chooses_nodes(&self) -> bool {
        !self.nodes.is_empty()
            || !self.only.is_empty()
            || self.retest.is_some()
            || self.reach.ssh.is_some()
            || self.reach.srun
    }
}
