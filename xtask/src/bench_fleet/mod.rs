//! The release coordinator, with TLS and its store, under 1,000 and under 10,000 nodes.

pub mod generator;

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Report, Verdict};
use wait4::Wait4;

const CARDS: u32 = 8;
const NODES_A_GENERATOR: usize = 2500;
/// Each card's budget. The nodes also start over this time, so that both sizes of fleet get an
/// equally long run.
const BUDGET: Duration = Duration::from_secs(60);
const MOST_MIB: f64 = 2048.0;
const MOST_GROWTH: f64 = 15.0;
const POLL: Duration = Duration::from_secs(10);

/// The node's card with a stuck bit. One node in 500 has one.
fn bad_card(node: usize) -> Option<String> {
    (node % 500 == 7).then(|| crate::fake_node::inventory(node, 0).gpu_id(3))
}

fn wait_for(what: &str, mut holds: impl FnMut() -> bool) -> Result<Duration> {
    let began = Instant::now();
    while !holds() {
        ensure!(
            began.elapsed() < Duration::from_secs(600),
            "it never came to be that {what}"
        );
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(began.elapsed())
}

/// What the coordinator took.
struct Cost {
    cpu_seconds: f64,
    peak_mib: f64,
}

/// The bad cards must have failed, and all others passed. It gives how many are bad.
fn check_verdicts(report: &Report, nodes: usize) -> Result<usize> {
    let not_passed = report
        .devices
        .iter()
        .filter(|device| device.verdict != Verdict::Pass);
    let unwell: Vec<_> = not_passed
        .map(|device| (device.id.clone(), device.verdict))
        .collect();
    let planted: Vec<_> = (0..nodes)
        .filter_map(bad_card)
        .map(|id| (id, Verdict::Fail))
        .collect();
    ensure!(
        report.devices.len() == nodes * CARDS as usize && unwell == planted,
        "{} cards did not pass, of which {} are bad",
        unwell.len(),
        planted.len()
    );
    Ok(planted.len())
}

fn measure(nodes: usize) -> Result<Cost> {
    let folder = crate::target_dir().join("bench-fleet");
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(&folder)?;
    let fleetctl = |arguments: &str| {
        let mut command = Command::new(crate::target_dir().join("release/fleetctl"));
        command
            .current_dir(&folder)
            .args(arguments.split(' '))
            .env("FLEETCTL_COORDINATOR", "unix:socket")
            .stdin(Stdio::piped());
        command
    };
    let mut coordinator =
        fleetctl("coordinator --listen 127.0.0.1:0 --data-dir . --until-stdin-closes");
    let mut coordinator = coordinator
        .stderr(File::create(folder.join("log"))?)
        .stdout(Stdio::null())
        .spawn()?;
    let logged = |words: &str| {
        fs::read_to_string(folder.join("log")).map_or(0, |log| log.matches(words).count())
    };
    wait_for("the coordinator listens", || logged("listening on") > 0)?;
    let generate = |first: usize| {
        let numbers =
            [first, NODES_A_GENERATOR.min(nodes - first)].map(|number| number.to_string());
        Command::new(std::env::current_exe()?)
            .arg("generator")
            .args(numbers)
            .arg(&folder)
            .stdin(Stdio::piped())
            .spawn()
    };
    let mut generators: Vec<Child> = (0..nodes)
        .step_by(NODES_A_GENERATOR)
        .map(generate)
        .collect::<Result<_, _>>()?;
    let joining = wait_for("all have joined", || logged(" joined ") >= nodes)?;

    let budget = BUDGET.as_secs();
    let stagger = BUDGET.as_millis() as usize / nodes;
    let mut burn_in = fleetctl(&format!(
        "burn-in --nodes all --devices gpu --duration {budget}s --stagger {stagger}ms --format json"
    ));
    let began = Instant::now();
    let mut burn_in = burn_in
        .stdout(File::create(folder.join("report"))?)
        .stderr(File::create(folder.join("progress"))?)
        .spawn()?;
    let mut slowest = Duration::ZERO;
    let mut rejoining = None;
    while burn_in.try_wait()?.is_none() {
        if rejoining.is_none() && began.elapsed() > BUDGET {
            let before = logged(" joined ");
            for stdin in generators
                .iter_mut()
                .flat_map(|generator| &mut generator.stdin)
            {
                writeln!(stdin)?;
            }
            rejoining = Some(wait_for("all are back", || {
                logged(" joined ") >= before + nodes
            })?);
        }
        let asked = Instant::now();
        ensure!(
            fleetctl("nodes").stdout(Stdio::null()).status()?.success(),
            "`fleetctl nodes` failed"
        );
        slowest = slowest.max(asked.elapsed());
        wait_timeout::ChildExt::wait_timeout(&mut burn_in, POLL)?;
    }
    let took = began.elapsed();
    drop(coordinator.stdin.take());
    let used = coordinator.wait4()?.rusage;
    for generator in &mut generators {
        generator.wait()?;
    }

    let report: Report =
        serde_json::from_reader(BufReader::new(File::open(folder.join("report"))?))
            .context("no report")?;
    let bad_cards = check_verdicts(&report, nodes)?;
    let cpu = (used.utime + used.stime).as_secs_f64();
    let mib = used.maxrss as f64 / f64::from(1 << 20);
    println!(
        "{nodes} nodes: {cpu:.1} s of CPU, {mib:.0} MiB at most, and a store of {} MiB. \
         They joined in {joining:.0?} and came back in {:.0?}. \
         The burn-in took {took:.0?}, with {} links, and failed the {} bad cards alone. \
         `fleetctl nodes` took up to {slowest:.1?}.",
        fs::metadata(folder.join("fleet.db"))?.len() >> 20,
        rejoining.context("the run ended before the reconnect")?,
        report.links.len(),
        bad_cards,
    );
    fs::remove_dir_all(&folder)?;
    Ok(Cost {
        cpu_seconds: cpu,
        peak_mib: mib,
    })
}

pub fn run() -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: files.maximum,
            ..files
        },
    )?;
    let large = measure(10_000)?;
    let small = measure(1000)?;
    let cpu = large.cpu_seconds / small.cpu_seconds;
    let memory = large.peak_mib / small.peak_mib;
    println!("Ten times the nodes take {cpu:.1} times the CPU and {memory:.1} times the memory.");
    ensure!(
        large.peak_mib < MOST_MIB && cpu.max(memory) <= MOST_GROWTH,
        "that is past {MOST_MIB} MiB or {MOST_GROWTH} times"
    );
    Ok(())
}
