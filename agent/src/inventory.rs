//! What this node has.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use fleet_proto::ending::Kind;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Driver, DriverProbe, Ending, Gpu, Host, Inventory, PciCard, ProbeAnswer};
use stress_kernels::host::MemoryLimits;
use tokio::task::JoinSet;

use crate::Config;
use crate::child::PROBE;
use crate::process::Process;

/// Without persistence mode, the first call starts the driver on every card of the box.
const DEADLINE: Duration = Duration::from_secs(45);
const MAX_CARDS: u32 = 256;

pub async fn take(config: &Config) -> Inventory {
    let DriverProbe { driver, cards } = probe_driver().await;
    let mut probes = JoinSet::new();
    for index in 0..cards.min(MAX_CARDS) {
        probes.spawn(async move {
            watch_card(index)
                .await
                .map_or_else(|why| Gpu { index, obstacle: Some(why), ..Gpu::default() }, |(gpu, _)| gpu)
        });
    }
    let mut gpus = probes.join_all().await;
    gpus.sort_by_key(|gpu| gpu.index);
    let (pci_cards, pci_problem) = match pci_cards(&config.sysfs) {
        Ok(cards) => (cards, String::new()),
        Err(error) => {
            (Vec::new(), format!("{}/bus/pci/devices cannot be read: {error}", config.sysfs.display()))
        }
    };
    Inventory {
        node: config.node.clone(),
        labels: config.labels.clone(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        boot_id: read_line("/proc/sys/kernel/random/boot_id"),
        host: Some(host()),
        driver,
        gpus,
        pci_cards,
        pci_problem,
        job_user: config.jobs.user_name(),
        kernel_log_problem: crate::kernel_log::problem(&config.kernel_log),
    }
}

async fn first_answer(arguments: &[&str]) -> Result<(Answer, Process), Ending> {
    let mut probe = Process::start(arguments, "")?;
    match tokio::time::timeout(DEADLINE, probe.receive::<ProbeAnswer>()).await.map(|answer| answer?.answer) {
        Ok(Some(Answer::Ending(ending))) => Err(ending),
        Ok(Some(answer)) => Ok((answer, probe)),
        Ok(None) => Err(probe.post_mortem("NVML probe").await),
        Err(_) => Err(Ending::new(
            Kind::NoTelemetry,
            format!("NVML did not answer within {} s", DEADLINE.as_secs()),
        )),
    }
}

async fn probe_driver() -> DriverProbe {
    let problem = match first_answer(&[PROBE]).await {
        Ok((Answer::Driver(found), _)) => return found,
        Ok(_) => "the NVML probe gave a wrong answer".into(),
        Err(ending) => ending.detail,
    };
    let remedy =
        "Check that `nvidia-smi` works where the agent runs, and look for Xid lines in dmesg.".into();
    DriverProbe { driver: Some(Driver { problem, remedy, ..Driver::default() }), cards: 0 }
}

/// Describes a card. The process then sends readings.
pub async fn watch_card(index: u32) -> Result<(Gpu, Process), Ending> {
    match first_answer(&[PROBE, &index.to_string()]).await? {
        (Answer::Gpu(gpu), probe) => Ok((gpu, probe)),
        _ => Err(Ending::new(Kind::ToolFailed, "the NVML probe gave a wrong answer")),
    }
}

fn read_line(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn host() -> Host {
    let cpuinfo = read_line("/proc/cpuinfo");
    let model =
        cpuinfo.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == "model name");
    Host {
        cpu_model: model.map_or("", |(_, model)| model.trim()).into(),
        cores: rustix::thread::sched_getaffinity(None).map_or(0, |cores| cores.count()),
        memory_bytes: MemoryLimits::of_this_process().total().unwrap_or(0),
        kernel: read_line("/proc/sys/kernel/osrelease"),
    }
}

fn pci_cards(sysfs: &Path) -> io::Result<Vec<PciCard>> {
    let name = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let slots = fs::read_dir(sysfs.join("bus/pci/slots")).into_iter().flatten().flatten();
    let slots: HashMap<_, _> =
        slots.map(|slot| (read_line(slot.path().join("address")), name(&slot))).collect();
    let mut cards = Vec::new();
    for device in fs::read_dir(sysfs.join("bus/pci/devices"))? {
        let device = device?;
        let (path, address) = (device.path(), name(&device));
        let is_gpu =
            ["0x0300", "0x0302"].iter().any(|class| read_line(path.join("class")).starts_with(class));
        // A virtual function is a share of a card that is already counted.
        if is_gpu && read_line(path.join("vendor")) == "0x10de" && !path.join("physfn").exists() {
            let slot = address
                .split_once('.')
                .and_then(|(device, _)| slots.get(device))
                .cloned()
                .unwrap_or_default();
            cards.push(PciCard { address, slot });
        }
    }
    cards.sort_by(|left, right| left.address.cmp(&right.address));
    Ok(cards)
}
