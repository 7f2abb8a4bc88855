//! The steps of the check, and its summary.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleet_diagnosis::{Device, Report, Role, Verdict};
use fleet_proto::text::{bytes, printable};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use wait_timeout::ChildExt;

const TOTAL: Duration = Duration::from_secs(460);
const BRIEF_STEP: Duration = Duration::from_secs(40);
/// A step that is out of time is asked to stop, so that a burn-in still reports, and then killed.
const GRACE: Duration = Duration::from_secs(5);
const SANITIZER_TOOLS: [&str; 4] = ["memcheck", "racecheck", "initcheck", "synccheck"];
const SANITIZERS: [&str; 2] = ["compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer"];
/// A test, its yardstick with its key, and the percentage of that which it has to reach.
const YARDSTICKS: [(&str, &str, &str, f64); 7] = [
    ("march", "a copy", "copy_gb_per_s", 90.0),
    ("patterns", "a copy", "copy_gb_per_s", 90.0),
    ("address", "a copy", "copy_gb_per_s", 90.0),
    ("walking", "a copy", "copy_gb_per_s", 90.0),
    ("random", "a copy", "copy_gb_per_s", 90.0),
    ("matmul", "cuBLAS", "sgemm_gflop_per_s", 0.0),
    ("tensor-fp16", "cuBLAS", "fp16_gflop_per_s", 60.0),
];
const POWER_GOAL_PERCENT: f64 = 95.0;

struct Check<'a> {
    out: &'a Path,
    own_program: PathBuf,
    began: Instant,
    summary: File,
    passed: bool,
}

struct Ran {
    succeeded: bool,
    stdout: String,
}

pub fn check(out: &Path, seconds: u64) -> Result<bool> {
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let summary = File::create(out.join("summary.txt"))?;
    let mut check =
        Check { out, own_program: std::env::current_exe()?, began: Instant::now(), summary, passed: true };

    let answers =
        check.run("driver-answers.json", Command::new(&check.own_program).arg("answers"), BRIEF_STEP)?;
    check.judge(answers.succeeded, "the answers of the driver and NVML are saved")?;
    let report = check.burn_in(seconds)?;
    if report.simulated {
        check.say("SIMULATED: the figures below are a model's, and none is a GPU's.")?;
    }
    check.judge(!report.devices.is_empty(), "a GPU was found")?;
    for finding in &report.findings {
        check.judge(false, &format!("{}: {} {}", finding.code, finding.summary, finding.next_step))?;
    }
    let mut measured = Vec::new();
    for card in &report.devices {
        // One card of each model is enough for the yardsticks and the sanitizer.
        let uuid = card
            .uuid
            .as_deref()
            .filter(|_| card.verdict == Verdict::Pass && !measured.contains(&&card.model));
        measured.extend(uuid.map(|_| &card.model));
        check.card(card, uuid, report.simulated)?;
    }
    let (outcome, took) = (if check.passed { "PASSED" } else { "FAILED" }, check.began.elapsed().as_secs());
    check.say(&format!("{outcome} in {took} s. Everything is saved in {}.", out.display()))?;
    Ok(check.passed)
}

impl Check<'_> {
    fn say(&mut self, line: &str) -> Result<()> {
        println!("{}", printable(line));
        Ok(writeln!(self.summary, "{}", printable(line))?)
    }

    fn judge(&mut self, good: bool, claim: &str) -> Result<()> {
        self.passed &= good;
        self.say(&format!("{} {claim}", if good { "ok  " } else { "FAIL" }))
    }

    /// A model's figure neither meets a goal nor misses it.
    fn goal(&mut self, simulated: bool, met: bool, claim: &str) -> Result<()> {
        if simulated { self.say(&format!("     {claim}")) } else { self.judge(met, claim) }
    }

    /// Keeps stdout in the file `name`, and stderr beside it.
    fn run(&self, name: &str, command: &mut Command, limit: Duration) -> std::io::Result<Ran> {
        let (path, left) = (self.out.join(name), TOTAL.saturating_sub(self.began.elapsed()));
        if left.is_zero() {
            return Ok(Ran { succeeded: false, stdout: String::new() });
        }
        command
            .stdin(Stdio::null())
            .stdout(File::create(&path)?)
            .stderr(File::create(path.with_extension("log"))?);
        let mut child = command.process_group(0).spawn()?;
        let status = child.wait_timeout(limit.min(left))?;
        for signal in [Signal::TERM, Signal::KILL] {
            if child.try_wait()?.is_none() {
                kill_process_group(Pid::from_child(&child), signal)?;
                child.wait_timeout(GRACE)?;
            }
        }
        Ok(Ran {
            succeeded: status.is_some_and(|status| status.success()),
            stdout: String::from_utf8_lossy(&fs::read(path)?).into(),
        })
    }

    fn burn_in(&mut self, seconds: u64) -> Result<Report> {
        self.say(&format!("Running every test on every card, for {seconds} s"))?;
        let (store, mut command) =
            (tempfile::tempdir()?, Command::new(self.own_program.with_file_name("fleetctl")));
        command.args(["burn-in", "--nodes=all", "--devices=gpu", "--suite=standard", "--format=json"]);
        command
            .arg(format!("--duration={seconds}s"))
            .arg("--data-dir")
            .arg(store.path())
            .env_remove("FLEETCTL_COORDINATOR");
        let ran = self
            .run("burn-in.json", &mut command, Duration::from_secs(2 * seconds + 100))
            .context("fleetctl must lie beside gpu-check")?;
        serde_json::from_str(&ran.stdout)
            .with_context(|| format!("the burn-in gave no report: see {}/burn-in.log", self.out.display()))
    }

    fn card(&mut self, card: &Device, uuid: Option<&str>, simulated: bool) -> Result<()> {
        let name = card.id.replace('/', "-");
        self.judge(
            card.verdict == Verdict::Pass,
            &format!("{} ({}): {}", card.id, card.model.as_deref().unwrap_or("unknown"), card.verdict),
        )?;
        if let Some(coverage) = &card.coverage {
            self.say(&format!(
                "     memory tested: {} of {} free",
                bytes(coverage.tested_bytes),
                bytes(coverage.free_bytes)
            ))?;
        }
        if let Some((heat, power)) =
            card.telemetry.as_ref().and_then(|all| all.temperature_c.zip(all.power_w))
        {
            self.say(&format!(
                "     up to {:.0} C; {:.0} W on average and {:.0} W at most",
                heat.max, power.mean, power.max
            ))?;
        }
        if let Some((power, limit)) =
            card.telemetry.as_ref().and_then(|all| all.power_w).zip(card.power_limit_w)
        {
            let percent = 100.0 * power.max / f64::from(limit);
            let claim =
                format!("it reached {percent:.0}% of its {limit} W; the goal is {POWER_GOAL_PERCENT}%");
            self.goal(simulated, percent >= POWER_GOAL_PERCENT, &claim)?;
        }
        let mut yardsticks = Value::Null;
        if let Some(uuid) = uuid {
            let ran = self.run(
                &format!("{name}-yardsticks.json"),
                Command::new(&self.own_program).args(["yardsticks", uuid]),
                BRIEF_STEP,
            )?;
            yardsticks = serde_json::from_str(&ran.stdout).unwrap_or_default();
            let cublas =
                yardsticks["cublas_problem"].as_str().map(|problem| format!("; cuBLAS was not: {problem}"));
            self.judge(ran.succeeded, &format!("copy bandwidth was measured{}", cublas.unwrap_or_default()))?;
        }
        for test in card.tests.iter().filter(|test| test.role == Role::First) {
            let rate =
                test.gb_per_s.map(|rate| (rate, "GB/s")).or(test.gflop_per_s.map(|rate| (rate, "GFLOP/s")));
            let speed = rate.map(|(rate, unit)| format!("; {rate:.0} {unit}")).unwrap_or_default();
            let proof = format!(
                "{:11} caught {} of {} planted errors{speed}",
                test.name, test.planted_caught, test.planted
            );
            self.judge(test.planted > 0 && test.planted_caught == test.planted, &proof)?;
            for (_, name, key, goal) in YARDSTICKS.iter().filter(|it| it.0 == test.name) {
                if let Some(((rate, _), ceiling)) = rate.zip(yardsticks[key].as_f64()) {
                    let percent = 100.0 * rate / ceiling;
                    let claim = format!(
                        "{:11} that is {percent:.0}% of the {ceiling:.0} of {name}; the goal is {goal}%",
                        ""
                    );
                    self.goal(simulated, percent >= *goal, &claim)?;
                }
            }
        }
        uuid.map_or(Ok(()), |uuid| self.sanitize(&name, uuid))
    }

    fn sanitize(&mut self, name: &str, uuid: &str) -> Result<()> {
        for tool in SANITIZER_TOOLS {
            let under = |program| {
                let mut command = Command::new(program);
                // Taking memory until none is left makes failed calls, which are no errors here.
                command
                    .args(["--tool", tool, "--error-exitcode", "86", "--report-api-errors", "no"])
                    .arg(&self.own_program)
                    .args(["kernels", uuid]);
                self.run(&format!("{name}-{tool}.txt"), &mut command, BRIEF_STEP)
            };
            let installed = |outcome: &std::io::Result<Ran>| {
                !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
            };
            let Some(ran) = SANITIZERS.into_iter().map(under).find(installed).transpose()? else {
                let ran = self.run(
                    &format!("{name}-kernels.txt"),
                    Command::new(&self.own_program).args(["kernels", uuid]),
                    BRIEF_STEP,
                )?;
                return self.judge(
                    ran.succeeded,
                    "the kernels ran once more, but compute-sanitizer is not installed, so not under it",
                );
            };
            // Without a summary the tool checked nothing, whatever its exit status.
            self.judge(
                ran.succeeded && ran.stdout.contains("SUMMARY: 0 "),
                &format!("compute-sanitizer's {tool} finds nothing"),
            )?;
        }
        Ok(())
    }
}
