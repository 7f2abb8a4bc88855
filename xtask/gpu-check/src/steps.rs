//! The steps of the check, in their order.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use fleet_diagnosis::{Device, Report, Role, Verdict};

use crate::runner::{BRIEF_STEP, Runner};
use crate::summary::Summary;
use crate::{all_reduce, goals, sanitizer, wheels};

/// What a burn-in may take beyond its budget: to start, to level off, and for its links.
const BURN_IN_SLACK: Duration = Duration::from_secs(40);

struct Check {
    runner: Runner,
    summary: Summary,
    archive: PathBuf,
}

/// Runs the whole check, writes its results into `out`, and returns whether it passed.
pub fn check(out: &Path, suite: &str, seconds: u64) -> Result<bool> {
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let summary = Summary::new(File::create(out.join("summary.txt"))?);
    let mut check = Check {
        runner: Runner::new()?,
        summary,
        archive: out.join("details.tar.gz"),
    };
    if let Err(error) = check.all_steps(suite, seconds) {
        check
            .summary
            .judge(false, &format!("the check stopped: {error:#}"))?;
    }
    check.runner.archive(&check.archive)?;
    let took = check.runner.spent().as_secs();
    check.summary.close(&format!(
        "in {took} s. The reports and the driver's answers are in {}.",
        check.archive.display()
    ))
}

impl Check {
    fn all_steps(&mut self, suite: &str, seconds: u64) -> Result<()> {
        self.find_wheels()?;
        self.save_answers("driver-answers-before.json")?;

        self.summary.say(&format!(
            "Running the {suite} suite on every card, for {seconds} s"
        ))?;
        let watcher = self
            .runner
            .start("readings-under-load.txt", self.runner.own_step(&["watch"]))?;
        let report = self.burn_in("burn-in.json", &format!("--suite={suite}"), seconds);
        Runner::stop(watcher)?;
        let report = report?;
        self.save_answers("driver-answers-after.json")?;
        // What matters most is safe now, even if the check is killed.
        self.runner.archive(&self.archive)?;

        self.summary
            .judge(!report.devices.is_empty(), "a GPU was found")?;
        self.summary
            .remark(&format!("not tested: {}", report.not_tested.join("; ")))?;
        let mut measured_models = Vec::new();
        for card in &report.devices {
            self.card(card)?;
            // One card of each model is enough for the yardsticks, the sanitizer and NCCL.
            if card.verdict == Verdict::Pass
                && !measured_models.contains(&&card.model)
                && let Some(uuid) = &card.uuid
            {
                measured_models.push(&card.model);
                self.ceilings_and_sanitizer(card, uuid)?;
                let name = card.id.replace('/', "-");
                all_reduce::check(&self.runner, &mut self.summary, &name, uuid)?;
            }
        }
        if !measured_models.is_empty() {
            self.special_alone(3 * seconds)?;
        }
        Ok(())
    }

    /// Adds the folders of Python's cuBLAS and NCCL to the end of the steps' library path.
    fn find_wheels(&mut self) -> Result<()> {
        let wheels = wheels::folders(&self.runner);
        for (library, folder) in &wheels {
            let folder = folder.display();
            self.summary
                .say(&format!("Looking for {library} in {folder} too"))?;
        }
        let wheels = wheels.into_iter().map(|(_library, folder)| folder);
        let given = std::env::var_os("LD_LIBRARY_PATH");
        let folders = given.iter().flat_map(std::env::split_paths).chain(wheels);
        self.runner.library_path = Some(std::env::join_paths(folders)?);
        Ok(())
    }

    fn save_answers(&mut self, name: &str) -> Result<()> {
        let ran = self
            .runner
            .run(name, self.runner.own_step(&["answers"]), BRIEF_STEP)?;
        self.summary.judge(
            ran.succeeded,
            &format!("the answers of the driver and NVML are saved as {name}"),
        )
    }

    /// Runs a burn-in with the option `tests`, and keeps its report as `name`. Any finding fails
    /// the check.
    fn burn_in(&mut self, name: &str, tests: &str, seconds: u64) -> Result<Report> {
        let store = tempfile::tempdir()?;
        let mut command = Command::new(self.runner.own_program.with_file_name("fleetctl"));
        command.args([
            "burn-in",
            "--nodes=all",
            "--devices=gpu",
            "--format=json",
            tests,
        ]);
        command.arg(format!("--duration={seconds}s"));
        command.arg("--data-dir").arg(store.path());
        command.env_remove("FLEETCTL_COORDINATOR");
        let limit = Duration::from_secs(2 * seconds + 100);
        let ran = self
            .runner
            .run(name, command, limit)
            .context("fleetctl must lie beside gpu-check")?;
        let report: Report = serde_json::from_str(&ran.stdout)
            .with_context(|| format!("the burn-in gave no report: {}", ran.stderr))?;

        if report.simulated && !self.summary.simulated {
            self.summary.simulated = true;
            self.summary
                .say("SIMULATED: the figures below are a model's, and none is a GPU's.")?;
        }
        for finding in &report.findings {
            self.summary.judge(
                false,
                &format!(
                    "{}: {} {}",
                    finding.code, finding.summary, finding.next_step
                ),
            )?;
        }
        Ok(report)
    }

    fn card(&mut self, card: &Device) -> Result<()> {
        let model = card.model.as_deref().unwrap_or("unknown");
        self.summary.judge(
            card.verdict == Verdict::Pass,
            &format!("{} ({model}): {}", card.id, card.verdict),
        )?;
        goals::load(&mut self.summary, card)?;
        for test in card.tests.iter().filter(|test| test.role == Role::First) {
            goals::planted_errors(&mut self.summary, test)?;
        }
        Ok(())
    }

    fn ceilings_and_sanitizer(&mut self, card: &Device, uuid: &str) -> Result<()> {
        let name = card.id.replace('/', "-");
        let step = self.runner.own_step(&["yardsticks", uuid]);
        let ran = self
            .runner
            .run(&format!("{name}-yardsticks.json"), step, BRIEF_STEP)?;
        self.summary
            .judge(ran.succeeded, "the card's own ceilings were measured")?;
        goals::speeds(
            &mut self.summary,
            card,
            &serde_json::from_str(&ran.stdout).unwrap_or_default(),
        )?;

        // The kernels first run with no sanitizer, so that their own failure is not taken for its
        // refusal.
        let ran = self.runner.run(
            &format!("{name}-kernels.txt"),
            self.runner.own_step(&["kernels", uuid]),
            BRIEF_STEP,
        )?;
        self.summary.judge(
            ran.succeeded,
            "the kernels ran once more, on a little memory",
        )?;
        sanitizer::check(&self.runner, &mut self.summary, &name, uuid)
    }

    /// Runs the `special` test alone. Its rounds are short, so a fault that shows once in 100,000
    /// of them needs minutes.
    fn special_alone(&mut self, wanted_seconds: u64) -> Result<()> {
        let time_left = self.runner.time_left().saturating_sub(BURN_IN_SLACK);
        let seconds = wanted_seconds.min(time_left.as_secs());
        if seconds == 0 {
            self.summary
                .skip("the special test alone", "no time was left");
            return Ok(());
        }
        self.summary
            .say(&format!("Running the special test alone, for {seconds} s"))?;
        let report = self.burn_in("special.json", "--tests=special", seconds)?;
        for card in &report.devices {
            self.summary.judge(
                card.verdict == Verdict::Pass,
                &format!("{}: {}", card.id, card.verdict),
            )?;
            for test in &card.tests {
                goals::planted_errors(&mut self.summary, test)?;
            }
        }
        Ok(())
    }
}
