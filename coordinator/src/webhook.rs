//! Delivers the store's queue of messages, in order and at least once. The URL is a secret, and is never logged.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use fleet_platform::unix_ms;
use serde_json::{Value, json};
use tokio::time::sleep;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::Error;
use crate::store::Store;

/// Chat tools take about one message a second.
const PACE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const DEADLINE: Duration = Duration::from_secs(20);
const GIVE_UP_MS: u64 = 24 * 3600 * 1000;

#[derive(Clone)]
pub struct Webhook(Uri);

impl FromStr for Webhook {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_whole =
            |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some();
        text.trim()
            .parse()
            .ok()
            .filter(is_whole)
            .map(Self)
            .ok_or("--webhook takes a URL that starts with https:// or http://".into())
    }
}

enum Refusal {
    /// With how long it asked to be left alone.
    ForNow(String, Duration),
    OfThisMessage(String),
}

fn client() -> ureq::Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots
        .iter()
        .map(|it| Certificate::from_der(it).to_owned())
        .collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(fleet_rpc::tls::provider()))
        .root_certs(RootCerts::new_with_certs(&roots));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(DEADLINE));
    config
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent("fleetctl")
        .build()
        .into()
}

impl Webhook {
    /// Google Chat refuses any field that it does not know.
    fn body(&self, message: &Value) -> String {
        if self.0.host() == Some("chat.googleapis.com") {
            json!({"text": message["text"]}).to_string()
        } else {
            message.to_string()
        }
    }

    fn post(&self, message: &Value) -> Result<(), Refusal> {
        let request = client()
            .post(&self.0)
            .content_type("application/json; charset=UTF-8");
        let answer = request
            .header("Idempotency-Key", message["id"].as_str().unwrap_or(""))
            .send(self.body(message));
        let answer = answer.map_err(|error| {
            Refusal::ForNow(
                error.to_string().replace(&self.0.to_string(), "the URL"),
                PACE,
            )
        })?;
        let asked = answer
            .headers()
            .get("retry-after")
            .and_then(|it| it.to_str().ok()?.parse().ok());
        match (
            answer.status().as_u16(),
            format!("it answered {}", answer.status()),
        ) {
            (200..300, _) => Ok(()),
            (400 | 413 | 415 | 422, why) => Err(Refusal::OfThisMessage(why)),
            (_, why) => Err(Refusal::ForNow(
                why,
                Duration::from_secs(asked.unwrap_or(0)),
            )),
        }
    }

    /// Ends only when the store fails.
    pub(crate) async fn deliver(self, store: Store) -> Result<(), Error> {
        let mut pause = PACE;
        loop {
            sleep(pause).await;
            let Some((number, queued_ms, message)) = store.oldest_webhook().await? else {
                continue;
            };
            let webhook = self.clone();
            let message = serde_json::from_slice::<Value>(&message)?;
            let id = message["id"].as_str().unwrap_or("").to_owned();
            let Ok(outcome) = tokio::task::spawn_blocking(move || webhook.post(&message)).await
            else {
                continue;
            };
            match outcome {
                Ok(()) => tracing::info!(id, "the webhook took a message"),
                Err(Refusal::ForNow(why, asked))
                    if unix_ms().saturating_sub(queued_ms as u64) < GIVE_UP_MS =>
                {
                    pause = (2 * pause).max(asked).min(LONGEST_PAUSE);
                    tracing::warn!(
                        id,
                        "the webhook failed, and is tried again in {} s: {why}",
                        pause.as_secs()
                    );
                    continue;
                }
                Err(Refusal::ForNow(why, _) | Refusal::OfThisMessage(why)) => {
                    tracing::error!(id, "a message for the webhook is dropped: {why}")
                }
            }
            store.delete_webhook(number).await?;
            pause = PACE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn google_chat_is_sent_the_text_alone() {
        let body = |url: &str| {
            url.parse::<Webhook>()
                .unwrap()
                .body(&json!({"id": "1", "text": "t"}))
        };
        assert_eq!(
            ["https://chat.googleapis.com/v1", "http://localhost/x"].map(body),
            [r#"{"text":"t"}"#, r#"{"id":"1","text":"t"}"#]
        );
        assert!("hooks.example.org/secret".parse::<Webhook>().is_err());
    }
}
