//! What the end-to-end tests share: fleets, commands on them, and ways to wait.

mod outcome;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};

use gpu_sim::{Cluster, Fleet, World};
use rustix::process::{Pid, Signal, kill_process};

pub use self::outcome::*;

/// The node n1, with two cards of one model.
pub const PAIR: &str =
    "[[node]]\nnames = 'n1'\ngpus = ['GeForce GTX 1080 Ti', 'GeForce GTX 1080 Ti']\n";
/// The nodes n1 and n2, with one card each.
pub const TWO_NODES: &str = "[[node]]\nnames = 'n[1-2]'\ngpus = ['TITAN Xp']\n";

/// The variable that changes the deadlines of agents and coordinators.
pub const TIMINGS: &str = "FLEETCTL_TIMINGS";
/// The timings of a fleet that sets none. On a crowded machine, interpreting one large kernel can
/// take longer than the default stall, and a sound card would seem to hang.
const LONG_STALL: &str = "stall=3m";
/// Timings with which a lost stream is noticed in seconds. Agents and coordinators run above the
/// interpreter's priority, so even a crowded machine does not hold them up for that long.
pub const SHORT_LEASE: &str = "heartbeat=500ms,silence=5s,lease=6s,stall=3m";

/// How long a test waits for something that is bound to happen.
pub const PATIENCE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A `[[node]]` table of a fleet file. More keys can be appended to it.
pub fn nodes(names: &str, models: &[&str]) -> String {
    format!("[[node]]\nnames = '{names}'\ngpus = {models:?}\n")
}

/// A `[[fault]]` table of a fleet file. `keys` are separated by commas.
pub fn fault(on: &str, kind: &str, keys: &str) -> String {
    let keys = keys.replace(", ", "\n");
    format!("[[fault]]\non = '{on}'\nkind = '{kind}'\n{keys}\n")
}

/// A bad cell in the middle of a card's memory, which the march test finds.
pub fn stuck_bit(on: &str) -> String {
    fault(on, "stuck-bit", "at = 0.5, bit = 3, value = 1")
}

/// Lays out the fleet whose file is made of these parts, and starts nothing.
pub fn world(parts: &[&str]) -> World {
    build_programs();
    let mut world = World::create(Fleet::parse(&parts.concat()).unwrap()).unwrap();
    world.set_variable(TIMINGS, LONG_STALL);
    world
}

/// Lays out a fleet, and starts its coordinator and its agents.
pub fn cluster(parts: &[&str]) -> Cluster {
    Cluster::start(world(parts)).unwrap()
}

/// Like [`cluster`], with other deadlines for the coordinator and the agents.
pub fn cluster_with_timings(timings: &str, parts: &[&str]) -> Cluster {
    let mut world = world(parts);
    world.set_variable(TIMINGS, timings);
    Cluster::start(world).unwrap()
}

/// The path of one of the workspace's programs or libraries.
pub fn program(name: &str) -> PathBuf {
    build_programs();
    gpu_sim::beside_this_program(name).unwrap()
}

/// Brings the workspace's programs up to date, once.
///
/// `cargo test -p gpu-sim` builds no other package, so the tests would otherwise run an old
/// fleetctl. After `cargo test --workspace` there is nothing to build.
fn build_programs() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        // A test program that is started by hand takes the programs that are beside it.
        let Some(cargo) = std::env::var_os("CARGO") else {
            return;
        };
        // This program is TARGET/PROFILE/deps/NAME.
        let this_program = std::env::current_exe().unwrap();
        let profile_folder = this_program.ancestors().nth(2).unwrap();
        let profile = match profile_folder.file_name().unwrap().to_str().unwrap() {
            "debug" => "test",
            other => other,
        };

        let mut build = Command::new(cargo);
        build.args(["build", "--workspace", "--profile", profile]);
        for program in ["fleetctl", "gpu-sim", "gpu-check", "example-*"] {
            build.args(["--bin", program]);
        }
        // With a test among the targets, dependencies get the features that `cargo test` gave them.
        build.args(["--test", env!("CARGO_CRATE_NAME")]);
        build.env("CARGO_TARGET_DIR", profile_folder.parent().unwrap());
        // Cargo sets these for a test. Some build scripts would take that for a change.
        for (name, _) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
                build.env_remove(&*name);
            }
        }
        let output = build.output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{messages}");
    });
}

/// Starts the command with its output captured. `arguments` are separated by spaces.
pub fn spawn(mut command: Command, arguments: &str) -> Child {
    command.args(arguments.split_whitespace());
    spawn_as_is(command)
}

/// Starts a command that has its arguments already, with its output captured.
pub fn spawn_as_is(mut command: Command) -> Child {
    command.stdin(Stdio::null());
    command.stdout(Stdio::piped());
    command.stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// Runs fleetctl as a client of the cluster.
pub fn run(cluster: &Cluster, arguments: &str) -> Outcome {
    Outcome::of(spawn(cluster.fleetctl(), arguments))
}

/// A fleetctl that runs on one node, and knows of no coordinator.
pub fn fleetctl_on(world: &World, node: &str) -> Command {
    world.command_on(node, program("fleetctl")).unwrap()
}

/// Runs fleetctl on one node.
pub fn run_on(world: &World, node: &str, arguments: &str) -> Outcome {
    Outcome::of(spawn(fleetctl_on(world, node), arguments))
}

/// Starts a burn-in of cards that will print its report as JSON.
pub fn start_burn_in(cluster: &Cluster, options: &str) -> Child {
    let arguments = format!("burn-in --format json --devices gpu --seed 1 {options}");
    spawn(cluster.fleetctl(), &arguments)
}

/// Runs a burn-in of cards to its end.
pub fn burn_in(cluster: &Cluster, options: &str) -> Outcome {
    Outcome::of(start_burn_in(cluster, options))
}

/// Runs the shortest burn-in of every card, with only these tests.
pub fn burn_in_with(cluster: &Cluster, tests: &str) -> Outcome {
    burn_in(
        cluster,
        &format!("--nodes all --duration 1s --tests {tests}"),
    )
}

/// Waits until `holds` is true, and fails the test if that takes too long.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// The pids of the processes that have a CUDA context on the card.
pub fn workers_on(world: &World, card: &str) -> Vec<u32> {
    let clients = world.card(card).unwrap().clients;
    clients.iter().map(|client| client.pid).collect()
}

/// How long the card has been under load so far.
pub fn loaded_ms(world: &World, card: &str) -> u64 {
    world.card(card).unwrap().loaded_ms
}

/// Waits until the card has had more than that much load in all, and returns its worker's pid.
#[track_caller]
pub fn wait_for_load(world: &World, card: &str, milliseconds: u64) -> u32 {
    let mut worker = None;
    eventually("the card is under load", || {
        worker = workers_on(world, card).first().copied();
        worker.is_some() && loaded_ms(world, card) > milliseconds
    });
    worker.unwrap()
}

/// Waits until the card has no load.
#[track_caller]
pub fn wait_for_rest(world: &World, card: &str) {
    eventually("the card is at rest", || {
        !world.card(card).unwrap().loaded()
    });
}

/// Sends a signal to a process that the test has started, directly or not.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Kills a child, and waits until it has gone.
pub fn kill(child: &mut Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Writes an executable shell script.
pub fn write_script(path: &Path, body: &str) {
    use std::os::unix::fs::PermissionsExt;

    std::fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

/// The text of those files in a .tar.gz archive whose names match the pattern.
pub fn unpacked(archive: &Path, pattern: &str) -> String {
    let mut tar = Command::new("tar");
    tar.arg("-xzOf").arg(archive).args(["--wildcards", pattern]);
    let output = tar.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
