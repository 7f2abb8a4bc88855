//! The constant watch: the kernel log, and each card's temperature and holders. It puts no load on anything.

use std::time::{Duration, Instant};

use fleet_logs::Signatures;
use fleet_platform::unix_ms;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::probe_answer::Answer;
use fleet_proto::{Boot, Clue, Ending, Gpu, Inventory, Moment, Observation, ProbeAnswer};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use crate::Config;
use crate::child::WATCH;
use crate::kernel_log::{self, KernelLog};
use crate::process::Process;
use crate::recorder::Recorder;

const LOG_INTERVAL: Duration = Duration::from_millis(250);
/// 80,000 cards give under 300 windows a second. A clue from the kernel closes a window early.
const WINDOW: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(300);
/// A flood of Xids says no more than its start does. Past this many clues a minute, the rest are dropped.
const CLUES_A_MINUTE: usize = 300;
const MINUTE: Duration = Duration::from_secs(60);

pub fn observed(device: &str, fact: Fact) -> Observation {
    Observation {
        task: String::new(),
        device: device.into(),
        unix_ms: unix_ms(),
        fact: Some(fact),
    }
}

fn boot(inventory: &Inventory) -> Observation {
    observed(
        "",
        Fact::Boot(Boot {
            id: inventory.boot_id.clone(),
            unix_ms: kernel_log::boot_unix_ms(),
        }),
    )
}

/// It ends when this is dropped.
pub struct Watch {
    watchers: JoinSet<()>,
    /// How long a card's probe may be silent.
    silence: Duration,
    /// Closes each card's window.
    pub alarm: watch::Sender<()>,
}

pub fn cards(config: &Config, inventory: &Inventory, seen: &mpsc::Sender<Observation>) -> Watch {
    let mut watch = Watch {
        watchers: JoinSet::new(),
        silence: (config.timings.nvml * 4 / 3).max(2 * crate::child::STANDING_INTERVAL),
        alarm: watch::Sender::default(),
    };
    watch.take_up(inventory, seen);
    watch
}

impl Watch {
    /// A card cannot be reset while any process has it open. The kernel's log is still followed.
    pub fn let_go(&mut self) {
        self.watchers = JoinSet::new();
    }

    pub fn take_up(&mut self, inventory: &Inventory, seen: &mpsc::Sender<Observation>) {
        for gpu in &inventory.gpus {
            let watch = CardWatch {
                gpu: gpu.clone(),
                device: inventory.gpu_id(gpu.index),
                tells_xids: !inventory.kernel_log_problem.is_empty(),
                silence: self.silence,
                last_xid: None,
                recorder: Recorder::default(),
                alarms: self.alarm.subscribe(),
                seen: seen.clone(),
            };
            self.watchers.spawn(watch.run());
        }
    }
}

/// The kernel's log, and the cards of `inventory`.
pub fn start(config: &Config, inventory: &Inventory, seen: mpsc::Sender<Observation>) -> Watch {
    seen.try_send(boot(inventory)).ok();
    let watch = cards(config, inventory, &seen);
    let path = config.kernel_log.clone();
    let alarm = watch.alarm.clone();
    let follow = move || -> Result<(), String> {
        let signatures = Signatures::new(Vec::new())?;
        let mut log =
            KernelLog::open(&path, &signatures).map_err(|_| kernel_log::problem(&path))?;
        let mut minute = Instant::now();
        let mut sent = 0;
        while !seen.is_closed() {
            let clues = log.look().map_err(|error| error.to_string())?;
            if minute.elapsed() > MINUTE {
                minute = Instant::now();
                sent = 0;
            }
            for clue in clues.into_iter().take(CLUES_A_MINUTE - sent) {
                sent += 1;
                alarm.send_replace(());
                seen.blocking_send(observed("", Fact::Clue(clue))).ok();
            }
            std::thread::sleep(LOG_INTERVAL);
        }
        Ok(())
    };
    let thread = std::thread::Builder::new().spawn(move || {
        follow().inspect_err(|why| tracing::warn!("the kernel log is not watched: {why}"))
    });
    thread
        .inspect_err(|error| tracing::warn!("the kernel log is not watched: {error}"))
        .ok();
    watch
}

struct CardWatch {
    gpu: Gpu,
    device: String,
    /// NVML gives only an Xid's number, so it is asked only where the kernel log cannot be read.
    tells_xids: bool,
    silence: Duration,
    last_xid: Option<(u32, Instant)>,
    recorder: Recorder,
    alarms: watch::Receiver<()>,
    seen: mpsc::Sender<Observation>,
}

impl CardWatch {
    async fn run(mut self) {
        loop {
            let ending = match Process::start(&[WATCH, &self.gpu.index.to_string()], "") {
                Ok(probe) => self.follow(probe).await,
                Err(ending) => ending,
            };
            let of_card = matches!(ending.kind(), Kind::CardLost | Kind::NoTelemetry)
                .then_some(Fact::Ending(ending));
            for fact in self.recorder.flush().into_iter().chain(of_card) {
                self.seen.send(observed(&self.device, fact)).await.ok();
            }
            sleep(RETRY).await;
        }
    }

    async fn follow(&mut self, mut probe: Process) -> Ending {
        let mut windows = interval(WINDOW);
        let mut was_slowed = 0;
        loop {
            let facts = tokio::select! {
                _ = windows.tick() => self.recorder.flush(),
                Ok(()) = self.alarms.changed() => self.recorder.flush(),
                answer = timeout(self.silence, probe.receive::<ProbeAnswer>()) => match answer.map(|answer| answer?.answer) {
                    Ok(Some(Answer::Reading(reading))) => {
                        self.recorder.reading(reading);
                        let slowed = reading.throttle_reasons.is_some_and(|reasons| reasons & fleet_proto::THERMAL_SLOWDOWN != 0);
                        was_slowed = if slowed { was_slowed + 1 } else { 0 };
                        // An overheating card must not wait for its window: it may take the node down first.
                        if was_slowed == 3u64 { self.recorder.flush() } else { Vec::new() }
                    }
                    Ok(Some(Answer::Holders(holders))) => vec![Fact::Holders(holders)],
                    Ok(Some(Answer::Xid(number))) => self.xid(number),
                    Ok(Some(Answer::Ending(ending))) => return ending,
                    Ok(_) => return probe.post_mortem("NVML probe").await,
                    Err(_) => return Ending::new(Kind::NoTelemetry, format!("NVML did not answer for {} s", self.silence.as_secs())),
                },
            };
            for fact in facts {
                self.seen.send(observed(&self.device, fact)).await.ok();
            }
        }
    }

    fn xid(&mut self, number: u32) -> Vec<Fact> {
        if !self.tells_xids
            || self
                .last_xid
                .is_some_and(|(last, at)| last == number && at.elapsed() < MINUTE)
        {
            return Vec::new();
        }
        self.last_xid = Some((number, Instant::now()));
        let at = Some(Moment::utc(unix_ms()));
        let clue = Clue {
            code: "xid".into(),
            about_node: true,
            text: format!("NVML reported Xid {number}"),
            count: 1,
            at,
            last_at: at,
            pci_address: self.gpu.pci_address.clone(),
            values: [("number".into(), number.to_string())].into(),
            ..Clue::default()
        };
        self.recorder
            .flush()
            .into_iter()
            .chain([Fact::Clue(clue)])
            .collect()
    }
}
