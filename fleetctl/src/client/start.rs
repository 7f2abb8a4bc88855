//! Starts a run whose plan the user has been shown, and then follows it or leaves it.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use fleet_platform::interrupts::Interrupts;
use fleet_proto::{RunPreview, RunSpec, StartRunRequest};

use super::follow;
use super::session::Session;
use crate::cli::Format;
use crate::output::report_writer::ReportWriter;
use crate::output::{self, say};

/// A run that is ready to start.
pub struct NewRun {
    /// What is to be run.
    pub spec: RunSpec,
    /// What the coordinator said that it would load.
    pub preview: RunPreview,
    /// The variables of a user's job, each as `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
    /// Whether to ask the user first. Nobody is asked unless standard input is a terminal.
    pub needs_consent: bool,
    /// What the command does once the run has started.
    pub then: AfterStart,
}

/// What a command does once its run has started.
pub enum AfterStart {
    /// It shows the run's progress, and writes its report here.
    Follow(ReportWriter),
    /// It prints the run's number in this format, and returns.
    Detach(Format),
}

impl NewRun {
    /// Starts the run, and returns the command's exit status.
    pub async fn start(self, session: &mut Session) -> Result<ExitCode> {
        let asks = self.needs_consent && std::io::stdin().is_terminal();
        if asks {
            let agrees = tokio::task::spawn_blocking(user_agrees).await??;
            ensure!(agrees, "nothing was started");
        }

        // They are caught before the run exists, so that no Ctrl-C can leave it running unwatched.
        let interrupts = Interrupts::catch()?;
        let request = StartRunRequest {
            spec: Some(self.spec),
            environment: self.environment,
            // With this, the coordinator refuses to load a node that the user was not shown.
            confirmed: asks.then_some(self.preview),
            user: fleet_platform::users::current_name(),
        };
        let run = session.client.start_run(request).await?.into_inner();
        let id = run.id;
        match self.then {
            AfterStart::Follow(writer) => {
                say(&format!(
                    "Run {id} started. Ctrl-C stops it and keeps the results so far."
                ));
                follow::supervise(session, id, writer, interrupts).await
            }
            AfterStart::Detach(format) => {
                say(&format!(
                    "Run {id} started. Follow it with `fleetctl watch {id}`, \
                     or stop it with `fleetctl cancel {id}`."
                ));
                let json = fleet_report::lists::run_json(&run);
                output::answer(format, &format!("{id}\n"), &json)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn user_agrees() -> Result<bool> {
    let reply = output::ask("Start? [y/N] ")?.to_lowercase();
    Ok(reply == "y" || reply == "yes")
}
