//! Starts a run whose plan has been shown, and follows it or leaves it.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};
use fleet_proto::{RunPreview, StartRunRequest};

use crate::cli::Format;
use crate::follow::{self, Interrupts};
use crate::output::{self, say};
use crate::outputs::Outputs;
use crate::session::Session;

pub struct Launch {
    /// If there is a terminal to ask on.
    pub ask: bool,
    pub detach: bool,
    /// Of the run's number, if it is detached.
    pub format: Format,
    pub outputs: Outputs,
}

impl Launch {
    pub async fn start(
        self,
        session: &mut Session,
        request: StartRunRequest,
        preview: RunPreview,
    ) -> Result<u8> {
        let asks = self.ask && std::io::stdin().is_terminal();
        if asks {
            ensure!(
                tokio::task::spawn_blocking(agreed).await??,
                "nothing was started"
            );
        }

        // Caught before the run exists, so that no Ctrl-C can leave it running unwatched.
        let interrupts = Interrupts::catch()?;
        let run = session
            .client
            .start_run(StartRunRequest {
                confirmed: asks.then_some(preview),
                user: fleet_agent::own_user_name(),
                ..request
            })
            .await?
            .into_inner();
        if !self.detach {
            say(&format!(
                "Run {} started. Ctrl-C stops it and keeps the results so far.",
                run.id
            ));
            return follow::to_report(session, run.id, self.outputs, Some(interrupts)).await;
        }
        say(&format!(
            "Run {0} started. Follow it with `fleetctl watch {0}`, or stop it with `fleetctl cancel {0}`.",
            run.id
        ));
        output::print(&match self.format {
            Format::Text => format!("{}\n", run.id),
            Format::Json => fleet_report::json(&fleet_report::lists::run_json(&run))?,
        })?;
        Ok(0)
    }
}

fn agreed() -> Result<bool> {
    let mut answer = String::new();
    write!(std::io::stderr(), "Start? [y/N] ")?;
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
