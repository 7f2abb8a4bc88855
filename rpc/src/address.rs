//! Where a coordinator listens.

use std::collections::HashSet;
use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

use crate::tls::Tls;

const DEFAULT_PORT: u16 = 7411;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a text is not an address.
#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    /// It has none of the forms.
    #[error("write HOST:PORT or unix:PATH")]
    Malformed,
    /// A list has addresses with TLS and without.
    #[error("all addresses must be of one kind")]
    Mixed,
}

/// Why no connection was made.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The address needs TLS, and the caller has neither credentials nor a pin.
    #[error("there is no certificate for it")]
    NoCertificate,
    /// The network or the handshake failed.
    #[error("{}", root_cause(.0))]
    Transport(tonic::transport::Error),
}

/// One place where a coordinator listens.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    /// A Unix socket, written `unix:PATH`.
    Unix(PathBuf),
    /// `HOST:PORT`, with mutual TLS.
    Tls(String),
    /// The same with none, written `http://HOST:PORT`.
    Plain(String),
}

/// A coordinator and those that stand by for it, between commas. Only the active one listens.
#[derive(Clone, Debug, PartialEq)]
pub struct Addresses(pub Vec<Address>);

impl Address {
    /// Both ends ping a connection that has been idle this long.
    pub const PING_INTERVAL: Duration = Duration::from_secs(15);
    /// A peer that does not answer a ping in this time is dropped.
    pub const PING_TIMEOUT: Duration = Duration::from_secs(20);

    /// Opens a connection. `tls` is needed for an address with TLS, and not used for any other.
    pub async fn connect(&self, tls: Option<&Tls>) -> Result<Channel, ConnectError> {
        let endpoint = match self {
            Self::Unix(_) | Self::Plain(_) => Endpoint::from_shared(self.to_string()),
            Self::Tls(authority) => {
                let tls = tls.ok_or(ConnectError::NoCertificate)?;
                Endpoint::from_shared(format!("https://{authority}"))
                    .and_then(|endpoint| tls.secure(endpoint, CONNECT_TIMEOUT))
            }
        };
        let endpoint = endpoint
            .map_err(ConnectError::Transport)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(Self::PING_INTERVAL)
            .keep_alive_timeout(Self::PING_TIMEOUT);
        endpoint.connect().await.map_err(ConnectError::Transport)
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return if path.is_empty() {
                Err(AddressError::Malformed)
            } else {
                Ok(Self::Unix(path.into()))
            };
        }
        let (kind, authority): (fn(String) -> Self, _) = match text.strip_prefix("http://") {
            Some(rest) => (Self::Plain, rest),
            None => (Self::Tls, text.strip_prefix("https://").unwrap_or(text)),
        };
        let authority = authority.trim_end_matches('/');
        let (host, port) = match authority.rsplit_once(':') {
            // The colons of a bare IPv6 address are inside its brackets.
            Some((host, port)) if !authority.ends_with(']') => (
                host,
                port.parse::<u16>().map_err(|_| AddressError::Malformed)?,
            ),
            _ => (authority, DEFAULT_PORT),
        };
        let ipv6 = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        let valid = match ipv6 {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => {
                !host.is_empty()
                    && host
                        .chars()
                        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            }
        };
        if valid {
            Ok(kind(format!("{host}:{port}")))
        } else {
            Err(AddressError::Malformed)
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
            Self::Tls(authority) => out.write_str(authority),
            Self::Plain(authority) => write!(out, "http://{authority}"),
        }
    }
}

impl From<Address> for Addresses {
    fn from(address: Address) -> Self {
        Self(vec![address])
    }
}

impl FromStr for Addresses {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let parts = if text.starts_with("unix:") {
            vec![text]
        } else {
            text.split(',').map(str::trim).collect()
        };
        let all = parts
            .into_iter()
            .map(str::parse)
            .collect::<Result<Vec<Address>, _>>()?;
        let kinds: HashSet<_> = all.iter().map(std::mem::discriminant).collect();
        if kinds.len() > 1 {
            return Err(AddressError::Mixed);
        }
        Ok(Self(all))
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(
            &self
                .0
                .iter()
                .map(Address::to_string)
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}

/// The innermost message: tonic's outer ones say only "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_usual_spellings() {
        for (text, meant) in [
            ("head:9", "head:9"),
            ("head", "head:7411"),
            ("http://head:9/", "http://head:9"),
            ("https://a, b:9", "a:7411,b:9"),
            ("[::1]", "[::1]:7411"),
            ("[::1]:9", "[::1]:9"),
            ("unix:///run/f.sock", "unix:/run/f.sock"),
            ("unix:f.sock", "unix:f.sock"),
        ] {
            assert_eq!(text.parse::<Addresses>().unwrap().to_string(), meant);
        }
        for text in [
            "",
            ":9",
            "head:port",
            "head:99999",
            "unix:",
            "a,http://b",
            "::1",
            "a b:9",
        ] {
            assert!(text.parse::<Addresses>().is_err(), "{text:?}");
        }
    }

    #[tokio::test]
    #[ignore = "slow"]
    async fn a_frozen_coordinator_is_given_up() {
        let frozen = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let tls = Tls {
            pin: crate::tls::Pin::of(b""),
            identity: None,
        };
        let address = Address::Tls(frozen.local_addr().unwrap().to_string());
        let outcome = tokio::time::timeout(6 * CONNECT_TIMEOUT, address.connect(Some(&tls))).await;
        assert!(
            outcome
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("timeout")
        );
    }
}
