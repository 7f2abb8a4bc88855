//! A socket that the coordinator listens on.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fleet_rpc::Address;
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Router, TcpIncoming};

use crate::Error;

/// A whole fleet may dial at once.
const BACKLOG: u32 = 4096;
/// HTTP/2's pings begin only once a peer has spoken, so the kernel has to notice one that died before that.
const SILENCE_BEFORE_PROBES: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

pub struct Listener {
    socket: Socket,
    /// With the port that the system chose, if it was asked to.
    pub address: Address,
    /// The one node whose agent is at the other end, and whose rights alone a caller has.
    pub only_for: Option<String>,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// With no file left to open, `accept` fails at once, and tonic would try again without a pause or a word.
fn patient<T>(incoming: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = io::Result<T>> {
    let mut warned_at = None::<Instant>;
    incoming.then(move |accepted| {
        let trouble = accepted.as_ref().err().filter(|error| error.kind() != ErrorKind::ConnectionAborted);
        if let Some(error) = trouble.filter(|_| warned_at.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS)) {
            tracing::warn!("new connections have to wait: {error}. Each node is an open file, so raise LimitNOFILE or `ulimit -Hn`");
            warned_at = Some(Instant::now());
        }
        let must_pause = trouble.is_some();
        async move {
            if must_pause {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            accepted
        }
    })
}

impl Listener {
    pub async fn bind(address: &Address) -> Result<Self, Error> {
        let bound = match address {
            Address::Tls(authority) => Self::bind_tcp(authority, Address::Tls).await,
            Address::Plain(authority) => Self::bind_tcp(authority, Address::Plain).await,
            Address::Unix(path) => Self::bind_unix(path).map(|socket| Self {
                socket,
                address: address.clone(),
                only_for: None,
            }),
        };
        bound.map_err(|error| {
            let reason = match error.kind() {
                ErrorKind::AddrInUse => {
                    "it is in use. Stop whatever holds it, or choose another with --listen".into()
                }
                _ => error.to_string(),
            };
            Error::Listen {
                address: address.clone(),
                reason,
            }
        })
    }

    async fn bind_tcp(authority: &str, kind: fn(String) -> Address) -> io::Result<Self> {
        let mut outcome = Err(io::Error::other("its name has no address"));
        for address in tokio::net::lookup_host(authority).await? {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()
            } else {
                TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(true)?;
            outcome =
                outcome.or_else(|_| socket.bind(address).and_then(|()| socket.listen(BACKLOG)));
        }
        let listener = outcome?;
        Ok(Self {
            address: kind(listener.local_addr()?.to_string()),
            socket: Socket::Tcp(listener),
            only_for: None,
        })
    }

    fn bind_unix(path: &Path) -> io::Result<Socket> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
        let unanswered = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(unanswered) {
            fs::remove_file(path)?;
        }
        // No one can connect before it listens, and by then it is private.
        let socket = UnixSocket::new_stream()?;
        let file = socket.bind(path).map(|()| SocketFile(path.into()))?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(Socket::Unix(socket.listen(BACKLOG)?, file))
    }

    pub(crate) async fn serve(
        self,
        router: Router,
        shutdown: CancellationToken,
    ) -> Result<(), Error> {
        let stop = shutdown.cancelled();
        Ok(match self.socket {
            Socket::Tcp(listener) => {
                let incoming = TcpIncoming::from(listener)
                    .with_nodelay(Some(true))
                    .with_keepalive(Some(SILENCE_BEFORE_PROBES));
                router
                    .serve_with_incoming_shutdown(patient(incoming), stop)
                    .await
            }
            Socket::Unix(listener, _file) => {
                router
                    .serve_with_incoming_shutdown(patient(UnixListenerStream::new(listener)), stop)
                    .await
            }
        }?)
    }
}
