//! The release coordinator, with TLS and its store, through a `quick` run of 1,000 and of 10,000
//! nodes. It is killed and restarted as the last node starts, when it has much to read again and
//! many nodes are under load.

pub mod generator;
mod model;
mod processes;

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::{Report, Verdict};
use fleet_platform::unix_ms;
use fleet_proto::{Timings, ids};
use wait_timeout::ChildExt;

use self::generator::NodeRecord;
use self::processes::{Coordinator, Cost, Generators, fleetctl, wait_for};

const CARDS: u32 = 8;
const SIZES: [usize; 2] = [1000, 10_000];
const MOST_MIB: f64 = 2048.0;
/// From the end of the last test until the client has written the report.
const LONGEST_REPORT_DELAY: Duration = Duration::from_secs(60);
/// For ten times the nodes.
const MOST_GROWTH: f64 = 15.0;
/// An operator lists the nodes this often during the run.
const LISTING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure only a fleet of this size
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// The time between the starts of two nodes [default: that of `burn-in`]
    #[arg(long, value_name = "MILLISECONDS")]
    stagger_ms: Option<u64>,
}

/// The node's card with a stuck bit. One node in 500 has one.
fn bad_card(node: usize) -> Option<String> {
    (node % 500 == 7).then(|| ids::gpu(&model::hardware::node_name(node), 3))
}

/// What was measured on one fleet.
struct Figures {
    coordinator: Cost,
    generators: Cost,
    store_mib: u64,
    /// From the kill until the last node heard from the new coordinator.
    all_back_after: Duration,
    /// From the kill until the last node that had events waiting was acknowledged some.
    events_taken_after: Duration,
    report_delay: Duration,
    slowest_listing: Duration,
    whole_run: Duration,
    records: Vec<NodeRecord>,
}

impl Figures {
    fn longest_silence(&self) -> Duration {
        let silences = self.records.iter().map(|node| node.longest_silence_ms);
        Duration::from_millis(silences.max().unwrap_or(0))
    }

    fn print(&self) {
        let nodes = self.records.len() as u64;
        let mean = |of: fn(&NodeRecord) -> u64| self.records.iter().map(of).sum::<u64>() / nodes;
        println!(
            "{nodes} nodes, each of which sent {} observations in {} KiB
  Peak memory               {:.0} MiB
  Report after last test    {:.1?}
  All back after a restart  {:.1?}
  All storing events again  {:.1?}
  Longest silence           {:.1?}
  Coordinator's CPU         {:.0} s
  Generators' CPU           {:.0} s
  Store                     {} MiB
  Slowest `fleetctl nodes`  {:.1?}
  The run                   {:.0?}",
            mean(|node| node.observations),
            mean(|node| node.observed_bytes) >> 10,
            self.coordinator.peak_mib,
            self.report_delay,
            self.all_back_after,
            self.events_taken_after,
            self.longest_silence(),
            self.coordinator.cpu_seconds,
            self.generators.cpu_seconds,
            self.store_mib,
            self.slowest_listing,
            self.whole_run,
        );
    }

    fn check_bounds(&self) -> Result<()> {
        let lease = Timings::default().lease;
        ensure!(
            self.coordinator.peak_mib < MOST_MIB,
            "the coordinator took {MOST_MIB} MiB or more"
        );
        ensure!(
            self.report_delay <= LONGEST_REPORT_DELAY,
            "the report came more than {LONGEST_REPORT_DELAY:?} after the last test"
        );
        ensure!(
            self.all_back_after <= lease / 2,
            "the nodes were not all back within half a lease"
        );
        ensure!(
            self.longest_silence() <= lease,
            "a lease ran out, so a real agent would have stopped its tests"
        );
        Ok(())
    }
}

/// The bad cards must have failed, every other device passed, and every link of those been tested.
fn check_verdicts(report: &Path, nodes: usize) -> Result<()> {
    let report: Report = serde_json::from_slice(&fs::read(report)?).context("no report")?;
    let devices = report.devices.iter();
    let not_passed: Vec<_> = devices
        .filter(|device| device.verdict != Verdict::Pass)
        .map(|device| (device.id.clone(), device.verdict))
        .collect();
    let bad_cards = (0..nodes).filter_map(bad_card);
    let planted: Vec<_> = bad_cards.map(|id| (id, Verdict::Fail)).collect();
    ensure!(
        not_passed == planted,
        "{} devices did not pass, where {} cards are bad",
        not_passed.len(),
        planted.len()
    );

    let cards = CARDS as usize;
    let devices = nodes * (cards + 1);
    let links = nodes * cards * (cards - 1) / 2 - planted.len() * (cards - 1);
    ensure!(
        report.devices.len() == devices && report.links.len() == links,
        "the report has {} of {devices} devices, and {} of {links} links",
        report.devices.len(),
        report.links.len()
    );
    println!(
        "  Of {devices} devices with {links} links, the {} bad cards alone failed.",
        planted.len()
    );
    Ok(())
}

/// Lists the nodes now and then until `is_over_within` says so, and gives the longest that a listing took.
fn keep_listing_nodes(
    folder: &Path,
    mut is_over_within: impl FnMut(Duration) -> Result<bool>,
) -> Result<Duration> {
    let mut slowest = Duration::ZERO;
    while !is_over_within(LISTING_INTERVAL)? {
        let asked = Instant::now();
        let status = fleetctl(folder, "nodes").stdout(Stdio::null()).status()?;
        ensure!(status.success(), "`fleetctl nodes` failed");
        slowest = slowest.max(asked.elapsed());
    }
    Ok(slowest)
}

fn start_burn_in(folder: &Path, stagger_ms: Option<u64>) -> Result<Child> {
    Ok(fleetctl(folder, "burn-in --nodes all --format json")
        .args(stagger_ms.map(|ms| format!("--stagger={ms}ms")))
        .stdout(File::create(folder.join("report"))?)
        .stderr(File::create(folder.join("progress"))?)
        .spawn()?)
}

fn measure(folder: &Path, nodes: usize, stagger_ms: Option<u64>) -> Result<Figures> {
    let mut coordinator = Coordinator::start(folder)?;
    let switched_on_ms = unix_ms();
    let mut generators = Generators::start(folder, nodes)?;
    generators.wait_for_answers(switched_on_ms)?;

    let began = Instant::now();
    let mut burn_in = start_burn_in(folder, stagger_ms)?;
    let slowest_before = keep_listing_nodes(folder, |time| {
        ensure!(burn_in.try_wait()?.is_none(), "the burn-in ended early");
        let began = Instant::now();
        wait_for("it is time to list the nodes", || {
            let records = generators.records()?;
            let have_started = records.iter().all(|node| node.started_ms > 0);
            Ok((have_started || began.elapsed() >= time).then_some(have_started))
        })
    })?;
    let killed_ms = unix_ms();
    coordinator.restart()?;
    let all_back_after = generators.wait_for_answers(killed_ms)?;

    let slowest_after = keep_listing_nodes(folder, |time| {
        Ok(ChildExt::wait_timeout(&mut burn_in, time)?.is_some())
    })?;
    let whole_run = began.elapsed();
    let written = fs::metadata(folder.join("report"))?.modified()?;
    let records = generators.records()?;
    let last_end_ms = records.iter().map(|node| node.ended_ms).max();
    let last_end = std::time::UNIX_EPOCH + Duration::from_millis(last_end_ms.unwrap_or(0));
    let last_taken_ms = records.iter().map(|node| node.events_taken_ms).max();
    let taken_after_ms = last_taken_ms.unwrap_or(0).saturating_sub(killed_ms);
    Ok(Figures {
        coordinator: coordinator.stop()?,
        generators: generators.stop()?,
        store_mib: fs::metadata(folder.join("fleet.db"))?.len() >> 20,
        all_back_after,
        events_taken_after: Duration::from_millis(taken_after_ms),
        report_delay: written.duration_since(last_end).context("no report")?,
        slowest_listing: slowest_before.max(slowest_after),
        whole_run,
        records,
    })
}

/// Measures one fleet, and checks its report and the bounds. A failure leaves the files in place.
fn bench(nodes: usize, stagger_ms: Option<u64>) -> Result<Cost> {
    let folder = crate::target_dir().join("bench-fleet");
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(&folder)?;
    let figures = measure(&folder, nodes, stagger_ms)?;
    figures.print();
    check_verdicts(&folder.join("report"), nodes)?;
    figures.check_bounds()?;
    fs::remove_dir_all(&folder)?;
    Ok(figures.coordinator)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if cfg!(debug_assertions) {
        return crate::again_in_release();
    }
    fleet_platform::this_process::raise_open_file_limit();
    if let Some(nodes) = arguments.nodes {
        return bench(nodes.into(), arguments.stagger_ms).map(drop);
    }
    // The small fleet goes first. Linux counts a parent's peak memory towards its child's, and to
    // read the large report takes more than a small coordinator does.
    let small = bench(SIZES[0], arguments.stagger_ms)?;
    let large = bench(SIZES[1], arguments.stagger_ms)?;
    let cpu = large.cpu_seconds / small.cpu_seconds;
    let memory = large.peak_mib / small.peak_mib;
    println!("Ten times the nodes take {cpu:.1} times the CPU and {memory:.1} times the memory.");
    ensure!(
        cpu.max(memory) <= MOST_GROWTH,
        "that is past {MOST_GROWTH} times"
    );
    Ok(())
}
