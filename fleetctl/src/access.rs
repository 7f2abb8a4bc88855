//! The verbs that say who may do what: `token`, `login`, `access`, `revoke`, `audit` and `forget`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleet_diagnosis::timestamp;
use fleet_platform::unix_ms;
use fleet_proto::revoke_request::What;
use fleet_proto::text::count;
use fleet_proto::*;
use fleet_report::{Style, access};
use fleet_rpc::Address;
use fleet_rpc::Addresses;
use fleet_rpc::access_client::AccessClient;
use fleet_rpc::control_client::ControlClient;
use fleet_rpc::tls::{Key, Pin, Tls};
use serde_json::json;
use tonic::transport::Channel;

use crate::cli::{self, Client, Joining, Remote};
use crate::data_dir::{self, Holder};
use crate::queries::print;
use crate::{output, remote, session, toml_file};

const TOKEN_VARIABLE: &str = "FLEETCTL_TOKEN";
/// A script asks for a token as soon as it has started the service.
const TO_START: Duration = Duration::from_secs(10);

/// A token is never an argument, since every user of a machine can read those.
pub fn invitation(joining: &Joining) -> Result<Option<(String, Pin)>> {
    if let Some(folder) = &joining.invitation {
        return Ok(crate::invites::read(folder));
    }
    let token = match &joining.token_file {
        Some(path) => Some(
            toml_file::text(path)
                .with_context(|| format!("cannot read the token in {}", path.display()))?,
        ),
        None => std::env::var(TOKEN_VARIABLE).ok(),
    };
    let Some(token) = token
        .map(|it| it.trim_start_matches('\u{feff}').trim().to_owned())
        .filter(|it| !it.is_empty())
    else {
        return Ok(None);
    };
    let pin = joining
        .ca_pin
        .clone()
        .context("a token needs --ca-pin, or it might be handed to an impostor")?;
    Ok(Some((token, pin)))
}

/// `through` is how its maker reached the coordinator, if others can go the same way.
pub fn join_command(invitation: &Invitation, through: Option<&Addresses>) -> String {
    let everywhere = invitation
        .address
        .parse::<SocketAddr>()
        .ok()
        .filter(|it| it.ip().is_unspecified());
    let by_name = everywhere.map(|it| {
        format!(
            "{}:{}",
            rustix::system::uname().nodename().to_string_lossy(),
            it.port()
        )
    });
    let address = through
        .map(Addresses::to_string)
        .or(by_name)
        .unwrap_or(invitation.address.clone());
    let grant = invitation
        .details
        .as_ref()
        .and_then(|it| it.grant.clone())
        .unwrap_or_default();
    let verb = match (grant.role(), &*grant.name) {
        (Role::Agent, "") => "agent".into(),
        (Role::Agent, name) => format!("agent --name {name}"),
        _ => "login".into(),
    };
    let address = if address.contains('[') {
        format!("'{address}'")
    } else {
        address
    };
    text::printable(&format!(
        "{TOKEN_VARIABLE}={} fleetctl {verb} --coordinator {address} --ca-pin {}",
        invitation.token, invitation.ca_pin
    ))
}

async fn channel(client: &Client) -> Result<Channel> {
    channel_within(client, Duration::ZERO).await
}

/// With none configured, the one that runs on this machine, through its socket.
async fn channel_within(client: &Client, patience: Duration) -> Result<Channel> {
    if client.remote.coordinator.is_some() {
        return remote::connect(&client.remote).await;
    }
    let path = client
        .data_dir
        .clone()
        .map_or_else(|| data_dir::default_path("coordinator"), Ok)?;
    let began = Instant::now();
    loop {
        let cause = match data_dir::last_holder(&path)? {
            Holder::Standing(address) => match address.connect(None).await {
                Ok(channel) if data_dir::is_held(&path) => return Ok(channel),
                Ok(_) => String::new(),
                Err(problem) => format!(" ({address}: {problem})"),
            },
            _ => String::new(),
        };
        if !path.exists() || began.elapsed() >= patience {
            bail!(
                "no active coordinator is using {}{cause}: start it, or pass its --data-dir or --coordinator",
                path.display()
            );
        }
        tokio::time::sleep(patience / 100).await;
    }
}

pub async fn token(
    cli::Token {
        role,
        name,
        jobs,
        ttl,
        uses,
        client,
    }: cli::Token,
) -> Result<u8> {
    let role = match role {
        cli::Role::Agent => Role::Agent,
        cli::Role::Viewer => Role::Viewer,
        cli::Role::Operator => Role::Operator,
        cli::Role::Admin => Role::Admin,
    };
    let grant = Grant {
        role: role.into(),
        name: name.unwrap_or_default(),
        jobs,
    };
    let request = CreateTokenRequest {
        grant: Some(grant.clone()),
        lifetime_ms: cli::milliseconds(ttl),
        uses,
    };
    let channel = channel_within(&client, TO_START).await?;
    let invitation = AccessClient::new(channel)
        .create_token(request)
        .await?
        .into_inner();
    let through = client
        .remote
        .coordinator
        .as_ref()
        .filter(|it| matches!(it.0[..], [Address::Tls(_), ..]));
    let command = join_command(&invitation, through);
    let details = invitation.details.unwrap_or_default();
    output::say(&format!(
        "Token {} is for the {grant}, until {}. It is shown only now:",
        details.id,
        timestamp(details.expires_unix_ms)
    ));
    let mut value = access::token_json(&details);
    value["token"] = json!(invitation.token);
    value["ca_pin"] = json!(invitation.ca_pin);
    value["command"] = json!(command);
    print(&client, command + "\n", &value)
}

pub async fn login(remote: Remote, joining: Joining) -> Result<u8> {
    tokio::time::timeout(crate::invites::PATIENCE, crate::invites::arrival(&joining))
        .await
        .ok();
    let (token, pin) = invitation(&joining)?
        .context("set FLEETCTL_TOKEN to a token from `fleetctl token`, or pass --token-file")?;
    let addresses = remote
        .coordinator
        .as_ref()
        .context("say with --coordinator where to log in")?;
    ensure!(
        matches!(addresses.0[..], [Address::Tls(_), ..]),
        "{addresses} has no TLS, so it needs no login"
    );
    let path = remote::credentials_path(&remote)?;
    let key = Key::generate()?;
    let unwritable = || {
        format!(
            "cannot write {}: choose another file with --credentials",
            path.display()
        )
    };
    // Before the token is spent.
    let trial = path.with_extension("trial");
    fleet_platform::write_private(&trial, &[])
        .and_then(|()| std::fs::remove_file(trial))
        .with_context(unwritable)?;

    let channel = remote::first_to_answer(
        addresses,
        Some(&Tls {
            pin,
            identity: None,
        }),
    )
    .await?;
    let request = EnrolRequest {
        token,
        signing_request: key.signing_request()?,
        node: String::new(),
    };
    let enrolment = AccessClient::new(channel)
        .enrol(request)
        .await?
        .into_inner();
    key.save_with(&enrolment.certificates, &path)
        .with_context(unwritable)?;
    let Credential {
        grant,
        expires_unix_ms,
        ..
    } = enrolment.credential.unwrap_or_default();
    output::say(&format!(
        "Logged in as the {}, until {}. The key is in {}.",
        grant.unwrap_or_default(),
        timestamp(expires_unix_ms),
        path.display()
    ));
    output::say(&format!(
        "To use it: export FLEETCTL_COORDINATOR={addresses}"
    ));
    Ok(0)
}

pub async fn list(client: &Client) -> Result<u8> {
    let entries = session::all(
        AccessClient::new(channel(client).await?)
            .list_access(ListAccessRequest {})
            .await,
    )
    .await?;
    print(
        client,
        access::access_text(&entries, unix_ms(), Style::of_stdout()),
        &access::access_json(&entries),
    )
}

pub async fn revoke(
    cli::Revoke {
        what,
        with_certificates,
        client,
    }: cli::Revoke,
) -> Result<u8> {
    let what = what
        .token
        .map(What::TokenId)
        .or(what.nodes.map(What::Nodes))
        .or(what.user.map(What::User));
    let revoked = AccessClient::new(channel(&client).await?)
        .revoke(RevokeRequest {
            what,
            with_certificates,
        })
        .await?;
    let Revoked {
        tokens,
        certificates,
    } = revoked.into_inner();
    let text = format!(
        "Revoked {} and {}.\n",
        count(tokens, "token"),
        count(certificates, "certificate")
    );
    print(
        &client,
        text,
        &json!({"tokens": tokens, "certificates": certificates}),
    )
}

pub async fn audit(limit: u32, client: &Client) -> Result<u8> {
    let entries = session::all(
        AccessClient::new(channel(client).await?)
            .list_audit(ListAuditRequest { limit })
            .await,
    )
    .await?;
    print(
        client,
        access::audit_text(&entries, Style::of_stdout()),
        &access::audit_json(&entries),
    )
}

pub async fn forget(nodes: String, client: &Client) -> Result<u8> {
    let nodes = ControlClient::new(channel(client).await?)
        .forget_nodes(ForgetNodesRequest { nodes })
        .await?
        .into_inner()
        .nodes;
    print(
        client,
        format!(
            "Forgot {}. Their runs and their cards' histories stay.\n",
            count(nodes, "node")
        ),
        &json!({"nodes": nodes}),
    )
}
