//! Where a coordinator listens.

use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

const DEFAULT_PORT: u16 = 7411;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
}

impl Address {
    /// Both ends ping this often, and drop a peer that does not answer within the timeout.
    pub const PING_INTERVAL: Duration = Duration::from_secs(5);
    pub const PING_TIMEOUT: Duration = Duration::from_secs(15);

    pub async fn connect(&self) -> Result<Channel, tonic::transport::Error> {
        let uri = match self {
            Self::Unix(path) => format!("unix:{}", path.display()),
            Self::Tcp(authority) => format!("http://{authority}"),
        };
        Endpoint::from_shared(uri)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(Self::PING_INTERVAL)
            .keep_alive_timeout(Self::PING_TIMEOUT)
            .connect()
            .await
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || "write HOST:PORT or unix:PATH".to_owned();
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return if path.is_empty() { Err(wrong()) } else { Ok(Self::Unix(path.into())) };
        }
        if text.starts_with("https://") {
            return Err(format!("this version has no TLS: {}", wrong()));
        }
        let authority = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
        let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => (host, port.parse::<u16>().map_err(|_| wrong())?),
            None => (authority, DEFAULT_PORT),
        };
        let ipv6 = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let valid = match ipv6 {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        };
        if valid { Ok(Self::Tcp(format!("{host}:{port}"))) } else { Err(wrong()) }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
            Self::Tcp(authority) => out.write_str(authority),
        }
    }
}

/// The innermost message: tonic's outer ones say only "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_usual_spellings() {
        for (text, meant) in [
            ("head:9", "head:9"),
            ("head", "head:7411"),
            ("http://head:9/", "head:9"),
            ("[::1]", "[::1]:7411"),
            ("[::1]:9", "[::1]:9"),
            ("unix:///run/f.sock", "unix:/run/f.sock"),
            ("unix:f.sock", "unix:f.sock"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meant);
        }
        for text in ["", ":9", "head:port", "head:99999", "unix:", "https://head", "::1", "a b:9"] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
