//! Decides who may read the pages.

use std::net::IpAddr;

use base64::prelude::*;
use fleet_proto::Role;
use hyper::header::{self, HeaderMap, HeaderName};
use rustls::pki_types::CertificateDer;
use tonic::Status;

use crate::access::Access;

/// Who is at the other end of a connection.
pub(super) enum Visitor {
    /// Someone on this machine, over plain HTTP, who needs no credential.
    OnLoopback,
    /// Anyone over TLS, with the client certificate that they showed, if any.
    Remote(Option<CertificateDer<'static>>),
}

impl Visitor {
    /// Checks that this visitor may make a request with these headers.
    pub fn admit(&self, access: &Access, headers: &HeaderMap) -> Result<(), Status> {
        match self {
            Self::OnLoopback if asks_for_loopback(headers) => Ok(()),
            Self::OnLoopback => Err(Status::permission_denied(
                "these pages answer only to localhost or 127.0.0.1: put one of those in the URL",
            )),
            Self::Remote(certificate) if is_viewer(access, certificate.as_ref(), headers) => Ok(()),
            Self::Remote(_) => Err(Status::unauthenticated(
                "give a token from `fleetctl token --role viewer --name YOU` as the password",
            )),
        }
    }
}

/// A header's value, which is empty if it is missing or is not text.
pub(super) fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    let text = headers.get(name).and_then(|value| value.to_str().ok());
    text.unwrap_or_default()
}

/// The host of `HOST` or `HOST:PORT`, without the brackets of an IPv6 address.
pub(super) fn host_of(address: &str) -> &str {
    let host = match address.rsplit_once(':') {
        Some((host, _port)) if !address.ends_with(']') => host,
        _ => address,
    };
    host.trim_matches(['[', ']'])
}

/// Without this check, any site that the operator visits could point its own name at 127.0.0.1
/// and read the pages through the operator's browser.
fn asks_for_loopback(headers: &HeaderMap) -> bool {
    let host = host_of(header_text(headers, header::HOST));
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn is_viewer(
    access: &Access,
    certificate: Option<&CertificateDer<'static>>,
    headers: &HeaderMap,
) -> bool {
    let holder = access.holder_of(certificate);
    if holder
        .and_then(|holder| holder.with_role(Role::Viewer))
        .is_ok()
    {
        return true;
    }
    token_in(headers).is_some_and(|token| access.is_viewers_token(&token))
}

/// A token comes as a bearer token, or as the password of basic authentication.
fn token_in(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = header_text(headers, header::AUTHORIZATION).split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.to_owned());
    }
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let decoded = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
    let (_user, password) = decoded.split_once(':')?;
    Some(password.to_owned())
}
