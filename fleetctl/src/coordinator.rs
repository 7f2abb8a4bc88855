//! `fleetctl coordinator`, and `fleetctl backup`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fleet_coordinator::{
    Coordinator, Database, Listener, Mode, Quarantine, Settings, Web, WebSettings,
};
use fleet_proto::Invitation;
use fleet_rpc::Address;
use tokio_util::sync::CancellationToken;

use crate::cli::QuarantineMode;
use crate::data_dir::{self, DataDir, Holder};
use crate::services::{log_to_stderr, stop_signal};
use crate::{access, cli, output, toml_file};

const RETRY: Duration = Duration::from_secs(1);

fn database(url: Option<String>, data_dir: &Path) -> Result<Database> {
    let Some(url) = url else {
        return Ok(Database::in_folder(data_dir));
    };
    let rest = url
        .strip_prefix("postgres://")
        .or(url.strip_prefix("postgresql://"));
    let rest =
        rest.context("--database takes postgres://USER@HOST/NAME. For SQLite, leave it out")?;
    let has_password = rest.contains("password=")
        || rest
            .rsplit_once('@')
            .is_some_and(|(user, _)| user.contains(':'));
    ensure!(
        !has_password
            || !std::env::args_os().any(|argument| argument.to_string_lossy().contains(&url)),
        "every user of this machine can read a password in an argument: put it in PGPASSWORD, or the URL in FLEETCTL_DATABASE or the config file"
    );
    Ok(Database::Postgres(url))
}

fn key_pair(
    flag: &str,
    certificate: &Option<PathBuf>,
    key: &Option<PathBuf>,
) -> Result<Option<String>> {
    let read = |path: &PathBuf| {
        toml_file::text(path).with_context(|| format!("cannot read {}", path.display()))
    };
    match (certificate, key) {
        (Some(certificate), Some(key)) => Ok(Some(read(certificate)? + "\n" + &read(key)?)),
        (None, None) => Ok(None),
        _ => bail!("--{flag}-cert and --{flag}-key go together"),
    }
}

/// A service's output ends in a log, which is no place for a token.
fn invite(invitation: &Invitation, data_dir: &Path) -> Result<()> {
    let (command, path) = (
        access::join_command(invitation, None) + "\n",
        data_dir.join("join-command"),
    );
    if std::io::stdout().is_terminal() {
        return output::print(&format!(
            "\nFor the next 24 hours, this joins a node:\n\n    {command}\n`fleetctl token` makes more, for nodes and for people.\n\n"
        ));
    }
    fleet_platform::write_private(&path, command.as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))?;
    tracing::info!(
        "the command that joins a node, for the next 24 hours, is in {}",
        path.display()
    );
    Ok(())
}

/// From becoming the active coordinator until it no longer is.
async fn term(
    settings: &Settings,
    addresses: &[Address],
    web: Option<&WebSettings>,
    arguments: &cli::Coordinator,
    data_dir: &Path,
    stopped: &CancellationToken,
) -> Result<()> {
    let Some(coordinator) = stopped
        .run_until_cancelled(Coordinator::open(settings))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let mut listeners = Vec::new();
    for address in addresses {
        listeners.push(Listener::bind(address).await?);
    }
    let web = match web {
        Some(settings) => Some(Web::bind(settings, &coordinator).await?),
        None => None,
    };
    web.iter()
        .for_each(|web| tracing::info!("the pages are at {}", web.url));
    if let Some(certificate) = coordinator.authority_certificate() {
        std::fs::write(data_dir.join("ca.pem"), certificate)
            .with_context(|| format!("cannot write in {}", data_dir.display()))?;
    }
    let public = &listeners[0].address;
    let own = &listeners[listeners.len() - 1].address;
    let mut inviting = tokio::task::JoinSet::new();
    for invite in &arguments.invite {
        inviting.spawn(crate::invites::keep_fresh(
            invite.clone(),
            own.clone(),
            arguments.scheduling.kubernetes_account.clone(),
        ));
    }
    if inviting.is_empty()
        && let Some(invitation) = coordinator.first_invitation().await?
    {
        invite(
            &Invitation {
                address: public.to_string(),
                ..invitation
            },
            data_dir,
        )?;
    }
    tracing::info!(
        "listening on {public} for the fleet. On this machine: export FLEETCTL_COORDINATOR={own}"
    );
    Ok(coordinator.serve(listeners, web, stopped.clone()).await?)
}

pub async fn run(arguments: cli::Coordinator) -> Result<u8> {
    log_to_stderr(&arguments.service);
    let stopped = stop_signal(arguments.service.until_stdin_closes)?;
    let path = arguments
        .data_dir
        .clone()
        .map_or_else(|| data_dir::default_path("coordinator"), Ok)?;
    let (path, database) = (
        std::path::absolute(&path)?,
        database(arguments.database.clone(), &path)?,
    );
    let listen = match (arguments.listen.clone(), arguments.insecure) {
        (Address::Tls(authority), true) => Address::Plain(authority),
        (Address::Plain(_), false) => {
            bail!(
                "an address with no TLS lets anyone load every node: leave http:// out, or pass --insecure"
            )
        }
        (address, _) => address,
    };
    ensure!(
        arguments.certificate_lifetime >= Duration::from_secs(5),
        "--certificate-lifetime is at least 5s"
    );
    ensure!(
        arguments.invite.is_empty() || matches!(listen, Address::Tls(_)),
        "--invite needs a --listen with TLS"
    );
    let scheduler = crate::quarantine::scheduler(&arguments.scheduling)?;
    let mode = arguments.quarantine;
    ensure!(
        mode == QuarantineMode::Off || scheduler.is_some(),
        "--quarantine needs --scheduler"
    );
    let quarantine = Quarantine {
        most_percent: arguments.scheduling.max_quarantined,
        dry_run: mode == QuarantineMode::DryRun,
    };
    let settings = Settings {
        scheduler,
        quarantine: Some(quarantine).filter(|_| mode != QuarantineMode::Off),
        tls: matches!(listen, Address::Tls(_)),
        site_authority: key_pair("ca", &arguments.ca_cert, &arguments.ca_key)?,
        webhook: arguments
            .webhook
            .as_deref()
            .filter(|url| !url.is_empty())
            .map(str::parse)
            .transpose()
            .map_err(tonic::Status::invalid_argument)?,
        certificate_lifetime_ms: cli::milliseconds(arguments.certificate_lifetime),
        limits: arguments.limits.all(),
        keep_telemetry_ms: cli::milliseconds(arguments.keep_telemetry),
        keep_runs_ms: arguments.keep_runs.map(cli::milliseconds),
        timings: arguments.service.timings.unwrap_or_default(),
        ..Settings::plain(database, Mode::Daemon)
    };
    let identity = key_pair("web", &arguments.web_cert, &arguments.web_key)?;
    let host_name = rustix::system::uname().nodename().to_string_lossy().into();
    let web = arguments.web.clone().map(|listen| WebSettings {
        listen,
        host_name,
        identity,
    });
    let Ok(data_dir) = DataDir::take(&path)? else {
        bail!(
            "another fleetctl is using {}: stop it, or pass another --data-dir",
            path.display()
        )
    };
    let socket = (!matches!(listen, Address::Unix(_))).then(|| Address::Unix(path.join("socket")));
    data_dir.announce(&Holder::Standing(socket.clone().unwrap_or(listen.clone())))?;
    let addresses: Vec<_> = [listen].into_iter().chain(socket).collect();

    // Each node is an open file.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .ok();
    let is_shared = matches!(settings.database, Database::Postgres(_));
    let mut told = String::new();
    while !stopped.is_cancelled() {
        let began = std::time::Instant::now();
        let outcome = term(
            &settings,
            &addresses,
            web.as_ref(),
            &arguments,
            &path,
            &stopped,
        )
        .await;
        match outcome {
            Err(error)
                if is_shared
                    && error
                        .downcast_ref()
                        .is_some_and(fleet_coordinator::Error::may_pass) =>
            {
                if std::mem::replace(&mut told, error.to_string()) != told
                    || began.elapsed() > 10 * RETRY
                {
                    tracing::warn!("not active, and trying again: {told}");
                }
                stopped.run_until_cancelled(tokio::time::sleep(RETRY)).await;
            }
            outcome => outcome?,
        }
    }
    tracing::info!("stopped");
    Ok(0)
}

pub async fn back_up(file: &Path, data_dir: Option<PathBuf>) -> Result<u8> {
    let folder = data_dir.map_or_else(|| data_dir::default_path("coordinator"), Ok)?;
    ensure!(
        folder.join("fleet.db").exists(),
        "{} has no SQLite store: pass --data-dir, or for PostgreSQL use pg_dump",
        folder.display()
    );
    // It holds the CA's key, so it is private from the start, and it gets its name only once it is whole.
    let beside = std::path::absolute(file)?.with_file_name("");
    let copy = tempfile::NamedTempFile::new_in(&beside)
        .with_context(|| format!("cannot write in {}", beside.display()))?;
    Database::in_folder(&folder)
        .back_up(
            copy.path()
                .to_str()
                .context("the folder's name must be UTF-8")?,
        )
        .await?;
    copy.as_file().sync_all()?;
    copy.persist_noclobber(file)
        .with_context(|| format!("cannot save {}: choose a new name", file.display()))?;
    output::say(&format!(
        "Saved {}. It holds the CA's key, so keep it private.",
        file.display()
    ));
    Ok(0)
}
