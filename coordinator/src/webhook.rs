//! Delivers the store's queue of messages, in order and at least once.
//!
//! The URL is a secret, and is never logged.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use fleet_platform::unix_ms;
use serde_json::{Value, json};
use tokio::time::sleep;
use ureq::http::{StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::Error;
use crate::store::Store;

/// The pause between two messages. Chat tools take about one a second.
const PACE: Duration = Duration::from_secs(1);
/// The pause doubles after each failure, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long one request may take.
const DEADLINE: Duration = Duration::from_secs(20);
/// A message that fails when it is this old is dropped.
const GIVE_UP_MS: u64 = 24 * 3600 * 1000;
/// These say that the message itself is at fault, so that to send it again cannot help.
const FINAL_STATUSES: [StatusCode; 4] = [
    StatusCode::BAD_REQUEST,
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::UNSUPPORTED_MEDIA_TYPE,
    StatusCode::UNPROCESSABLE_ENTITY,
];

/// The hosts of Teams' Workflows hooks end in one of these.
const TEAMS_DOMAINS: [&str; 2] = [".logic.azure.com", ".api.powerplatform.com"];
/// A URL that ends in this gets Teams' card alone. A fragment is never sent.
const TEAMS_FRAGMENT: &str = "#teams";

/// The URL that new findings are posted to.
#[derive(Clone)]
pub struct Webhook {
    url: Uri,
    receiver: Receiver,
}

/// Who is behind the URL, as far as that decides the body.
#[derive(Clone, Copy)]
enum Receiver {
    /// It refuses any field that it does not know, so it is sent the text alone.
    GoogleChat,
    /// It shows an Adaptive Card.
    Teams,
    /// It may be Teams, or a site's own flow on the same hosts. It is sent the card and the fields.
    Workflow,
    Other,
}

impl Receiver {
    fn of(url: &str, host: &str) -> Self {
        let host = host.to_ascii_lowercase();
        if url.ends_with(TEAMS_FRAGMENT) {
            Self::Teams
        } else if TEAMS_DOMAINS.iter().any(|domain| host.ends_with(domain)) {
            Self::Workflow
        } else if host == "chat.googleapis.com" {
            Self::GoogleChat
        } else {
            Self::Other
        }
    }
}

/// The value of `--webhook` is no HTTP URL. The message does not repeat it, as it may be a secret.
#[derive(Debug, thiserror::Error)]
#[error("--webhook takes a URL that starts with https:// or http://")]
pub struct InvalidUrl;

impl From<InvalidUrl> for String {
    fn from(error: InvalidUrl) -> Self {
        error.to_string()
    }
}

impl FromStr for Webhook {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let url: Uri = text.trim().parse().map_err(|_| InvalidUrl)?;
        let is_http = matches!(url.scheme_str(), Some("http" | "https"));
        let host = url.host().filter(|_| is_http).ok_or(InvalidUrl)?;
        let receiver = Receiver::of(text.trim(), host);
        Ok(Self { url, receiver })
    }
}

/// Why a message was not delivered.
struct Failure {
    why: String,
    /// The least time to wait before the next try, or `None` if there is no point in one.
    retry_after: Option<Duration>,
}

impl Webhook {
    /// Delivers messages as they are queued, until the store fails.
    pub(crate) async fn deliver(self, store: Store) -> Result<(), Error> {
        let mut pause = PACE;
        loop {
            sleep(pause).await;
            let Some(queued) = store.oldest_webhook().await? else {
                continue;
            };
            let message: Value = serde_json::from_slice(&queued.json)?;
            let id = id_of(&message).to_owned();
            let webhook = self.clone();
            let posting = tokio::task::spawn_blocking(move || webhook.post(&message));
            let Ok(outcome) = posting.await else {
                continue;
            };

            let is_recent = unix_ms().saturating_sub(queued.queued_ms) < GIVE_UP_MS;
            match outcome {
                Ok(()) => tracing::info!(id, "the webhook took a message"),
                Err(Failure {
                    why,
                    retry_after: Some(asked),
                }) if is_recent => {
                    pause = (2 * pause).max(asked).min(LONGEST_PAUSE);
                    let seconds = pause.as_secs();
                    tracing::warn!(
                        id,
                        "the webhook failed, and is tried again in {seconds} s: {why}"
                    );
                    continue;
                }
                Err(Failure { why, .. }) => {
                    tracing::error!(id, "a message for the webhook is dropped: {why}");
                }
            }
            store.delete_webhook(queued.number).await?;
            pause = PACE;
        }
    }

    fn post(&self, message: &Value) -> Result<(), Failure> {
        let body = self.body(message).map_err(|error| Failure {
            why: format!("it cannot be read: {error}"),
            retry_after: None,
        })?;
        let sent = client()
            .post(&self.url)
            .content_type("application/json; charset=UTF-8")
            .header("Idempotency-Key", id_of(message))
            .send(body);
        let response = sent.map_err(|error| Failure {
            why: error.to_string().replace(&self.url.to_string(), "the URL"),
            retry_after: Some(PACE),
        })?;

        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let header = response.headers().get("retry-after");
        let seconds = header.and_then(|value| value.to_str().ok()?.parse().ok());
        let asked = Duration::from_secs(seconds.unwrap_or(0));
        Err(Failure {
            why: format!("it answered {status}"),
            retry_after: (!FINAL_STATUSES.contains(&status)).then_some(asked),
        })
    }

    fn body(&self, message: &Value) -> serde_json::Result<String> {
        Ok(match self.receiver {
            Receiver::GoogleChat => json!({"text": message["text"]}).to_string(),
            Receiver::Teams => fleet_report::chat::for_teams(message)?.to_string(),
            Receiver::Workflow => {
                let card = fleet_report::chat::for_teams(message)?;
                let parts = [message, &card].into_iter().filter_map(Value::as_object);
                Value::Object(parts.flat_map(Clone::clone).collect()).to_string()
            }
            Receiver::Other => message.to_string(),
        })
    }
}

fn id_of(message: &Value) -> &str {
    message["id"].as_str().unwrap_or_default()
}

/// A client that trusts the system's CAs as they are now, and follows no redirect.
fn client() -> ureq::Agent {
    let system_roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = system_roots
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(fleet_rpc::tls::provider()))
        .root_certs(RootCerts::new_with_certs(&roots))
        .build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(DEADLINE))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent("fleetctl")
        .build();
    config.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn google_chat_is_sent_the_text_alone() {
        let message = json!({"id": "1", "text": "t"});
        let body = |url: &str| url.parse::<Webhook>().unwrap().body(&message).unwrap();
        assert_eq!(body("https://chat.googleapis.com/v1"), r#"{"text":"t"}"#);
        assert_eq!(body("http://localhost/x"), r#"{"id":"1","text":"t"}"#);
    }

    #[test]
    fn teams_is_known_by_its_host_or_by_a_fragment_that_is_not_sent() {
        let message = fleet_report::chat::message(&[], false);
        for (url, is_teams) in [
            (
                "https://prod-1.westus.logic.azure.com:443/workflows/a?sig=b",
                true,
            ),
            (
                "https://a.b.environment.api.powerplatform.com/powerautomate/c",
                true,
            ),
            ("https://relay.example.org/hook?a=b#teams", true),
            ("https://example.org/.logic.azure.com", false),
        ] {
            let webhook: Webhook = url.parse().unwrap();
            assert_eq!(
                webhook.body(&message).unwrap().contains("AdaptiveCard"),
                is_teams,
                "{url}"
            );
            let has_fields = webhook.body(&message).unwrap().contains(r#""findings":"#);
            assert_eq!(has_fields, !url.ends_with("#teams"), "{url}");
            assert!(!webhook.url.to_string().contains('#'));
        }
    }

    #[test]
    fn a_url_needs_its_scheme() {
        assert!("hooks.example.org/secret".parse::<Webhook>().is_err());
    }
}
