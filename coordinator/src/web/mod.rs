//! The server of the read-only pages and of `/metrics`.
//!
//! On loopback they are open to anyone. Anywhere else they have TLS, and need a viewer's token or
//! certificate. This file accepts connections, `connections` limits them, and `routes` answers each
//! request.

mod connections;
mod reply;
mod routes;
mod tls;
mod visitor;

use std::convert::Infallible;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use self::connections::{Connections, Place};
use self::visitor::Visitor;
use crate::services::Services;
use crate::{Coordinator, Error};

const MOST_HEADER_BYTES: usize = 32 << 10;
/// How long a client has for the TLS handshake, and again for sending its request's headers.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a whole exchange may take, the client's reading of the answer included.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(300);
/// Accepting fails while the process has run out of files, so it is tried again after this pause.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Where and how the pages are served.
#[derive(Clone)]
pub struct WebSettings {
    /// The address to listen on, as HOST:PORT.
    pub listen: String,
    /// This machine's name, for the URL and for the server's certificate.
    pub host_name: String,
    /// A key and its certificates as PEM, in place of a certificate that the fleet's CA signs.
    pub identity: Option<String>,
}

/// A socket that is ready to serve the pages.
pub struct Web {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    /// Where a browser finds the pages.
    pub url: String,
}

impl Web {
    /// Opens the socket. It has TLS unless it is on loopback and no certificate was given.
    pub async fn bind(settings: &WebSettings, coordinator: &Coordinator) -> Result<Self, Error> {
        let listen = &settings.listen;
        let unusable =
            |error| Error::Web(format!("{listen}: {error}. Give --web a free HOST:PORT"));
        let listener = TcpListener::bind(listen).await.map_err(unusable)?;
        let address = listener.local_addr().map_err(unusable)?;
        if address.ip().is_loopback() && settings.identity.is_none() {
            let url = format!("http://{address}");
            return Ok(Self {
                listener,
                tls: None,
                url,
            });
        }

        let Some(authority) = &coordinator.access.authority else {
            return Err(Error::Web(
                "over the network they need viewers' tokens, which only a coordinator with TLS \
                 gives out. Give --listen a HOST:PORT, or use --web 127.0.0.1:PORT"
                    .into(),
            ));
        };
        let tls = Some(tls::acceptor(settings, authority)?);
        let url = if address.ip().is_unspecified() {
            format!("https://{}:{}", settings.host_name, address.port())
        } else {
            format!("https://{address}")
        };
        Ok(Self { listener, tls, url })
    }

    /// Serves the pages until `stop` is cancelled, and then drops the open connections.
    pub(crate) async fn serve(
        self,
        services: Services,
        stop: CancellationToken,
    ) -> Result<(), Error> {
        let mut connections = Connections::default();
        loop {
            let accepting = async {
                connections.make_room().await;
                self.listener.accept().await
            };
            let Some(accepted) = stop.run_until_cancelled(accepting).await else {
                return Ok(());
            };
            let Ok((stream, _peer)) = accepted else {
                tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                continue;
            };
            let tls = self.tls.clone();
            let services = services.clone();
            connections.spawn(|place| serve_connection(stream, tls, services, place));
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    services: Services,
    place: Place,
) {
    let Some(tls) = tls else {
        return serve_http(stream, &services, &Visitor::OnLoopback, &place).await;
    };
    let Ok(Ok(stream)) = timeout(REQUEST_TIMEOUT, tls.accept(stream)).await else {
        return;
    };
    let (_socket, session) = stream.get_ref();
    let certificate = session.peer_certificates().and_then(|chain| chain.first());
    let visitor = Visitor::Remote(certificate.cloned());
    serve_http(stream, &services, &visitor, &place).await;
}

/// Answers the one request of a connection.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    services: &Services,
    visitor: &Visitor,
    place: &Place,
) {
    let service = service_fn(|request: hyper::Request<Incoming>| async move {
        let (request, _body) = request.into_parts();
        Ok::<_, Infallible>(routes::answer(services, visitor, place, &request).await)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .keep_alive(false)
        .max_buf_size(MOST_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that is too slow or goes away harms no one else, so it is not reported.
    timeout(CONNECTION_TIMEOUT, connection).await.ok();
}
