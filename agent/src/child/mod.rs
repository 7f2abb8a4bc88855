//! What runs in the agent's children. Each is this binary again, with a socket to the agent as its stdin.

pub mod health;
mod keeper;
pub mod nvml;
pub mod nvml_raw;
mod probe;
mod worker;

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use prost::Message;
use rustix::process::{Signal, getpid, kill_process};

pub(crate) use probe::{SETTLING, STANDING_INTERVAL};

pub(crate) const WORKER: &str = "worker";
pub(crate) const PROBE: &str = "probe";
pub(crate) const VISIBLE: &str = "visible-cards";
pub(crate) const WATCH: &str = "watch-card";
pub(crate) const KEEPER: &str = "keep-job";
pub(crate) const MAX_FRAME_BYTES: usize = 2 << 20;

/// Plays the role that the arguments name, if they name one.
pub fn run_if_asked(arguments: &[String]) -> Option<ExitCode> {
    let outcome = match arguments {
        [role, _device] if role == WORKER => Pipe::open().and_then(worker::run),
        [role] if role == VISIBLE => Pipe::open().and_then(probe::visible),
        [role] if role == KEEPER => Pipe::open().and_then(keeper::run),
        [role] if role == PROBE => Pipe::open().and_then(probe::driver),
        [role, index] if role == PROBE || role == WATCH => Pipe::open().and_then(|pipe| {
            probe::card(
                pipe,
                index.parse().map_err(io::Error::other)?,
                role == WATCH,
            )
        }),
        _ => return None,
    };
    Some(outcome.map_or_else(
        |error| {
            writeln!(
                io::stderr(),
                "this command is for the agent's own use: {error}"
            )
            .ok();
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

/// An orderly exit would run the driver's handlers, which wait for the card.
fn die() -> ! {
    kill_process(getpid(), Signal::KILL).ok();
    std::process::abort()
}

/// Messages with a four-byte length in front. Not on stdout, where libraries print.
struct Pipe(UnixStream);

impl Pipe {
    fn open() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr().map(|_| Self(socket))
    }

    fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    fn send(&mut self, message: &impl Message) -> io::Result<()> {
        let body = message.encode_to_vec();
        self.0
            .write_all(&[&(body.len() as u32).to_be_bytes(), &body[..]].concat())
    }

    fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let mut body = vec![0; (u32::from_be_bytes(length) as usize).min(MAX_FRAME_BYTES)];
        self.0.read_exact(&mut body)?;
        Ok(M::decode(&body[..])?)
    }
}
