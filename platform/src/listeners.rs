//! The sockets that another process listens on, and connections to just those.
//!
//! An address here comes from the kernel's table of listeners, and never from the process's own
//! word. It is dialled only if it is this machine's, and a path only among the process's files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::processes::{self, path};

/// The most open files of one process, and the most rows of one table, that are looked at.
const MOST_ENTRIES: usize = 1 << 18;
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// The state of a listener in the table of TCP sockets, and its flags in that of Unix sockets.
const TCP_LISTENS: &str = "0A";
const UNIX_LISTENS: &str = "00010000";

/// The kernel's number for a socket.
pub type SocketId = u64;

/// A TCP socket that takes connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TcpListener {
    /// Where it is reached. That is loopback for one that listens on every address.
    pub address: SocketAddr,
    /// The account that opened it.
    pub user_id: u32,
    /// Its number, by which [`sockets_of`] lists it.
    pub id: SocketId,
}

/// The sockets that a process has open. Only its own account and root may list them.
pub fn sockets_of(process: u32) -> io::Result<BTreeSet<SocketId>> {
    let files = fs::read_dir(path(process, "fd"))?.take(MOST_ENTRIES);
    let sockets = files.flatten().filter_map(|file| {
        let target = fs::read_link(file.path()).ok()?;
        let number = target.to_str()?.strip_prefix("socket:[")?;
        number.strip_suffix(']')?.parse().ok()
    });
    Ok(sockets.collect())
}

/// Everything that listens on a TCP port, in the network that [`connect_tcp`] would dial in.
pub fn on_tcp_port(process: u32, port: u16) -> Vec<TcpListener> {
    let owner_of_network = if has_own_network(process) {
        process
    } else {
        std::process::id()
    };
    let tables = ["net/tcp", "net/tcp6"].into_iter();
    let rows = tables.flat_map(|table| rows(owner_of_network, table));
    let listeners = rows.filter_map(|row| parse_tcp_row(&row));
    listeners
        .filter(|listener| listener.address.port() == port)
        .collect()
}

/// Connects to a listener in a process's network namespace, which takes root if that is not ours.
pub fn connect_tcp(process: u32, listener: &TcpListener) -> io::Result<TcpStream> {
    let address = listener.address;
    if !has_own_network(process) {
        return connect_on_this_machine(address);
    }
    let namespace = File::open(path(process, "ns/net"))?;
    // A thread stays in the namespace that it has entered, so it must be one that then ends.
    let visitor = std::thread::Builder::new().spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        connect_on_this_machine(address)
    })?;
    visitor.join().map_err(|_| ErrorKind::Other)?
}

/// With `IP_FREEBIND`, anyone may listen on another machine's address. So this dials from the
/// address itself, which fails for another machine's before a packet is sent.
fn connect_on_this_machine(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(address.ip(), 0).into())?;
    socket.connect_timeout(&address.into(), CONNECT_DEADLINE)?;
    Ok(socket.into())
}

/// The paths of the Unix sockets that a process listens on, as it gave them.
pub fn unix_paths_of(process: u32) -> io::Result<Vec<String>> {
    let held = sockets_of(process)?;
    let listeners = rows(process, "net/unix").filter_map(|row| parse_unix_row(&row));
    let own = listeners.filter(|(id, _)| held.contains(id));
    Ok(own.map(|(_, path)| path).collect())
}

/// A connection to a Unix socket whose file belongs to a certain account.
pub struct OwnedConnection {
    stream: UnixStream,
    user_id: u32,
}

impl OwnedConnection {
    /// Connects to the socket at a path as `process` sees it, if that file is `user_id`'s.
    pub fn open(process: u32, socket_path: &str, user_id: u32) -> io::Result<Self> {
        let start = if socket_path.starts_with('/') {
            "root"
        } else {
            "cwd"
        };
        // The file is checked and dialled through one handle, so it cannot be swapped in between.
        let file = handle_within(&path(process, start), socket_path)?;
        let metadata = file.metadata()?;
        if !metadata.file_type().is_socket() || metadata.uid() != user_id {
            return Err(not_the_users());
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
        socket.connect(&SockAddr::unix(handle)?)?;
        Ok(Self {
            stream: socket.into(),
            user_id,
        })
    }

    /// The stream, if it is that account which listens too.
    pub fn into_stream(self) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
        let stream = tokio::net::UnixStream::from_std(self.stream)?;
        if stream.peer_cred()?.uid() != self.user_id {
            return Err(not_the_users());
        }
        Ok(stream)
    }
}

/// A handle to a file, found as if `root` were the root of all files.
///
/// A link among a container's folders would otherwise lead to the host's. Before Linux 5.6, and in
/// a sandbox that refuses the call, it still does.
fn handle_within(root: &Path, file: &str) -> io::Result<File> {
    let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let file = file.trim_start_matches('/');
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let handle = match rustix::fs::openat2(&root, file, flags, Mode::empty(), confined) {
        Err(Errno::NOSYS | Errno::PERM) => rustix::fs::openat(&root, file, flags, Mode::empty()),
        outcome => outcome,
    };
    Ok(handle?.into())
}

fn not_the_users() -> io::Error {
    let reason = "it is not a socket of the job's own user";
    io::Error::new(ErrorKind::PermissionDenied, reason)
}

fn has_own_network(process: u32) -> bool {
    matches!(processes::shares_network(process), Ok(false))
}

fn rows(process: u32, table: &str) -> impl Iterator<Item = String> + use<> {
    let file = File::open(path(process, table)).into_iter();
    let rows = file.flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    rows.take(MOST_ENTRIES)
        .map(|row| String::from_utf8_lossy(&row).into())
}

fn parse_tcp_row(row: &str) -> Option<TcpListener> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, _, TCP_LISTENS, _, _, _, user_id, _, id, ..] = fields[..] else {
        return None;
    };
    let (ip, port) = local.split_once(':')?;
    let ip = match parse_ip(ip)? {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    Some(TcpListener {
        address: SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?),
        user_id: user_id.parse().ok()?,
        id: id.parse().ok()?,
    })
}

/// The kernel prints an address as words of 32 bits, each in this machine's byte order.
fn parse_ip(hexadecimal: &str) -> Option<IpAddr> {
    let mut bytes = Vec::new();
    for word in hexadecimal.as_bytes().chunks(8) {
        let word = u32::from_str_radix(std::str::from_utf8(word).ok()?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => Some(v4.into()),
        Err(bytes) => Some(<[u8; 16]>::try_from(bytes).ok()?.into()),
    }
}

fn parse_unix_row(row: &str) -> Option<(SocketId, String)> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, _, _, UNIX_LISTENS, _, _, id, _, ..] = fields[..] else {
        return None;
    };
    // The path is the rest of the row, and may hold spaces.
    let (_, path) = row.split_once(&format!(" {id} "))?;
    Some((id.parse().ok()?, path.into()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    fn own_user() -> u32 {
        rustix::process::geteuid().as_raw()
    }

    #[test]
    fn a_tcp_listener_is_found_with_its_owner_and_can_be_dialled() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let process = std::process::id();
        let listeners = on_tcp_port(process, address.port());
        let held = sockets_of(process).unwrap();
        let mut own = listeners.iter().filter(|found| held.contains(&found.id));
        let listener = own.find(|found| found.address == address).unwrap();
        assert_eq!(listener.user_id, own_user());
        let stream = connect_tcp(process, listener).unwrap();
        assert_eq!(server.accept().unwrap().1, stream.local_addr().unwrap());
    }

    #[test]
    fn a_listener_is_dialled_from_its_own_address() {
        // Left to itself, the kernel would dial this from 127.0.0.1.
        let server = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
        let address = server.local_addr().unwrap();
        let stream = connect_on_this_machine(address).unwrap();
        assert_eq!(stream.local_addr().unwrap().ip(), address.ip());
    }

    #[test]
    fn a_link_among_a_containers_folders_does_not_lead_out_of_it() {
        let container = tempfile::tempdir().unwrap();
        let host = tempfile::tempdir().unwrap();
        let root = container.path();
        fs::write(root.join("own"), "").unwrap();
        fs::write(host.path().join("other"), "").unwrap();
        std::os::unix::fs::symlink(host.path(), root.join("link")).unwrap();
        assert!(handle_within(root, "/own").is_ok());

        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let probe = rustix::fs::openat2(
            rustix::fs::CWD,
            root,
            flags,
            Mode::empty(),
            ResolveFlags::empty(),
        );
        let kernel_can_confine = probe.is_ok();
        if kernel_can_confine {
            let error = handle_within(root, "/link/other").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotFound);
        }
    }

    #[test]
    fn a_listener_on_every_address_is_reached_on_loopback_and_a_connection_is_none() {
        let row = |ip: &str, state: &str| {
            parse_tcp_row(&format!("0: {ip}:6D7C 0:0 {state} 0:0 0:0 0 1000 0 77 1"))
        };
        let address = |ip: &str| row(ip, "0A").unwrap().address.to_string();
        assert_eq!(address("00000000"), "127.0.0.1:28028");
        assert_eq!(address(&"0".repeat(32)), "[::1]:28028");
        assert_eq!(row("00000000", "01"), None);
        assert_eq!(row("000000000000é", "0A"), None);
    }

    #[test]
    fn a_unix_socket_is_dialled_only_if_it_is_itself_the_users() {
        let folder = tempfile::tempdir().unwrap();
        let [socket, link, plain] = ["a socket", "link", "plain"]
            .map(|name| folder.path().join(name).to_str().unwrap().to_owned());
        let _server = UnixListener::bind(&socket).unwrap();
        std::os::unix::fs::symlink(&socket, &link).unwrap();
        fs::write(&plain, "").unwrap();
        let process = std::process::id();
        assert!(unix_paths_of(process).unwrap().contains(&socket));

        let refusal = |path: &str, user_id| {
            let error = OwnedConnection::open(process, path, user_id).err();
            error.map(|error| error.kind())
        };
        let denied = Some(ErrorKind::PermissionDenied);
        assert_eq!(refusal(&socket, own_user()), None);
        assert_eq!(refusal(&socket, own_user() + 1), denied);
        assert_eq!(refusal(&link, own_user()), denied);
        assert_eq!(refusal(&plain, own_user()), denied);
    }
}
