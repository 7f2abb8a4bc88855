//! The read-only pages and `/metrics`. On loopback they are open. Anywhere else they have TLS, and need a viewer.

mod routes;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use fleet_proto::Role;
use fleet_rpc::tls::{SERVER_NAME, provider};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::access::Authority;
use crate::services::Services;
use crate::{Coordinator, Error};

/// More wait in the socket's queue. Each connection carries one request, so a browser holds none for long.
const MOST_CONNECTIONS: usize = 64;
const TO_ASK: Duration = Duration::from_secs(10);
const TO_ANSWER: Duration = Duration::from_secs(300);
const MOST_HEADER_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub struct WebSettings {
    /// HOST:PORT.
    pub listen: String,
    pub host_name: String,
    /// A key and its certificates as PEM, in place of one that the fleet's CA signs.
    pub identity: Option<String>,
}

pub struct Web {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    pub url: String,
}

#[derive(Clone)]
enum Visitor {
    OnLoopback,
    Remote(Option<CertificateDer<'static>>),
}

fn acceptor(
    authority: &Authority,
    identity: &str,
) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let provider = Arc::new(provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(
        authority.certificate.as_bytes(),
    )?)?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .allow_unauthenticated();
    let chain = CertificateDer::pem_slice_iter(identity.as_bytes()).collect::<Result<_, _>>()?;
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients.build()?)
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(identity.as_bytes())?)?;
    Ok(Arc::new(config).into())
}

fn host_of(authority: &str) -> &str {
    let host = authority
        .rsplit_once(':')
        .filter(|_| !authority.ends_with(']'))
        .map_or(authority, |it| it.0);
    host.trim_matches(['[', ']'])
}

fn admit(
    services: &Services,
    visitor: &Visitor,
    request: &Request<Incoming>,
) -> Result<(), Status> {
    let said = |name| {
        request
            .headers()
            .get(name)
            .and_then(|it| it.to_str().ok())
            .unwrap_or("")
    };
    let Visitor::Remote(certificate) = visitor else {
        // Otherwise any site that the operator visits could point its own name here, and read the pages.
        let host = host_of(said(header::HOST));
        let is_own = host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        return is_own.then_some(()).ok_or(Status::permission_denied(
            "on loopback, ask for localhost or 127.0.0.1",
        ));
    };
    let token = match said(header::AUTHORIZATION).split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Some(token.to_owned()),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = BASE64_STANDARD
                .decode(pair.trim())
                .ok()
                .and_then(|bytes| String::from_utf8(bytes).ok());
            pair.and_then(|pair| Some(pair.split_once(':')?.1.to_owned()))
        }
        _ => None,
    };
    let is_viewer = services
        .access
        .holder_of(certificate.as_ref())
        .and_then(|it| it.with_role(Role::Viewer))
        .is_ok()
        || token.is_some_and(|token| services.access.is_viewers_token(&token));
    let way_out = "give a token from `fleetctl token --role viewer --name YOU` as the password";
    is_viewer
        .then_some(())
        .ok_or(Status::unauthenticated(way_out))
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    services: Services,
    visitor: Visitor,
) {
    let answer = |request: Request<Incoming>| {
        let (services, admitted) = (services.clone(), admit(&services, &visitor, &request));
        async move {
            Ok::<_, Infallible>(routes::answer(&services, &request.into_parts().0, admitted).await)
        }
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(TO_ASK)
        .keep_alive(false)
        .max_buf_size(MOST_HEADER_BYTES);
    timeout(
        TO_ANSWER,
        http.serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer)),
    )
    .await
    .ok();
}

impl Web {
    pub async fn bind(settings: &WebSettings, coordinator: &Coordinator) -> Result<Self, Error> {
        let WebSettings {
            listen,
            host_name,
            identity,
        } = settings;
        let unusable =
            |error| Error::Web(format!("{listen}: {error}. Give --web a free HOST:PORT"));
        let listener = TcpListener::bind(listen).await.map_err(unusable)?;
        let address: SocketAddr = listener.local_addr().map_err(unusable)?;
        if address.ip().is_loopback() && identity.is_none() {
            return Ok(Self {
                listener,
                tls: None,
                url: format!("http://{address}"),
            });
        }
        let authority = coordinator.access.authority.as_ref().ok_or_else(|| {
            Error::Web("off loopback they need viewers' tokens, and so a --listen with TLS. Or use --web 127.0.0.1:PORT".into())
        })?;
        let names = [
            host_name,
            host_name.split('.').next().unwrap_or(""),
            host_of(listen),
            "localhost",
            SERVER_NAME,
        ];
        let names = names
            .into_iter()
            .filter(|name| !name.is_empty() && name.is_ascii())
            .map(Into::into)
            .collect();
        let identity = identity
            .clone()
            .map_or_else(|| authority.web_identity(names), Ok)?;
        let tls = acceptor(authority, &identity)
            .map_err(|error| Error::Web(format!("--web-cert and --web-key: {error}")))?;
        let place = if address.ip().is_unspecified() {
            format!("{host_name}:{}", address.port())
        } else {
            address.to_string()
        };
        Ok(Self {
            listener,
            tls: Some(tls),
            url: format!("https://{place}"),
        })
    }

    pub(crate) async fn serve(
        self,
        services: Services,
        stop: CancellationToken,
    ) -> Result<(), Error> {
        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                () = stop.cancelled() => return Ok(()),
                Some(_) = connections.join_next() => continue,
                accepted = self.listener.accept(), if connections.len() < MOST_CONNECTIONS => accepted,
            };
            let (Ok((stream, _)), services, tls) = (accepted, services.clone(), self.tls.clone())
            else {
                // It may have run out of files, which passes.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            connections.spawn(async move {
                let Some(tls) = tls else {
                    return converse(stream, services, Visitor::OnLoopback).await;
                };
                let Ok(Ok(stream)) = timeout(TO_ASK, tls.accept(stream)).await else {
                    return;
                };
                let certificate = stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .and_then(|chain| chain.first().cloned());
                converse(stream, services, Visitor::Remote(certificate)).await;
            });
        }
    }
}
