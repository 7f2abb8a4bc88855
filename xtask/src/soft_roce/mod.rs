//! Runs the real binary's RDMA test between two emulated machines, over the kernel's soft RoCE.
//!
//! That exercises libibverbs, the protocol and the rules, with faults that really happen. It says
//! nothing of speed, of a real adapter, or of GPUDirect.

mod cable;
mod cases;
mod guest;
mod image;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::Report;

use self::cable::Cable;
use self::cases::{CASES, Case};
use self::guest::Guest;

const PROGRAMS: [&str; 3] = ["fleetctl", "gpu-sim", "libgpu_sim.so"];
const BURN_IN: &str =
    "fleetctl burn-in --nodes all --devices network --transports rdma --yes --format json";

/// Two booted guests. The first runs the coordinator, and faults of a node are put on the second.
struct Lab {
    guests: [Guest; 2],
    rail: Cable,
}

/// Runs the cases with these names, or all of them. The reports stay in `target/soft-roce`.
pub fn run(names: &[String]) -> Result<()> {
    let known = CASES.map(|case| case.name);
    for name in names {
        let is_known = known.contains(&name.as_str());
        ensure!(is_known, "{name} is none of {}", known.join(", "));
    }
    let out = crate::target_dir().join("soft-roce");
    fs::create_dir_all(&out)?;
    let scratch = tempfile::tempdir()?;
    let mut lab = Lab::boot(scratch.path(), &out)?;

    let is_chosen = |case: &&Case| names.is_empty() || names.iter().any(|name| name == case.name);
    let mut failed = Vec::new();
    for case in CASES.iter().filter(is_chosen) {
        let began = Instant::now();
        let report = lab.burn_in(case, &out)?;
        let seconds = began.elapsed().as_secs();
        match case.check(&report) {
            Ok(()) => println!("ok      {:<16}{seconds:>4} s", case.name),
            Err(error) => {
                println!("FAILED  {:<16}{seconds:>4} s  {error}", case.name);
                failed.push(case.name);
            }
        }
        for finding in &report.findings {
            println!("        {}: {}", finding.code, finding.summary);
        }
    }
    println!("The reports are in {}.", out.display());
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

impl Lab {
    fn boot(scratch: &Path, out: &Path) -> Result<Self> {
        let mut build = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        build.current_dir(crate::workspace_root());
        build.args(["build", "--locked", "--workspace"]);
        ensure!(build.status()?.success(), "the build failed");
        let programs = PROGRAMS.map(|name| crate::target_dir().join("debug").join(name));
        let image = image::build(&image::fetch_kernel(out)?, &programs, scratch)?;

        let control = Cable::lay(&scratch.join("control"))?;
        let rail = Cable::lay(&scratch.join("rail"))?;
        let boot = |number| Guest::boot(number, &image, [&control, &rail], out);
        let mut guests = [boot(1)?, boot(2)?];
        for guest in &mut guests {
            guest.finish()?;
        }
        guests[0].run("start_coordinator")?;
        Ok(Self { guests, rail })
    }

    /// Runs one burn-in with new agents and the case's faults, and keeps its report in `out`.
    fn burn_in(&mut self, case: &Case, out: &Path) -> Result<Report> {
        self.rail.set_fault(case.cable);
        for (guest, wrapper) in self.guests.iter_mut().zip(case.agents) {
            guest.run(&format!("start_agent {wrapper}"))?;
        }
        let [first, second] = &mut self.guests;
        second.run(&format!("tc qdisc replace dev eth1 root {}", case.queue))?;

        first.start(&format!("{BURN_IN} {} 2> /tmp/progress", case.flags))?;
        let json = first.finish()?.output;
        fs::write(out.join(format!("{}.json", case.name)), &json)?;
        let progress = first.run("cat /tmp/progress")?;
        serde_json::from_str(&json).with_context(|| format!("no report came:\n{progress}"))
    }
}
