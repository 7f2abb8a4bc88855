//! Finds out what this node has: its cards, their driver, its host and its ports.

use std::time::Duration;

use fleet_platform::memory_limits::MemoryLimits;
use fleet_platform::{hardware, host, network_ports};
use fleet_proto::ending::Kind;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{
    Capability, Driver, DriverProbe, Ending, Gpu, Host, Inventory, Test, Timings, ids,
};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::child::{PROBE, SETTLING, VISIBLE_CARDS};
use crate::process::Process;
use crate::{Config, card_numbers, journal, kernel_log};

const CAPABILITIES: [Capability; 4] = [
    Capability::Steps,
    Capability::Traffic,
    Capability::WideTrials,
    Capability::Live,
];
/// The variable that chooses a process's cards.
pub(crate) const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const NVIDIA_VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// The variables in which Slurm lists the cards that it has given to a job.
const SLURM_CARD_LISTS: [&str; 2] = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"];
const WRONG_ANSWER: &str = "the NVML probe gave a wrong answer";

/// Takes the node's inventory. What cannot be found out is stated in it, so this never fails.
pub async fn take(config: &Config) -> Inventory {
    let mut inventory = take_of_all_cards(config).await;
    let restricted_by = keep_own_cards(&mut inventory.gpus, config.timings.nvml).await;
    inventory.restricted_by = restricted_by.unwrap_or_default().into();
    inventory
}

/// The inventory with every card that NVML shows, whatever CUDA's or Slurm's variables say.
pub(crate) async fn take_of_all_cards(config: &Config) -> Inventory {
    let deadline = config.timings.nvml;
    let DriverProbe { driver, cards } = probe_driver(deadline).await;
    let mut gpus = describe_cards(cards.min(ids::MAX_CARDS as u32), deadline).await;
    let boot_id = host::boot_id();
    let (pci_cards, pci_problem) = match hardware::pci_cards(&config.sysfs) {
        Ok(cards) => (cards, String::new()),
        Err(error) => (Vec::new(), error.to_string()),
    };
    if may_be_confined() {
        card_numbers::renumber(&mut gpus, &pci_cards);
    }
    Inventory {
        node: config.node.clone(),
        labels: config.labels.clone(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        capabilities: CAPABILITIES.map(Into::into).into(),
        later_claims: Vec::new(),
        tests: Test::all().map(Into::into).collect(),
        collapse: journal::load_at_crash(&config.state_dir, &boot_id),
        boot_id,
        host: Some(describe_host()),
        ports: hardware::ports(&config.sysfs),
        network_ports: network_ports::list(&config.sysfs),
        driver,
        gpus,
        restricted_by: String::new(),
        pci_cards,
        pci_problem,
        job_user: config.jobs.user_name(),
        kernel_log_problem: kernel_log::problem(&config.kernel_log).unwrap_or_default(),
    }
}

/// Starts CUDA on these cards without loading them. The error says why it does not start.
pub async fn try_cuda(gpus: &[Gpu], timings: &Timings) -> Result<(), Ending> {
    let uuids: Vec<_> = gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    first_answer(&[VISIBLE_CARDS], &uuids.join(","), timings.nvml).await?;
    Ok(())
}

/// Whether a job's cgroup or a container may be hiding cards from NVML.
fn may_be_confined() -> bool {
    let container_list = std::env::var(NVIDIA_VISIBLE_DEVICES);
    std::env::var_os("SLURM_JOB_ID").is_some() || container_list.is_ok_and(|list| list != "all")
}

/// Describes a card, and gives the probe that goes on to send its readings. Of `wanted`, only the
/// index and any PCI address count.
pub(crate) async fn probe_card(wanted: &Gpu, deadline: Duration) -> Result<(Gpu, Process), Ending> {
    let arguments = [PROBE, &wanted.index.to_string(), &wanted.pci_address];
    match first_answer(&arguments, "", deadline).await? {
        (Answer::Gpu(gpu), probe) => Ok((gpu, probe)),
        _ => Err(Ending::new(Kind::ToolFailed, WRONG_ANSWER)),
    }
}

async fn probe_driver(deadline: Duration) -> DriverProbe {
    let problem = match first_answer(&[PROBE], "", deadline).await {
        Ok((Answer::Driver(found), _)) => return found,
        Ok(_) => WRONG_ANSWER.into(),
        Err(ending) => ending.detail,
    };
    let remedy =
        "Check that `nvidia-smi` works where the agent runs, and look for Xid lines in dmesg.";
    DriverProbe {
        driver: Some(Driver {
            problem,
            remedy: remedy.into(),
            ..Driver::default()
        }),
        cards: 0,
    }
}

/// Probes all cards at once. One that gives no description is listed with the reason.
async fn describe_cards(count: u32, deadline: Duration) -> Vec<Gpu> {
    let mut probes = JoinSet::new();
    for index in 0..count {
        probes.spawn(async move {
            let wanted = Gpu {
                index,
                ..Gpu::default()
            };
            match probe_card(&wanted, deadline).await {
                Ok((gpu, _probe)) => gpu,
                Err(obstacle) => undescribed(index, obstacle),
            }
        });
    }
    let unanswered = Ending::new(
        Kind::NoTelemetry,
        "NVML did not answer for this card, as it did for its neighbours",
    );
    let mut gpus: Vec<_> = (0..count)
        .map(|index| undescribed(index, unanswered.clone()))
        .collect();

    // Until one has answered, each probe's own deadline is the limit.
    let mut wait = 2 * deadline;
    while let Ok(Some(Ok(gpu))) = timeout(wait, probes.join_next()).await {
        if let Some(place) = gpus.get_mut(gpu.index as usize) {
            *place = gpu;
        }
        wait = deadline_after_a_neighbour(deadline);
    }
    gpus
}

/// How long to wait for a card once another has answered. Without persistence mode the first call
/// starts the driver on every card, and that is over by then. It is 10 s by default, and always
/// leaves a busy card the time to settle.
fn deadline_after_a_neighbour(nvml_deadline: Duration) -> Duration {
    (nvml_deadline * 2 / 9).max(2 * SETTLING)
}

fn undescribed(index: u32, obstacle: Ending) -> Gpu {
    Gpu {
        index,
        obstacle: Some(obstacle),
        ..Gpu::default()
    }
}

/// Leaves out the cards that are not this agent's, and names the variable that restricts it.
async fn keep_own_cards(gpus: &mut Vec<Gpu>, deadline: Duration) -> Option<&'static str> {
    // Only CUDA knows which cards its list means. If it does not start, the tests will say why.
    if let Ok(list) = std::env::var(CUDA_VISIBLE_DEVICES)
        && !gpus.is_empty()
        && let Ok((Answer::Visible(visible), _)) =
            first_answer(&[VISIBLE_CARDS], &list, deadline).await
    {
        gpus.retain(|gpu| visible.uuids.contains(&gpu.uuid));
        return Some(CUDA_VISIBLE_DEVICES);
    }
    if is_slurm_job_without_cards() {
        for gpu in gpus.iter_mut() {
            gpu.obstacle.get_or_insert_with(not_given_by_slurm);
        }
    }
    let restricts = |name: &&str| match std::env::var(name).as_deref() {
        Err(_) | Ok("all") => false,
        // Where CDI brings the cards, the container runtime sets its own variable to "void".
        Ok("void") => gpus.is_empty(),
        Ok(_) => true,
    };
    let variables = [NVIDIA_VISIBLE_DEVICES].into_iter();
    variables.chain(SLURM_CARD_LISTS).find(restricts)
}

fn is_slurm_job_without_cards() -> bool {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let has_cards = is_set(CUDA_VISIBLE_DEVICES) || SLURM_CARD_LISTS.into_iter().any(is_set);
    is_set("SLURM_JOB_ID") && !has_cards
}

fn not_given_by_slurm() -> Ending {
    Ending::new(
        Kind::Setup,
        "this Slurm job was given no GPU, so the cards may be other jobs'",
    )
    .with_remedy(
        "Ask for them with --gres, or where Slurm does not hand them out, \
         name them in CUDA_VISIBLE_DEVICES.",
    )
}

/// Starts a probe, and waits for what it says first.
async fn first_answer(
    arguments: &[&str],
    visible_cards: &str,
    deadline: Duration,
) -> Result<(Answer, Process), Ending> {
    let mut probe = Process::start(arguments, visible_cards)?;
    match timeout(deadline, probe.probe_answer()).await {
        Ok(Some(Answer::Ending(ending))) => Err(ending),
        Ok(Some(answer)) => Ok((answer, probe)),
        Ok(None) => Err(probe.post_mortem("NVML probe").await),
        Err(_) => Err(Ending::new(
            Kind::NoTelemetry,
            format!("NVML did not answer within {} s", deadline.as_secs()),
        )),
    }
}

fn describe_host() -> Host {
    Host {
        cpu_model: host::cpu_model(),
        cores: host::allowed_cores().unwrap_or_default().len() as u32,
        memory_bytes: MemoryLimits::of_this_process().total().unwrap_or(0),
        kernel: host::kernel_release(),
    }
}
