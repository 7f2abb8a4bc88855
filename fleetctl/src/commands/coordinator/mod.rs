//! `fleetctl coordinator`: the daemon that directs a fleet.

mod arguments;
mod invite;
mod rolling;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fleet_coordinator::{Coordinator, Database, Listener, Policy, Settings, Web, WebSettings};
use fleet_proto::Invitation;
use fleet_rpc::Address;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use self::arguments::Arguments;
use crate::cli::{Connection, Format, Remote};
use crate::client::data_dir::{DataDir, Holder, Lock};
use crate::client::due;
use crate::config::folders;
use crate::exit::WrongUsage;
use crate::output;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// An error that repeats is logged only once, unless the attempt that it ended lasted this long.
const LONG_ATTEMPT: Duration = Duration::from_secs(10);

/// A coordinator's settings, after they have been checked.
struct Daemon {
    arguments: Arguments,
    settings: Settings,
    web: Option<WebSettings>,
    data_dir: PathBuf,
    /// Where agents and users connect.
    listen: Address,
    /// Where this machine's admin connects. It is not needed if `listen` is itself a socket.
    admin_socket: Option<Address>,
    stop: CancellationToken,
}

/// Serves the fleet until the daemon is stopped.
pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    if arguments.dry_run {
        return show_what_is_due(arguments).await;
    }
    output::log::start(&arguments.daemon);
    let daemon = Daemon::new(arguments)?;
    let Lock::Acquired(data_dir) = DataDir::try_lock(&daemon.data_dir)? else {
        bail!(
            "another fleetctl is using {}: stop it, or pass another --data-dir",
            daemon.data_dir.display()
        )
    };
    let local_address = daemon.admin_socket.as_ref().unwrap_or(&daemon.listen);
    data_dir.announce(&Holder::Daemon(local_address.clone()))?;
    // Each node's connection is an open file.
    fleet_platform::this_process::raise_open_file_limit();
    daemon.serve().await?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

async fn show_what_is_due(arguments: Arguments) -> Result<ExitCode> {
    let Some(policy) = arguments.rolling.policy()? else {
        bail!(WrongUsage(
            "--dry-run shows what rolling tests are due, so it needs --rolling SUITE".into()
        ))
    };
    let checked = Policy::try_from(policy.clone()).map_err(WrongUsage)?;
    let on_this_machine = Connection {
        remote: Remote {
            coordinator: None,
            credentials: None,
        },
        data_dir: arguments.data_dir,
    };
    let nodes = due::list(&on_this_machine, Some(policy)).await?;
    output::say(&format!("The policy is {checked}. Nothing is started."));
    due::print(&nodes, Format::Text)?;
    Ok(ExitCode::SUCCESS)
}

impl Daemon {
    fn new(arguments: Arguments) -> Result<Self> {
        let stop = arguments.daemon.stop_token()?;
        let data_dir = folders::coordinator_data_dir(arguments.data_dir.as_deref())?;
        let settings = arguments.settings(&data_dir)?;
        let data_dir = std::path::absolute(data_dir)?;
        let listen = arguments.listen_address()?;
        let admin_socket = match listen {
            Address::Unix(_) => None,
            _ => Some(Address::Unix(folders::admin_socket(&data_dir))),
        };
        Ok(Self {
            web: arguments.web_settings()?,
            arguments,
            settings,
            data_dir,
            listen,
            admin_socket,
            stop,
        })
    }

    /// Serves until it is stopped. If it loses PostgreSQL, it becomes a standby and tries again.
    async fn serve(&self) -> Result<()> {
        let mut last_problem = String::new();
        while !self.stop.is_cancelled() {
            let began = Instant::now();
            let Err(error) = self.serve_while_active().await else {
                continue;
            };
            if !self.can_outlast(&error) {
                return Err(error);
            }
            let problem = error.to_string();
            if problem != last_problem || began.elapsed() > LONG_ATTEMPT {
                tracing::warn!("not active, and trying again: {problem}");
            }
            last_problem = problem;
            let pause = tokio::time::sleep(RETRY_INTERVAL);
            self.stop.run_until_cancelled(pause).await;
        }
        Ok(())
    }

    fn can_outlast(&self, error: &anyhow::Error) -> bool {
        let is_temporary = error
            .downcast_ref()
            .is_some_and(fleet_coordinator::Error::may_pass);
        is_temporary && matches!(self.settings.database, Database::Postgres(_))
    }

    /// Waits to become the active coordinator, and serves until it no longer is.
    async fn serve_while_active(&self) -> Result<()> {
        let opening = Coordinator::open(&self.settings);
        let Some(opened) = self.stop.run_until_cancelled(opening).await else {
            return Ok(());
        };
        let coordinator = opened?;

        // A listener's own address has the real port, where port 0 was asked for.
        let listener = Listener::bind(&self.listen).await?;
        let public = listener.address.clone();
        let mut listeners = vec![listener];
        if let Some(socket) = &self.admin_socket {
            listeners.push(Listener::bind(socket).await?);
        }
        let local = self.admin_socket.as_ref().unwrap_or(&public);
        let web = self.bind_web(&coordinator).await?;
        if let Some(certificate) = coordinator.authority_certificate() {
            std::fs::write(self.data_dir.join("ca.pem"), certificate)
                .with_context(|| format!("cannot write in {}", self.data_dir.display()))?;
        }

        // These tasks end when the set is dropped, as this coordinator stops being the active one.
        let mut inviters = JoinSet::new();
        for invite in &self.arguments.invite {
            let account = self.arguments.scheduling.kubernetes_account.clone();
            inviters.spawn(invite.clone().keep_fresh(local.clone(), account));
        }
        if inviters.is_empty()
            && let Some(invitation) = coordinator.first_invitation().await?
        {
            let invitation = Invitation {
                address: public.to_string(),
                ..invitation
            };
            invite::show_first(&invitation, &self.data_dir)?;
        }
        tracing::info!(
            "listening on {public} for the fleet. \
             On this machine: export FLEETCTL_COORDINATOR={local}"
        );
        coordinator.serve(listeners, web, self.stop.clone()).await?;
        Ok(())
    }

    async fn bind_web(&self, coordinator: &Coordinator) -> Result<Option<Web>> {
        let Some(settings) = &self.web else {
            return Ok(None);
        };
        let web = Web::bind(settings, coordinator).await?;
        tracing::info!("the pages are at {}", web.url);
        Ok(Some(web))
    }
}
