//! `fleetctl login`: exchanges a token for the user's own certificate.

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleet_diagnosis::timestamp;
use fleet_proto::EnrolRequest;
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::tls::{Key, Tls};

use crate::cli::{Joining, Remote};
use crate::client::{invitation, remote};
use crate::output::say;

/// How long to wait for `--invitation` to be filled. A kubelet updates a secret in about a minute.
const INVITATION_TIMEOUT: Duration = Duration::from_secs(180);

/// What `fleetctl login` takes on the command line.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    joining: Joining,
}

/// Makes a key, has the coordinator sign it, and saves both.
pub async fn run(Arguments { remote, joining }: Arguments) -> Result<ExitCode> {
    let arrival = invitation::wait_for_arrival(&joining);
    tokio::time::timeout(INVITATION_TIMEOUT, arrival).await.ok();
    let invitation = invitation::read(&joining)?
        .context("set FLEETCTL_TOKEN to a token from `fleetctl token`, or pass --token-file")?;
    let addresses = remote
        .coordinator
        .as_ref()
        .context("pass --coordinator to say where to log in")?;
    ensure!(
        remote::uses_tls(addresses),
        "{addresses} has no TLS, so it needs no login"
    );
    let path = remote::credentials_path(&remote)?;
    let cannot_write = || {
        format!(
            "cannot write {}: choose another file with --credentials",
            path.display()
        )
    };
    // This is checked first, because the token may be good for only one use.
    check_writable(&path).with_context(cannot_write)?;

    let key = Key::generate()?;
    let anonymous = Tls {
        pin: invitation.pin,
        identity: None,
    };
    let mut client = AccessClient::new(remote::first_to_answer(addresses, Some(&anonymous)).await?);
    let request = EnrolRequest {
        token: invitation.token,
        signing_request: key.signing_request()?,
        node: String::new(),
    };
    let enrolment = client.enrol(request).await?.into_inner();
    key.save_with(&enrolment.certificates, &path)
        .with_context(cannot_write)?;

    let credential = enrolment.credential.unwrap_or_default();
    say(&format!(
        "Logged in as the {}, until {}. The key is in {}.",
        credential.grant.unwrap_or_default(),
        timestamp(credential.expires_unix_ms),
        path.display()
    ));
    say(&format!(
        "To use it: export FLEETCTL_COORDINATOR={addresses}"
    ));
    Ok(ExitCode::SUCCESS)
}

/// Writes and removes a file beside `path`, and leaves any earlier login alone.
fn check_writable(path: &Path) -> io::Result<()> {
    let neighbour = path.with_extension("trial");
    fleet_platform::write_private(&neighbour, &[])?;
    std::fs::remove_file(neighbour)
}
