//! `fleetctl doctor`: checks that this machine is set up for fleetctl. It loads nothing and changes
//! nothing.

use std::fs::File;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleet_agent::Config;
use fleet_diagnosis::{Cause, timestamp};
use fleet_platform::{folders, unix_ms};
use fleet_proto::ending::Kind;
use fleet_proto::text::{count, duration};
use fleet_proto::{Gpu, GreetRequest, Greeting, Inventory};
use fleet_report::Style;
use fleet_report::checks::{Check, Grade, checks_text};
use fleet_rpc::access_client::AccessClient;

use crate::cli::node::{LocalAgent, SystemPaths};
use crate::cli::{Format, Remote};
use crate::client::remote;
use crate::config::this_node;
use crate::output;

/// The files through which a program uses the NVIDIA driver.
const DEVICE_FILES: [&str; 2] = ["/dev/nvidiactl", "/dev/nvidia-uvm"];

/// Triage matches a job's log with a node's by their times, so clocks must agree this closely.
const MAX_CLOCK_SKEW_MS: u64 = 5000;

const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(30);

/// What `fleetctl doctor` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    agent: LocalAgent,
    #[command(flatten)]
    paths: SystemPaths,
    #[command(flatten)]
    remote: Remote,
    /// The output's format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

/// Prints each check. Any problem gives the exit status of the cause `environment`.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let timings = this_node::timings_from_environment()?;
    let config = this_node::agent_config(&arguments.agent, arguments.paths, timings)?;
    let node = fleet_agent::take_inventory(&config).await;

    let mut checks = vec![driver(&node)];
    checks.extend(node.gpus.iter().filter_map(unusable_card));
    if !node.gpus.is_empty() {
        checks.push(cuda(&node, &config).await);
    }
    checks.extend(DEVICE_FILES.into_iter().filter_map(unusable_device_file));
    checks.extend(permissions(&node, &config));
    checks.extend(coordinator_and_clock(arguments.remote, &config).await);

    let text = checks_text(&checks, Style::of_stdout());
    output::answer(arguments.format, &text, &checks)?;
    if checks.iter().any(|check| check.status == Grade::Problem) {
        return Ok(Cause::Environment.exit_status().into());
    }
    Ok(ExitCode::SUCCESS)
}

fn ok(name: &'static str, detail: impl ToString) -> Check {
    Check {
        name,
        status: Grade::Ok,
        detail: detail.to_string(),
        remedy: None,
    }
}

fn warning(name: &'static str, detail: impl ToString, remedy: &str) -> Check {
    Check {
        status: Grade::Warning,
        ..problem(name, detail, remedy)
    }
}

fn problem(name: &'static str, detail: impl ToString, remedy: &str) -> Check {
    Check {
        name,
        status: Grade::Problem,
        detail: detail.to_string(),
        remedy: Some(remedy.into()),
    }
}

fn driver(node: &Inventory) -> Check {
    let listed = node.gpus.len();
    let on_bus = node.pci_cards.len();
    if let Some(driver) = node.driver_problem() {
        if driver.absent && on_bus == 0 {
            return ok("driver", "there is no NVIDIA card here, and no driver");
        }
        return problem("driver", &driver.problem, &driver.remedy);
    }
    if listed < on_bus && node.restricted_by.is_empty() {
        return problem(
            "driver",
            format!("it lists {listed} of the {on_bus} cards on the PCI bus"),
            "Look for NVRM lines with `dmesg | fleetctl triage`. In a container, give it every \
             card.",
        );
    }
    let mut detail = format!("{}, with {}", node.driver_version(), count(listed, "card"));
    if node.simulated() {
        detail += ", simulated";
    }
    ok("driver", detail)
}

fn unusable_card(gpu: &Gpu) -> Option<Check> {
    let obstacle = gpu.obstacle.as_ref()?;
    let detail = format!("gpu{}: {}", gpu.index, obstacle.detail);
    let remedy = match obstacle.remedy.as_str() {
        "" => "See what `nvidia-smi` says about it.",
        remedy => remedy,
    };
    Some(match obstacle.kind() {
        Kind::Busy => warning("card", detail, remedy),
        _ => problem("card", detail, remedy),
    })
}

async fn cuda(node: &Inventory, config: &Config) -> Check {
    match fleet_agent::try_cuda(&node.gpus, &config.timings).await {
        Ok(()) => ok("cuda", "it starts"),
        Err(failure) => problem("cuda", &failure.detail, &failure.remedy),
    }
}

fn unusable_device_file(name: &str) -> Option<Check> {
    let path = Path::new(name);
    if !path.exists() || folders::can_read_and_write(path) {
        return None;
    }
    Some(problem(
        "device files",
        format!("{name} cannot be opened"),
        "Add this account to that file's group.",
    ))
}

fn permissions(node: &Inventory, config: &Config) -> [Check; 4] {
    [
        readable(
            "kernel log",
            &config.kernel_log,
            &node.kernel_log_problem,
            "Without it, Xids have only their numbers, and PCIe errors (AER) are missed. Give the \
             agent CAP_SYSLOG, or pass a copy of the log as --kernel-log.",
        ),
        readable(
            "PCI bus",
            &config.sysfs,
            &node.pci_problem,
            "Without it, a card that the driver misses goes unnoticed. Mount the host's /sys, and \
             name it with --sysfs.",
        ),
        writable(
            "state",
            &config.state_dir,
            "An agent needs it. Run this as the agent's account, or choose another --state-dir.",
        ),
        writable(
            "locks",
            &config.lock_dir,
            "Without it, two agents on this node could load the same card. Make it with \
             `install -d -m 1777`.",
        ),
    ]
}

/// `why_not` is what the inventory says of `path`, and is empty if it could be read.
fn readable(name: &'static str, path: &Path, why_not: &str, remedy: &str) -> Check {
    if why_not.is_empty() {
        return ok(name, path.display());
    }
    // After a semicolon comes the inventory's own advice, which `remedy` replaces.
    let (cause, _advice) = why_not.split_once("; ").unwrap_or((why_not, ""));
    warning(name, cause, remedy)
}

fn writable(name: &'static str, folder: &Path, remedy: &str) -> Check {
    if folders::can_write_or_create(folder) {
        return ok(name, folder.display());
    }
    let user = fleet_platform::users::current_name();
    let detail = format!("{user} cannot write in {}", folder.display());
    warning(name, detail, remedy)
}

async fn coordinator_and_clock(mut remote: Remote, config: &Config) -> Vec<Check> {
    let Some(addresses) = remote.coordinator.clone() else {
        let detail = "none is configured, so commands run on this machine alone, by its clock";
        return vec![ok("coordinator", detail)];
    };
    // On a node, it is the agent's certificate that matters.
    let agent_credentials = this_node::agent_credentials(config);
    if remote.credentials.is_none() && File::open(&agent_credentials).is_ok() {
        remote.credentials = Some(agent_credentials);
    }
    let timed = tokio::time::timeout(COORDINATOR_TIMEOUT, greet(&remote)).await;
    let (greeting, own_unix_ms) = match timed.context("it does not answer").flatten() {
        Ok(answer) => answer,
        Err(error) => {
            let remedy = "Its port must be open from here. A node joins, and a person logs in, \
                          with the command that `fleetctl token` prints there.";
            return vec![problem("coordinator", format!("{error:#}"), remedy)];
        }
    };
    let mut detail = format!("{addresses}, version {}", greeting.version);
    if let Some(credential) = greeting.credential {
        let until = timestamp(credential.expires_unix_ms);
        let grant = credential.grant.unwrap_or_default();
        detail += &format!(", as the {grant} until {until}");
    }
    vec![
        ok("coordinator", detail),
        clock(own_unix_ms, greeting.unix_ms),
    ]
}

/// Returns the coordinator's greeting, and this machine's time when it was made.
async fn greet(remote: &Remote) -> Result<(Greeting, u64)> {
    let mut client = AccessClient::new(remote::connect(remote).await?);
    // The first call includes the TLS handshake, so it is the second that is timed.
    if let Err(refusal) = client.greet(GreetRequest {}).await {
        bail!("{}", refusal.message());
    }
    let sent_unix_ms = unix_ms();
    let greeting = client.greet(GreetRequest {}).await?.into_inner();
    Ok((greeting, sent_unix_ms.midpoint(unix_ms())))
}

fn clock(own_unix_ms: u64, coordinator_unix_ms: u64) -> Check {
    let skew_ms = own_unix_ms.abs_diff(coordinator_unix_ms);
    if skew_ms < MAX_CLOCK_SKEW_MS {
        let seconds = MAX_CLOCK_SKEW_MS / 1000;
        return ok("clock", format!("within {seconds} s of the coordinator's"));
    }
    let direction = if own_unix_ms > coordinator_unix_ms {
        "ahead of"
    } else {
        "behind"
    };
    let detail = format!("{} {direction} the coordinator's", duration(skew_ms));
    problem("clock", detail, "Run `timedatectl set-ntp true` on both.")
}
