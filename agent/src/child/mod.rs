//! What runs in the agent's children. Each is this program again, started with the name of its
//! role and a pipe to the agent.

pub mod health;
mod job_runner;
pub mod nvml;
pub mod nvml_raw;
mod probe;
mod worker;

use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use fleet_platform::pipe::PipeToParent;
pub(crate) use probe::{SETTLING, WATCH_INTERVAL};
use prost::Message;

/// Loads one device. The device's id follows, only so that `ps` shows it.
pub(crate) const WORKER: &str = "worker";
/// Describes the driver. With a card's index and PCI address, it describes that card and reads it
/// for a task.
pub(crate) const PROBE: &str = "probe";
/// Lists the cards that CUDA shows.
pub(crate) const VISIBLE_CARDS: &str = "visible-cards";
/// Reads the card whose index and PCI address follow, for the constant watch.
pub(crate) const WATCH_CARD: &str = "watch-card";
/// Runs a user's job for one trial.
pub(crate) const JOB_RUNNER: &str = "job-runner";

/// The largest message on a pipe.
pub(crate) const MAX_FRAME_BYTES: usize = 2 << 20;

/// Plays the role that the program's arguments name. It is `None` if they name none.
pub fn run_if_asked(arguments: &[String]) -> Option<ExitCode> {
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let outcome = match arguments[..] {
        [WORKER, _device] => Pipe::open().and_then(worker::run),
        [JOB_RUNNER] => Pipe::open().and_then(job_runner::run),
        [VISIBLE_CARDS] => Pipe::open().and_then(probe::list_visible_cards),
        [PROBE] => Pipe::open().and_then(probe::describe_driver),
        [PROBE, index, address] => probe_card(index, address, probe::Purpose::Task),
        [WATCH_CARD, index, address] => probe_card(index, address, probe::Purpose::Watch),
        _ => return None,
    };
    let Err(error) = outcome else {
        return Some(ExitCode::SUCCESS);
    };
    // Unlike `eprintln!`, this does not panic once the agent has closed the other end.
    let mut stderr = io::stderr();
    writeln!(stderr, "this command is for the agent's own use: {error}").ok();
    Some(ExitCode::FAILURE)
}

fn probe_card(index: &str, pci_address: &str, purpose: probe::Purpose) -> io::Result<()> {
    let pipe = Pipe::open()?;
    let index = index.parse().map_err(io::Error::other)?;
    probe::read_card(pipe, probe::Wanted { index, pci_address }, purpose)
}

/// A message as it goes through a pipe: its length as four big-endian bytes, and then its body.
pub(crate) fn frame(message: &impl Message) -> Vec<u8> {
    let body = message.encode_to_vec();
    let length = (body.len() as u32).to_be_bytes();
    [&length[..], &body[..]].concat()
}

/// Ends this child at once. An orderly exit would run the driver's handlers, which wait for the
/// card.
fn die() -> ! {
    fleet_platform::process::kill_self()
}

/// The child's end of its pipe, which carries whole messages.
struct Pipe(PipeToParent);

impl Pipe {
    fn open() -> io::Result<Self> {
        PipeToParent::open().map(Self)
    }

    fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.0.write_all(&frame(message))
    }

    fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        let mut body = vec![0; length.min(MAX_FRAME_BYTES)];
        self.0.read_exact(&mut body)?;
        Ok(M::decode(&body[..])?)
    }

    fn receive_within<M: Message + Default>(&mut self, deadline: Duration) -> io::Result<M> {
        self.0.set_read_timeout(deadline)?;
        self.receive()
    }

    /// Calls `action` on a thread of its own once the agent has closed the pipe. It is for a child
    /// that expects no more messages.
    fn when_closed(&self, action: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut pipe = self.try_clone()?;
        std::thread::Builder::new().spawn(move || {
            while pipe.receive::<()>().is_ok() {}
            action();
        })?;
        Ok(())
    }
}
