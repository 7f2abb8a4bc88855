//! TCP sockets that keep to one network interface, and what the kernel counts of them.
#![allow(unsafe_code, reason = "the system boundary")]

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::netlink::u32_at;

/// Room for a partner's connections, beside strangers' that came before anyone accepted.
const BACKLOG: i32 = 1024;

// Where `tcp_info` of linux/tcp.h has its fields. The C libraries declare only its start.
const SND_MSS: usize = 16;
const TOTAL_RETRANS: usize = 100;
const BYTES_ACKED: usize = 120;
const SEGS_OUT: usize = 136;
const DATA_SEGS_OUT: usize = 156;
const DSACK_DUPS: usize = 216;
const TCP_INFO_BYTES: usize = 224;

/// Listens at `address` for connections that arrive through `interface`. It does not block.
pub fn listen(interface: &str, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_on(interface, address)?;
    // The closed connections of an earlier listener must not hold the port.
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Starts to connect through `interface`. The stream does not block, and can be written to once it
/// is connected or has failed.
pub fn start_connecting(interface: &str, from: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_on(interface, to)?;
    socket.bind(&SocketAddr::new(from, 0).into())?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

fn socket_on(interface: &str, address: SocketAddr) -> io::Result<Socket> {
    // The kernel would take an empty name for any interface, and cut a long one short.
    if interface.is_empty() || interface.len() >= libc::IFNAMSIZ || interface.contains('\0') {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Makes the closing of `stream` drop what it has not sent yet.
pub fn discard_on_close(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_linger(Some(Duration::ZERO))
}

/// Makes a read of `stream` sleep until it has that many bytes, its time is up, or the stream ends.
pub fn read_at_least(stream: &TcpStream, bytes: usize) -> io::Result<()> {
    let bytes = libc::c_int::try_from(bytes).unwrap_or(libc::c_int::MAX);
    // SAFETY: the pointer and the length are those of `bytes`, which outlives the call.
    let status = unsafe {
        libc::setsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            (&raw const bytes).cast(),
            size_of_val(&bytes) as libc::socklen_t,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// What the kernel has counted of one connection's sending.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sending {
    /// The payload of a full-size packet.
    pub segment_bytes: usize,
    /// The bytes that the other end has acknowledged.
    pub acknowledged_bytes: u64,
    /// The segments of data that were sent, repeats included.
    pub segments: u64,
    /// Those that were sent again, less those that the other end then said it had twice.
    pub lost_segments: u64,
}

/// Reads the counts of `stream`. It fails on kernels before 4.2.
pub fn sending(stream: &TcpStream) -> io::Result<Sending> {
    let mut info = [0_u8; TCP_INFO_BYTES];
    let mut length = TCP_INFO_BYTES as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `info`.
    let status = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut length,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    let filled = info.get(..length as usize).unwrap_or(&info);
    read_tcp_info(filled).ok_or_else(|| io::ErrorKind::Unsupported.into())
}

fn read_tcp_info(info: &[u8]) -> Option<Sending> {
    let segments = u32_at(info, DATA_SEGS_OUT).or(u32_at(info, SEGS_OUT))?;
    let needless = u32_at(info, DSACK_DUPS).unwrap_or(0);
    Some(Sending {
        segment_bytes: u32_at(info, SND_MSS)? as usize,
        acknowledged_bytes: u64::from_ne_bytes(*info.get(BYTES_ACKED..)?.first_chunk()?),
        segments: segments.into(),
        lost_segments: u32_at(info, TOTAL_RETRANS)?.saturating_sub(needless).into(),
    })
}

/// Sockets to wait for together.
#[derive(Default)]
pub struct Waiter(Vec<libc::pollfd>);

impl Waiter {
    /// Wakes when a connection can be accepted.
    pub fn for_connection(&mut self, listener: &TcpListener) {
        self.add(listener, libc::POLLIN);
    }

    /// Wakes when `stream` has data, or has ended.
    pub fn for_data(&mut self, stream: &TcpStream) {
        self.add(stream, libc::POLLIN);
    }

    /// Wakes when `stream` has connected, or has failed to.
    pub fn for_connecting(&mut self, stream: &TcpStream) {
        self.add(stream, libc::POLLOUT);
    }

    fn add(&mut self, socket: &impl AsRawFd, events: libc::c_short) {
        self.0.push(libc::pollfd {
            fd: socket.as_raw_fd(),
            events,
            revents: 0,
        });
    }

    /// Sleeps until one of them is ready, and for at most `limit`. It may wake for no reason.
    pub fn wait(mut self, limit: Duration) {
        let limit_ms = limit.as_millis().try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: the pointer and the length are those of one vector, which outlives the call.
        unsafe { libc::poll(self.0.as_mut_ptr(), self.0.len() as libc::nfds_t, limit_ms) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needless_retransmissions_are_no_losses() {
        let mut info = [0; TCP_INFO_BYTES];
        for (offset, count) in [
            (DATA_SEGS_OUT, 900_u32),
            (TOTAL_RETRANS, 30),
            (DSACK_DUPS, 12),
        ] {
            info[offset..offset + 4].copy_from_slice(&count.to_ne_bytes());
        }
        let sending = read_tcp_info(&info).unwrap();
        assert_eq!((sending.segments, sending.lost_segments), (900, 18));
        let of_older_kernel = read_tcp_info(&info[..DSACK_DUPS]).unwrap();
        assert_eq!(of_older_kernel.lost_segments, 30);
        assert!(read_tcp_info(&info[..BYTES_ACKED]).is_none());
    }
}
