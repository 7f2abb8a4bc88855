//! A cable between two guests, which passes each Ethernet frame through this process.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

/// The places in a frame of its type, of an IPv4 packet's protocol, and of a UDP packet's port.
const ETHER_TYPE_AT: usize = 12;
const PROTOCOL_AT: usize = 23;
const PORT_AT: usize = 36;
const IPV4: [u8; 2] = [0x08, 0x00];
const UDP: u8 = 17;
const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
/// A longer frame of RoCE carries bulk data, and this place is past its headers.
const SMALL_FRAME_BYTES: usize = 512;
/// The polynomial of CRC-32, lowest bit first. XORed into a packet, it leaves RoCE's checksum right,
/// as when data is damaged inside an adapter. Any other change would only show as a lost packet.
const UNSEEN_DAMAGE: [u8; 5] = [0x41, 0x06, 0x71, 0xdb, 0x01];
const DAMAGE_ONE_IN: u64 = 200;

/// What is wrong with the cable.
#[derive(Clone, Copy, Default)]
pub(super) enum Fault {
    #[default]
    None,
    /// It changes the data of some packets.
    Corrupts,
    /// It carries nothing, though both ports keep their links.
    Cut,
    /// It does the same from this frame of bulk data on.
    CutAfter(u64),
    /// It drops RoCE, and passes all else.
    Firewall,
    /// It drops large frames.
    SmallMtu,
}

#[derive(Default)]
struct State {
    fault: Fault,
    bulk_frames: u64,
}

impl State {
    /// Whether the frame arrives. It may have been changed.
    fn passes(&mut self, frame: &mut [u8]) -> bool {
        let is_roce = frame.get(ETHER_TYPE_AT..ETHER_TYPE_AT + 2) == Some(&IPV4)
            && frame.get(PROTOCOL_AT) == Some(&UDP)
            && frame.get(PORT_AT..PORT_AT + 2) == Some(&ROCE_PORT);
        let is_bulk = is_roce && frame.len() > SMALL_FRAME_BYTES;
        self.bulk_frames += u64::from(is_bulk);
        match self.fault {
            Fault::Corrupts if is_bulk && self.bulk_frames.is_multiple_of(DAMAGE_ONE_IN) => {
                let middle = frame.len() / 2;
                for (byte, damage) in frame[middle..].iter_mut().zip(UNSEEN_DAMAGE) {
                    *byte ^= damage;
                }
                true
            }
            Fault::None | Fault::Corrupts => true,
            Fault::Cut => false,
            Fault::CutAfter(frames) => self.bulk_frames < frames,
            Fault::Firewall => !is_roce,
            Fault::SmallMtu => frame.len() <= SMALL_FRAME_BYTES,
        }
    }
}

pub(super) struct Cable {
    /// The Unix socket that both guests plug into.
    pub socket: PathBuf,
    state: Arc<Mutex<State>>,
}

impl Cable {
    pub(super) fn lay(socket: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(socket)?;
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || -> io::Result<()> {
            let (first, _) = listener.accept()?;
            let (second, _) = listener.accept()?;
            thread::scope(|scope| {
                scope.spawn(|| carry(&first, &second, &shared));
                carry(&second, &first, &shared)
            })
        });
        Ok(Self {
            socket: socket.into(),
            state,
        })
    }

    pub(super) fn set_fault(&self, fault: Fault) {
        *self.state.lock().unwrap_or_else(PoisonError::into_inner) = State {
            fault,
            bulk_frames: 0,
        };
    }
}

/// Carries frames one way until a guest has gone. QEMU puts each frame's length before it.
fn carry(from: &UnixStream, mut to: &UnixStream, state: &Mutex<State>) -> io::Result<()> {
    let mut from = BufReader::new(from);
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        from.read_exact(&mut frame)?;
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        let passes = state.passes(&mut frame);
        drop(state);
        if passes {
            to.write_all(&[&length, frame.as_slice()].concat())?;
        }
    }
}
