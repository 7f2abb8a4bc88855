//! `fleetctl doctor`. It loads nothing and changes nothing.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_agent::Config;
use fleet_platform::unix_ms;
use fleet_proto::text::{count, duration};
use fleet_proto::{GreetRequest, Greeting, Inventory};
use fleet_report::Style;
use fleet_report::checks::{Check, Grade, checks_text};
use fleet_rpc::access_client::AccessClient;
use rustix::fs::{Access, access};

use crate::cli::{Doctor, Remote};
use crate::{queries, remote, services};

const DEVICE_FILES: [&str; 2] = ["/dev/nvidiactl", "/dev/nvidia-uvm"];
/// Triage joins a job's lines with a node's by their times.
const MOST_SKEW_MS: u64 = 5000;
const TO_ANSWER: Duration = Duration::from_secs(30);

fn check(name: &'static str, grade: Grade, detail: impl Into<String>, remedy: &str) -> Check {
    Check {
        name,
        status: grade,
        detail: detail.into(),
        remedy: Some(remedy.into()).filter(|_| grade != Grade::Ok),
    }
}

async fn driver(node: &Inventory) -> Vec<Check> {
    let cards = node.gpus.len();
    let on_bus = node.pci_cards.len();
    let driver = match node.driver_problem() {
        Some(driver) if driver.absent && on_bus == 0 => check(
            "driver",
            Grade::Ok,
            "there is no NVIDIA card here, and no driver",
            "",
        ),
        Some(driver) => check("driver", Grade::Problem, &driver.problem, &driver.remedy),
        None if cards < on_bus && node.restricted_by.is_empty() => {
            let remedy = "Look for NVRM lines with `dmesg | fleetctl triage`. In a container, give it every card.";
            check(
                "driver",
                Grade::Problem,
                format!("it lists {cards} of the {on_bus} cards on the PCI bus"),
                remedy,
            )
        }
        None => {
            let mark = if node.simulated() { ", simulated" } else { "" };
            check(
                "driver",
                Grade::Ok,
                format!(
                    "{}, with {}{mark}",
                    node.driver_version(),
                    count(cards, "card")
                ),
                "",
            )
        }
    };
    let obstacles = node.gpus.iter().filter_map(|gpu| {
        let why = gpu.obstacle.as_ref()?;
        let grade = if why.kind() == fleet_proto::ending::Kind::Busy {
            Grade::Warning
        } else {
            Grade::Problem
        };
        let remedy = if why.remedy.is_empty() {
            "See what `nvidia-smi` says of it."
        } else {
            &why.remedy
        };
        Some(check(
            "card",
            grade,
            format!("gpu{}: {}", gpu.index, why.detail),
            remedy,
        ))
    });
    let mut checks: Vec<_> = [driver].into_iter().chain(obstacles).collect();
    if cards > 0 {
        checks.push(match fleet_agent::cuda_problem(&node.gpus).await {
            Some(why) => check("cuda", Grade::Problem, why.detail, &why.remedy),
            None => check("cuda", Grade::Ok, "it starts", ""),
        });
    }
    checks
}

fn can_make(folder: &Path) -> bool {
    std::path::absolute(folder).is_ok_and(|it| {
        it.ancestors()
            .find(|it| it.exists())
            .is_some_and(|it| it.is_dir() && access(it, Access::WRITE_OK).is_ok())
    })
}

fn permissions(config: &Config, node: &Inventory) -> Vec<Check> {
    let unless = |name, problem: &str, fine: String, remedy| match problem {
        "" => check(name, Grade::Ok, fine, ""),
        problem => check(
            name,
            Grade::Warning,
            problem.split("; ").next().unwrap_or(problem),
            remedy,
        ),
    };
    let writable = |name, folder: &Path, remedy| {
        let problem = if can_make(folder) {
            String::new()
        } else {
            format!(
                "{} cannot write in {}",
                fleet_agent::own_user_name(),
                folder.display()
            )
        };
        unless(name, &problem, folder.display().to_string(), remedy)
    };
    let shut = DEVICE_FILES.iter().filter(|path| {
        Path::new(path).exists() && access(**path, Access::READ_OK | Access::WRITE_OK).is_err()
    });
    let shut = shut.map(|path| {
        check(
            "device files",
            Grade::Problem,
            format!("{path} cannot be opened"),
            "Add this account to that file's group.",
        )
    });
    let of_log = "Without it, Xids have only their numbers, and AER lines are missed. Give the agent CAP_SYSLOG, or --kernel-log a copy.";
    let of_bus = "Without it, a card that the driver misses goes unnoticed. Mount the host's /sys, and name it with --sysfs.";
    shut.chain([
        unless(
            "kernel log",
            &node.kernel_log_problem,
            config.kernel_log.display().to_string(),
            of_log,
        ),
        unless(
            "PCI bus",
            &node.pci_problem,
            config.sysfs.display().to_string(),
            of_bus,
        ),
        writable(
            "state",
            &config.state_dir,
            "An agent needs it. Run this as the agent's account, or choose another --state-dir.",
        ),
        writable(
            "locks",
            &config.lock_dir,
            "Agents of this node then share no lock. Make it with `install -d -m 1777`.",
        ),
    ])
    .collect()
}

async fn greet(remote: &Remote) -> Result<(Greeting, u64)> {
    let mut client = AccessClient::new(remote::connect(remote).await?);
    client
        .greet(GreetRequest {})
        .await
        .map_err(|refusal| anyhow::anyhow!("{}", refusal.message()))?;
    // The second call has no handshake in its time.
    let before = unix_ms();
    let greeting = client.greet(GreetRequest {}).await?.into_inner();
    Ok((greeting, before.midpoint(unix_ms())))
}

async fn coordinator(config: &Config, mut remote: Remote) -> Vec<Check> {
    let Some(addresses) = remote.coordinator.clone() else {
        return vec![check(
            "coordinator",
            Grade::Ok,
            "none is configured, so commands run on this machine alone, by its clock",
            "",
        )];
    };
    let of_agent = services::dial(config, addresses.clone()).credentials;
    remote.credentials = remote
        .credentials
        .or(Some(of_agent).filter(|path| std::fs::File::open(path).is_ok()));
    let (greeting, own_ms) = match tokio::time::timeout(TO_ANSWER, greet(&remote))
        .await
        .context("it does not answer")
        .flatten()
    {
        Ok(answer) => answer,
        Err(error) => {
            let remedy = "Its port must be open from here. A node joins, and a person logs in, with the command that `fleetctl token` prints there.";
            return vec![check(
                "coordinator",
                Grade::Problem,
                format!("{error:#}"),
                remedy,
            )];
        }
    };
    let who = greeting.credential.map(|it| {
        format!(
            ", as the {} until {}",
            it.grant.unwrap_or_default(),
            fleet_diagnosis::timestamp(it.expires_unix_ms)
        )
    });
    let skew_ms = own_ms.abs_diff(greeting.unix_ms);
    let way = if own_ms > greeting.unix_ms {
        "ahead of"
    } else {
        "behind"
    };
    vec![
        check(
            "coordinator",
            Grade::Ok,
            format!(
                "{addresses}, version {}{}",
                greeting.version,
                who.unwrap_or_default()
            ),
            "",
        ),
        match skew_ms {
            ..MOST_SKEW_MS => check(
                "clock",
                Grade::Ok,
                format!("within {} s of the coordinator's", MOST_SKEW_MS / 1000),
                "",
            ),
            _ => check(
                "clock",
                Grade::Problem,
                format!("{} {way} the coordinator's", duration(skew_ms)),
                "Run `timedatectl set-ntp true` on both.",
            ),
        },
    ]
}

pub async fn run(
    Doctor {
        agent,
        paths,
        remote,
        format,
    }: Doctor,
) -> Result<u8> {
    let config = services::agent_config(&agent, paths)?;
    let node = fleet_agent::take_inventory(&config).await;
    let checks: Vec<_> = [
        driver(&node).await,
        permissions(&config, &node),
        coordinator(&config, remote).await,
    ]
    .into_iter()
    .flatten()
    .collect();
    queries::print_as(format, checks_text(&checks, Style::of_stdout()), &checks)?;
    let has_problem = checks.iter().any(|it| it.status == Grade::Problem);
    Ok(if has_problem {
        fleet_diagnosis::Cause::Environment.exit_status()
    } else {
        0
    })
}
