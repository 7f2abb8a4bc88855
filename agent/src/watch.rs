//! The constant watch, outside any task: the kernel's log, the network ports, and each card's
//! temperature and the processes that hold it. It puts no load on anything.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use fleet_logs::Signatures;
use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{
    Boot, Clue, Ending, Gpu, Inventory, Moment, NetworkPort, Observation, Reading,
    THERMAL_SLOWDOWN, Timings,
};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use crate::before_job::notes;
use crate::child::{WATCH_CARD, WATCH_INTERVAL};
use crate::clue_budget::ClueBudget;
use crate::kernel_log::{self, KernelLog};
use crate::process::Process;
use crate::recorder::{Recorder, WATCH_WINDOW};
use crate::{Config, port_watch};

const LOG_INTERVAL: Duration = Duration::from_millis(250);
/// How long after a probe has failed the next one is started.
const RETRY: Duration = Duration::from_secs(300);
const MINUTE: Duration = Duration::from_secs(60);
/// A card that has slowed itself for this many readings in a row is reported at once. It may take
/// the node down before its window is over.
const SLOWED_READINGS_TO_REPORT: u64 = 3;

/// A fact that belongs to no task, stamped with the present time. The device may be empty.
pub(crate) fn observed(device: &str, fact: Fact) -> Observation {
    Observation {
        task: String::new(),
        device: device.into(),
        unix_ms: unix_ms(),
        fact: Some(fact),
    }
}

/// Says which boot of the node this is, and when it began.
pub(crate) fn boot(inventory: &Inventory) -> Observation {
    let boot = Boot {
        id: inventory.boot_id.clone(),
        unix_ms: fleet_platform::boot_unix_ms(),
    };
    observed("", Fact::Boot(boot))
}

/// The watch over a node. Its probes end when this is dropped.
pub(crate) struct NodeWatch {
    cards: JoinSet<()>,
    /// A change closes the window of every card.
    alarm: watch::Sender<()>,
    /// How long a card's probe may be silent.
    silence: Duration,
    observations: mpsc::Sender<Observation>,
}

impl NodeWatch {
    /// A watch over nothing yet, which will send what it sees to `observations`.
    pub(crate) fn new(timings: &Timings, observations: mpsc::Sender<Observation>) -> Self {
        Self {
            cards: JoinSet::new(),
            alarm: watch::Sender::default(),
            // It is 60 s by default, and always leaves room for the probe's own pause.
            silence: (timings.nvml * 4 / 3).max(2 * WATCH_INTERVAL),
            observations,
        }
    }

    /// Starts a probe for each card of the inventory.
    pub(crate) fn watch_cards(&mut self, inventory: &Inventory) {
        for gpu in &inventory.gpus {
            let card = CardWatch {
                gpu: gpu.clone(),
                device: inventory.gpu_id(gpu.index),
                silence: self.silence,
                reports_xids: !inventory.kernel_log_problem.is_empty(),
                last_xid: None,
                recorder: Recorder::default(),
                alarms: self.alarm.subscribe(),
                observations: self.observations.clone(),
            };
            self.cards.spawn(card.run());
        }
    }

    /// Watches the node's network ports. Those that it finds go to `listings`.
    pub(crate) fn watch_ports(&self, config: &Config, listings: mpsc::Sender<Vec<NetworkPort>>) {
        port_watch::start(config, self.observations.clone(), listings);
    }

    /// Passes on the faults that checks before jobs find on the cards of the inventory.
    pub(crate) fn follow_checks(&self, lock_dir: &Path, inventory: &Inventory) {
        let gpus = inventory.gpus.clone();
        tokio::spawn(notes::follow(
            lock_dir.into(),
            gpus,
            self.observations.clone(),
        ));
    }

    /// Ends the probes, because a card cannot be reset while any process has it open. The kernel's
    /// log is still followed.
    pub(crate) fn let_go(&mut self) {
        self.cards = JoinSet::new();
    }

    /// Makes each card send its telemetry now, so that it can be set beside an error.
    pub(crate) fn close_windows(&self) {
        self.alarm.send_replace(());
    }

    /// Follows the kernel's log on a thread of its own, until no one takes the observations.
    pub(crate) fn follow_kernel_log(&self, path: &Path) {
        let warn = |error: io::Error| tracing::warn!("the kernel log is not watched: {error}");
        let path = path.to_owned();
        let alarm = self.alarm.clone();
        let observations = self.observations.clone();
        let follow = move || send_clues(&path, &alarm, &observations).unwrap_or_else(warn);
        if let Err(error) = std::thread::Builder::new().spawn(follow) {
            warn(error);
        }
    }
}

fn send_clues(
    path: &Path,
    alarm: &watch::Sender<()>,
    observations: &mpsc::Sender<Observation>,
) -> io::Result<()> {
    let signatures = Signatures::new(Vec::new()).map_err(io::Error::other)?;
    let mut log = KernelLog::open(path, &signatures)
        .map_err(|error| io::Error::other(kernel_log::explain(path, &error)))?;
    let send = |clue| {
        let observation = observed("", Fact::Clue(clue));
        observations.blocking_send(observation).ok();
    };
    let mut budget = ClueBudget::default();
    let mut minute_began = Instant::now();
    while !observations.is_closed() {
        for clue in log.new_clues()? {
            if budget.admits(&clue) {
                alarm.send_replace(());
                send(clue);
            }
        }
        if minute_began.elapsed() > MINUTE {
            minute_began = Instant::now();
            if let Some(dropped) = budget.renew(unix_ms()) {
                tracing::warn!("{}", dropped.text);
                send(dropped);
            }
        }
        std::thread::sleep(LOG_INTERVAL);
    }
    Ok(())
}

/// Starts the probe that reads a card seldom, and reports its holders and its Xids.
pub(crate) fn start_probe(gpu: &Gpu) -> Result<Process, Ending> {
    Process::start(&[WATCH_CARD, &gpu.index.to_string(), &gpu.pci_address], "")
}

/// The watch over one card.
struct CardWatch {
    gpu: Gpu,
    device: String,
    silence: Duration,
    /// NVML gives only an Xid's number, so it is used only where the kernel's log cannot be read.
    reports_xids: bool,
    /// The number of the Xid that was reported last, and when that was.
    last_xid: Option<(u32, Instant)>,
    recorder: Recorder,
    alarms: watch::Receiver<()>,
    observations: mpsc::Sender<Observation>,
}

impl CardWatch {
    async fn run(mut self) {
        loop {
            let ending = match start_probe(&self.gpu) {
                Ok(probe) => self.follow(probe).await,
                Err(ending) => ending,
            };
            self.close_window().await;
            // Any other ending is the agent's own failure, and says nothing of the card.
            if matches!(ending.kind(), Kind::CardLost | Kind::NoTelemetry) {
                self.send(Fact::Ending(ending)).await;
            }
            sleep(RETRY).await;
        }
    }

    /// Passes on what a probe says, until it fails.
    async fn follow(&mut self, mut probe: Process) -> Ending {
        let mut windows = interval(WATCH_WINDOW);
        let mut slowed_readings = 0;
        loop {
            let answer = tokio::select! {
                _ = windows.tick() => None,
                Ok(()) = self.alarms.changed() => None,
                answer = timeout(self.silence, probe.probe_answer()) => Some(answer),
            };
            let Some(answer) = answer else {
                self.close_window().await;
                continue;
            };
            let Ok(answer) = answer else {
                let detail = format!("NVML did not answer for {} s", self.silence.as_secs());
                return Ending::new(Kind::NoTelemetry, detail);
            };
            match answer {
                Some(Answer::Reading(reading)) => {
                    self.on_reading(reading, &mut slowed_readings).await;
                }
                Some(Answer::Holders(holders)) => self.send(Fact::Holders(holders)).await,
                Some(Answer::Xid(number)) => self.on_xid(number).await,
                Some(Answer::Ending(ending)) => return ending,
                _ => return probe.post_mortem("NVML probe").await,
            }
        }
    }

    async fn on_reading(&mut self, reading: Reading, slowed_readings: &mut u64) {
        self.recorder.reading(reading);
        if reading.throttle_reasons.unwrap_or(0) & THERMAL_SLOWDOWN == 0 {
            *slowed_readings = 0;
            return;
        }
        *slowed_readings += 1;
        if *slowed_readings == SLOWED_READINGS_TO_REPORT {
            self.close_window().await;
        }
    }

    async fn on_xid(&mut self, number: u32) {
        let is_repeat = self
            .last_xid
            .is_some_and(|(last, at)| last == number && at.elapsed() < MINUTE);
        if !self.reports_xids || is_repeat {
            return;
        }
        self.last_xid = Some((number, Instant::now()));
        let at = Some(Moment::utc(unix_ms()));
        let clue = Clue {
            code: Clue::XID.into(),
            about_node: true,
            text: format!("NVML reported Xid {number}"),
            count: 1,
            at,
            last_at: at,
            pci_address: self.gpu.pci_address.clone(),
            values: [(Clue::NUMBER.into(), number.to_string())].into(),
            ..Clue::default()
        };
        self.close_window().await;
        self.send(Fact::Clue(clue)).await;
    }

    async fn close_window(&mut self) {
        for fact in self.recorder.flush() {
            self.send(fact).await;
        }
    }

    async fn send(&self, fact: Fact) {
        let observation = observed(&self.device, fact);
        self.observations.send(observation).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_xid_after_a_storm_of_other_lines_is_sent() {
        let corrected = |bus| {
            format!(
                "pcieport 0000:{bus:02x}:01.0: PCIe Bus Error: severity=Corrected, \
                 type=Physical Layer, (Receiver ID)\n"
            )
        };
        // Each process is a clue of its own, and each card keeps 64 of them.
        let fault = |pid: u32| {
            format!(
                "NVRM: Xid (PCI:0000:{:02x}:00): 13, pid={pid}, x\n",
                pid % 8
            )
        };
        let mut log: String = (0..200).map(corrected).collect();
        log.extend((0..1000).map(fault));
        log += "NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.\n";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, log).unwrap();

        let (sender, mut watched) = mpsc::channel(16);
        NodeWatch::new(&Timings::default(), sender).follow_kernel_log(file.path());
        let mut sent_before = 0;
        let until_the_xid = async {
            while let Some(Fact::Clue(clue)) = watched.recv().await.unwrap().fact
                && clue.xid() != Some(79)
            {
                sent_before += u32::from(clue.xid().is_some());
            }
        };
        timeout(MINUTE, until_the_xid).await.unwrap();
        assert!((8..100).contains(&sent_before), "{sent_before}");
    }
}
