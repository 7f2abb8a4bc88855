//! A socket that the coordinator listens on.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fleet_rpc::Address;
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Router, TcpIncoming};

use crate::Error;

/// How many connections may wait to be accepted. A whole fleet may dial at once.
const BACKLOG: u32 = 4096;
/// HTTP/2's pings begin only once a peer has spoken, so TCP's keepalive has to notice a peer that
/// died before that.
const SILENCE_BEFORE_PROBES: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

/// A bound TCP or Unix socket, which is not being served yet.
pub struct Listener {
    socket: Socket,
    /// Where it listens. For port 0, this has the port that the system chose.
    pub address: Address,
    /// Set for a tunnel to one node. Every caller then has the rights of that node's agent.
    pub only_for: Option<String>,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// The file of a Unix socket, which is deleted when this is dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

impl Listener {
    /// Starts to listen. A Unix socket can be opened by this account alone.
    pub async fn bind(address: &Address) -> Result<Self, Error> {
        Self::try_bind(address)
            .await
            .map_err(|error| Error::Listen {
                address: address.clone(),
                reason: match error.kind() {
                    ErrorKind::AddrInUse => {
                        "it is in use. Stop whatever holds it, or choose another with --listen"
                            .into()
                    }
                    _ => error.to_string(),
                },
            })
    }

    async fn try_bind(address: &Address) -> io::Result<Self> {
        let (socket, address) = match address {
            Address::Tls(host_and_port) => {
                let listener = bind_tcp(host_and_port).await?;
                let bound = listener.local_addr()?.to_string();
                (Socket::Tcp(listener), Address::Tls(bound))
            }
            Address::Plain(host_and_port) => {
                let listener = bind_tcp(host_and_port).await?;
                let bound = listener.local_addr()?.to_string();
                (Socket::Tcp(listener), Address::Plain(bound))
            }
            Address::Unix(path) => (bind_unix(path)?, address.clone()),
        };
        Ok(Self {
            socket,
            address,
            only_for: None,
        })
    }

    /// Serves the gRPC services on it until `shutdown` is cancelled.
    pub(crate) async fn serve(
        self,
        router: Router,
        shutdown: CancellationToken,
    ) -> Result<(), Error> {
        let stop = shutdown.cancelled();
        match self.socket {
            Socket::Tcp(listener) => {
                let incoming = TcpIncoming::from(listener)
                    .with_nodelay(Some(true))
                    .with_keepalive(Some(SILENCE_BEFORE_PROBES));
                let incoming = pausing_after_failures(incoming);
                router.serve_with_incoming_shutdown(incoming, stop).await?;
            }
            Socket::Unix(listener, _file) => {
                let incoming = pausing_after_failures(UnixListenerStream::new(listener));
                router.serve_with_incoming_shutdown(incoming, stop).await?;
            }
        }
        Ok(())
    }
}

/// Listens on the first of the host's addresses that can be bound.
async fn bind_tcp(host_and_port: &str) -> io::Result<TcpListener> {
    let mut last_error = io::Error::other("its name has no address");
    for address in tokio::net::lookup_host(host_and_port).await? {
        match listen_on(address) {
            Ok(listener) => return Ok(listener),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn bind_unix(path: &Path) -> io::Result<Socket> {
    if is_abandoned_socket(path) {
        fs::remove_file(path)?;
    }
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    let file = SocketFile(path.into());
    // No one can connect before it listens, and by then it is private.
    fleet_platform::restrict_to_owner(path)?;
    Ok(Socket::Unix(socket.listen(BACKLOG)?, file))
}

/// Whether a coordinator that was killed has left its socket's file there.
fn is_abandoned_socket(path: &Path) -> bool {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let is_refusal = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refusal)
}

/// With no file descriptor left, `accept` fails at once. tonic would then try again without a
/// pause, and log nothing.
fn pausing_after_failures<T>(
    incoming: impl Stream<Item = io::Result<T>>,
) -> impl Stream<Item = io::Result<T>> {
    let mut warned_at: Option<Instant> = None;
    incoming.then(move |accepted| {
        let mut must_pause = false;
        // A peer that gave up while it waited is no trouble of ours.
        if let Err(error) = &accepted
            && error.kind() != ErrorKind::ConnectionAborted
        {
            must_pause = true;
            if warned_at.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS) {
                warned_at = Some(Instant::now());
                tracing::warn!(
                    "new connections have to wait: {error}. Each node is an open file, so raise \
                     LimitNOFILE or `ulimit -Hn`"
                );
            }
        }
        async move {
            if must_pause {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            accepted
        }
    })
}
