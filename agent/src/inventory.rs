//! What this node has.

use std::time::Duration;

use fleet_proto::ending::Kind;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Driver, DriverProbe, Ending, Gpu, Host, Inventory, ProbeAnswer};
use stress_kernels::host::MemoryLimits;
use tokio::task::JoinSet;

use crate::child::{PROBE, VISIBLE};
use crate::process::Process;
use crate::sysfs::{self, read_line};
use crate::{Config, journal};

const MAX_CARDS: u32 = fleet_proto::ids::MAX_CARDS as u32;

/// How long to wait for a card once another has answered, which shows that the driver is up.
/// It is 10 s by default, and always leaves a busy card the time to settle.
fn deadline_after_a_neighbour(nvml_deadline: Duration) -> Duration {
    (nvml_deadline * 2 / 9).max(2 * crate::child::SETTLING)
}

pub async fn take(config: &Config) -> Inventory {
    let deadline = config.timings.nvml;
    let DriverProbe { driver, cards } = probe_driver(deadline).await;
    let mut probes = JoinSet::new();
    for index in 0..cards.min(MAX_CARDS) {
        probes.spawn(async move {
            watch_card(index, deadline).await.map_or_else(
                |why| Gpu {
                    index,
                    obstacle: Some(why),
                    ..Gpu::default()
                },
                |(gpu, _)| gpu,
            )
        });
    }
    let unanswered = Ending::new(
        Kind::NoTelemetry,
        "NVML did not answer for this card, as it did for its neighbours",
    );
    let mut gpus: Vec<_> = (0..cards.min(MAX_CARDS))
        .map(|index| Gpu {
            index,
            obstacle: Some(unanswered.clone()),
            ..Gpu::default()
        })
        .collect();
    let mut patience = 2 * deadline;
    while let Ok(Some(Ok(gpu))) = tokio::time::timeout(patience, probes.join_next()).await {
        let index = gpu.index as usize;
        gpus[index] = gpu;
        patience = deadline_after_a_neighbour(deadline);
    }
    let restricted_by = restrict(&mut gpus, deadline).await;
    let boot_id = read_line("/proc/sys/kernel/random/boot_id");
    let (pci_cards, pci_problem) = match sysfs::pci_cards(&config.sysfs) {
        Ok(cards) => (cards, String::new()),
        Err(error) => (
            Vec::new(),
            format!(
                "{}/bus/pci/devices cannot be read: {error}",
                config.sysfs.display()
            ),
        ),
    };
    Inventory {
        capabilities: Vec::new(),
        node: config.node.clone(),
        labels: config.labels.clone(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        collapse: journal::collapse(&config.state_dir, &boot_id),
        boot_id,
        ports: sysfs::ports(&config.sysfs),
        restricted_by,
        tests: fleet_proto::Test::all().map(Into::into).collect(),
        host: Some(host()),
        driver,
        gpus,
        pci_cards,
        pci_problem,
        job_user: config.jobs.user_name(),
        kernel_log_problem: crate::kernel_log::problem(&config.kernel_log),
    }
}

/// Leaves out the cards that are not the agent's, and names what says so.
async fn restrict(gpus: &mut Vec<Gpu>, deadline: Duration) -> String {
    const OF_CUDA: &str = "CUDA_VISIBLE_DEVICES";
    if let Some(list) = std::env::var(OF_CUDA).ok().filter(|_| !gpus.is_empty()) {
        // If CUDA does not start, the tests will say why.
        if let Ok((Answer::Visible(visible), _)) = first_answer(&[VISIBLE], &list, deadline).await {
            gpus.retain(|gpu| visible.uuids.contains(&gpu.uuid));
            return OF_CUDA.into();
        }
    }
    let is_set = |name: &str| std::env::var_os(name).is_some();
    if is_set("SLURM_JOB_ID")
        && ![OF_CUDA, "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"]
            .into_iter()
            .any(is_set)
    {
        let theirs = Ending::new(Kind::Setup, "this Slurm job was given no GPU, so the cards may be other jobs'")
            .with_remedy("Ask for them with --gres, or where Slurm does not hand them out, name them in CUDA_VISIBLE_DEVICES.");
        gpus.iter_mut()
            .for_each(|gpu| gpu.obstacle = gpu.obstacle.take().or(Some(theirs.clone())));
    }
    // Where CDI brings the cards, the runtime sets its own variable to void.
    let restricts = |name: &&str| {
        std::env::var(name)
            .is_ok_and(|cards| cards != "all" && (cards != "void" || gpus.is_empty()))
    };
    [
        "NVIDIA_VISIBLE_DEVICES",
        "SLURM_STEP_GPUS",
        "SLURM_JOB_GPUS",
    ]
    .into_iter()
    .find(restricts)
    .unwrap_or("")
    .into()
}

// TEMPORARY
/// [`try_cuda`] with the default timings.
pub async fn cuda_problem(gpus: &[Gpu]) -> Option<Ending> {
    try_cuda(gpus, &fleet_proto::Timings::default()).await.err()
}

/// Starts CUDA on these cards without loading them. The error says why it does not start.
pub async fn try_cuda(gpus: &[Gpu], timings: &fleet_proto::Timings) -> Result<(), Ending> {
    first_answer(
        &[VISIBLE],
        &gpus
            .iter()
            .map(|gpu| &*gpu.uuid)
            .collect::<Vec<_>>()
            .join(","),
        timings.nvml,
    )
    .await?;
    Ok(())
}

async fn first_answer(
    arguments: &[&str],
    visible_cards: &str,
    deadline: Duration,
) -> Result<(Answer, Process), Ending> {
    let mut probe = Process::start(arguments, visible_cards)?;
    match tokio::time::timeout(deadline, probe.receive::<ProbeAnswer>())
        .await
        .map(|answer| answer?.answer)
    {
        Ok(Some(Answer::Ending(ending))) => Err(ending),
        Ok(Some(answer)) => Ok((answer, probe)),
        Ok(None) => Err(probe.post_mortem("NVML probe").await),
        Err(_) => Err(Ending::new(
            Kind::NoTelemetry,
            format!("NVML did not answer within {} s", deadline.as_secs()),
        )),
    }
}

async fn probe_driver(deadline: Duration) -> DriverProbe {
    let problem = match first_answer(&[PROBE], "", deadline).await {
        Ok((Answer::Driver(found), _)) => return found,
        Ok(_) => "the NVML probe gave a wrong answer".into(),
        Err(ending) => ending.detail,
    };
    let remedy =
        "Check that `nvidia-smi` works where the agent runs, and look for Xid lines in dmesg."
            .into();
    DriverProbe {
        driver: Some(Driver {
            problem,
            remedy,
            ..Driver::default()
        }),
        cards: 0,
    }
}

/// Describes a card. The process then sends readings.
pub async fn watch_card(index: u32, deadline: Duration) -> Result<(Gpu, Process), Ending> {
    match first_answer(&[PROBE, &index.to_string()], "", deadline).await? {
        (Answer::Gpu(gpu), probe) => Ok((gpu, probe)),
        _ => Err(Ending::new(
            Kind::ToolFailed,
            "the NVML probe gave a wrong answer",
        )),
    }
}

fn host() -> Host {
    let cpuinfo = read_line("/proc/cpuinfo");
    let model = cpuinfo
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == "model name");
    Host {
        cpu_model: model.map_or("", |(_, model)| model.trim()).into(),
        cores: rustix::thread::sched_getaffinity(None).map_or(0, |cores| cores.count()),
        memory_bytes: MemoryLimits::of_this_process().total().unwrap_or(0),
        kernel: read_line("/proc/sys/kernel/osrelease"),
    }
}
