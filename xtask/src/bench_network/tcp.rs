//! Measures checked TCP beside iperf3, which checks nothing.
//!
//! Both run on loopback, where no wire limits them and so the cost of the check shows most. They
//! take turns, because what a shared machine gives changes from second to second. `fleet-traffic`
//! is optimised in every profile, so this needs no release build.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleet_proto::flow_result::Problem;
use fleet_proto::observation::Fact;
use fleet_proto::{Flow, FlowResult, Member, Task, Traffic, Transfer, task, traffic};
use fleet_traffic::Rendezvous;
use rustix::time::{ClockId, clock_gettime};
use serde_json::Value;
use stress_kernels::Supervisor;
use wait4::Wait4;

const STREAMS: [u32; 2] = [1, 4];
const RUNS: usize = 9;
/// How long each direction of a flow sends. iperf3 sends one way, for as long as both.
const SECONDS: u64 = 1;
const LEAST_SHARE: f64 = 0.9;
const LOOPBACK: &str = "127.0.0.1";
const MEETING_LIMIT: Duration = Duration::from_secs(10);
const GIGA: f64 = 1e9;

/// What one run of either tool gave.
struct Figures {
    gbit_per_s: f64,
    /// Of both ends together.
    cpu_seconds_per_gb: f64,
}

/// Stands in for the agent of one end.
struct Agent {
    began: Instant,
    index: u32,
    to_partner: mpsc::Sender<String>,
    from_partner: Mutex<mpsc::Receiver<String>>,
    result: OnceLock<FlowResult>,
}

impl Supervisor for Agent {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn alive(&self) {}

    fn observe(&self, fact: Fact) {
        if let Fact::FlowResult(result) = fact {
            self.result.get_or_init(|| *result);
        }
    }

    fn temperature(&self, _: Duration) -> Option<i32> {
        None
    }
}

impl Rendezvous for Agent {
    fn meet(&self, address: String) -> Vec<String> {
        self.to_partner.send(address.clone()).ok();
        let inbox = self.from_partner.lock().ok();
        let partners = inbox.and_then(|inbox| inbox.recv_timeout(MEETING_LIMIT).ok());
        let mut addresses = vec![address, partners.unwrap_or_default()];
        addresses.rotate_left(self.index as usize);
        addresses
    }
}

/// Runs one end of a flow, and gives what it received, provided that all of it was sound.
fn run_end(agent: Agent, streams: u32) -> Result<Transfer> {
    let flow = Flow {
        port: "lo".into(),
        address: LOOPBACK.into(),
        partner_address: LOOPBACK.into(),
        duration_ms: SECONDS * 1000,
        streams,
        ..Flow::default()
    };
    let work = Traffic {
        kind: Some(traffic::Kind::Flow(flow)),
        ..Traffic::default()
    };
    let member = Member {
        index: agent.index,
        count: 2,
        ..Member::default()
    };
    let task = Task {
        member: Some(Box::new(member)),
        work: Some(task::Work::Traffic(Box::new(work))),
        ..Task::default()
    };
    let ending = fleet_traffic::run(&task, &agent);
    let result = agent.result.into_inner().context(ending.detail)?;
    ensure!(result.problem() == Problem::None, "{}", result.detail);
    let transfer = result.host_memory.context("the flow moved no data")?;
    ensure!(
        transfer.wrong == 0 && transfer.planted > 0 && transfer.planted_caught == transfer.planted,
        "the check failed: {transfer:?}"
    );
    Ok(transfer)
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / GIGA
}

fn checked_tcp(streams: u32) -> Result<Figures> {
    let start = |index, to_partner, from_partner: mpsc::Receiver<String>| {
        let agent = Agent {
            began: Instant::now(),
            index,
            to_partner,
            from_partner: from_partner.into(),
            result: OnceLock::new(),
        };
        thread::spawn(move || run_end(agent, streams))
    };
    let cpu_before = cpu_seconds();
    let (to_second, from_first) = mpsc::channel();
    let (to_first, from_second) = mpsc::channel();
    let ends = [
        start(0, to_second, from_second),
        start(1, to_first, from_first),
    ];
    let mut bytes = 0.0;
    let mut ns = 0.0;
    for end in ends {
        let transfer = end.join().ok().context("an end of the flow panicked")??;
        bytes += transfer.bytes as f64;
        ns += transfer.ns as f64;
    }
    Ok(Figures {
        gbit_per_s: 8.0 * bytes / ns,
        cpu_seconds_per_gb: (cpu_seconds() - cpu_before) / (bytes / GIGA),
    })
}

/// Starts a server for one test, and waits until it listens.
fn start_iperf3_server(port: &str) -> Result<Child> {
    let mut server = Command::new("iperf3")
        .args(["--server", "--one-off", "--forceflush"])
        .args(["--bind", LOOPBACK, "--port", port])
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(server.stdout.as_mut().context("iperf3 has no output")?);
    let mut lines = output.lines().map_while(Result::ok);
    if !lines.any(|line| line.contains("listening")) {
        bail!("iperf3's server ended with {}", server.wait()?);
    }
    Ok(server)
}

fn iperf3(streams: u32) -> Result<Figures> {
    let port = TcpListener::bind((LOOPBACK, 0))?.local_addr()?.port();
    let port = port.to_string();
    let mut server = start_iperf3_server(&port)?;
    let mut client = Command::new("iperf3")
        .args(["--client", LOOPBACK, "--port", &port, "--json"])
        .args(["--parallel", &streams.to_string()])
        .args(["--time", &(2 * SECONDS).to_string()])
        .stdout(Stdio::piped())
        .spawn()?;
    let output = client.stdout.take().context("iperf3 has no output")?;
    let report: Value = serde_json::from_reader(BufReader::new(output)).unwrap_or_default();
    // After a failure it would wait for another client.
    server.kill()?;
    let mut cpu = Duration::ZERO;
    for usage in [client.wait4()?, server.wait4()?] {
        cpu += usage.rusage.utime + usage.rusage.stime;
    }
    let received = |key: &str| {
        let figure = report["end"]["sum_received"][key].as_f64();
        figure.with_context(|| format!("iperf3 gave no result: {}", report["error"]))
    };
    Ok(Figures {
        gbit_per_s: received("bits_per_second")? / GIGA,
        cpu_seconds_per_gb: cpu.as_secs_f64() / (received("bytes")? / GIGA),
    })
}

fn medians(runs: &[Figures]) -> Figures {
    let median = |figure: fn(&Figures) -> f64| {
        let mut values: Vec<_> = runs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
    };
    Figures {
        gbit_per_s: median(|run| run.gbit_per_s),
        cpu_seconds_per_gb: median(|run| run.cpu_seconds_per_gb),
    }
}

fn side_by_side(ours: &Figures, peer: &Figures) -> String {
    format!(
        "checked {:.1}, iperf3 {:.1} Gb/s; CPU {:.3} and {:.3} s/GB",
        ours.gbit_per_s, peer.gbit_per_s, ours.cpu_seconds_per_gb, peer.cpu_seconds_per_gb
    )
}

/// Gives the median speed of checked TCP as a share of iperf3's.
fn compare(streams: u32) -> Result<f64> {
    let mut our_runs = Vec::new();
    let mut peers_runs = Vec::new();
    for _ in 0..RUNS {
        let ours = checked_tcp(streams)?;
        let peer = iperf3(streams)?;
        println!("Streams {streams}: {}", side_by_side(&ours, &peer));
        our_runs.push(ours);
        peers_runs.push(peer);
    }
    let ours = medians(&our_runs);
    let peer = medians(&peers_runs);
    let share = ours.gbit_per_s / peer.gbit_per_s;
    println!(
        "Streams {streams}, medians: {}; {:.0}% of iperf3's speed",
        side_by_side(&ours, &peer),
        100.0 * share
    );
    Ok(share)
}

/// Runs the benchmark, and fails if checked TCP is too slow with any number of streams.
pub fn run() -> Result<()> {
    let version = crate::output_of(Command::new("iperf3").arg("--version"))?;
    println!("{}", version.lines().next().unwrap_or_default());
    println!("Before 3.16, as in Debian 12, iperf3 runs all of an end's streams on one thread.");
    println!("Checked TCP has a thread for each stream.");
    let mut shares = Vec::new();
    for streams in STREAMS {
        shares.push(compare(streams)?);
    }
    ensure!(
        shares.iter().all(|&share| share >= LEAST_SHARE),
        "checked TCP reached less than {:.0}% of iperf3's speed",
        100.0 * LEAST_SHARE
    );
    Ok(())
}
