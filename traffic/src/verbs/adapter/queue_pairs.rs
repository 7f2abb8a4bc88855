//! The two reliably connected queue pairs of a flow, and the requests that they take.

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;

use bytemuck::Zeroable;
use fleet_proto::Ending;
use fleet_proto::ending::Kind;

use super::abi::{self, QueuePairAttributes};
use super::buffers::{BUFFER_BYTES, Registered};
use super::library::Handle;
use super::{Adapter, created, outcome};
use crate::verbs::setup;
use crate::verbs::wire::{Fault, Frame, Lane};

/// The size of each write of a burst.
pub(super) const WRITE_BYTES: usize = 512 << 10;
/// The messages that a lane has room for, each way. The ends take turns, so they use two or three.
pub(super) const SLOTS: usize = 16;
const SEND_DEPTH: usize = BUFFER_BYTES / WRITE_BYTES + 4 * SLOTS;
/// When queue pairs fail, all their requests complete at once.
const COMPLETIONS: usize = 2 * (SEND_DEPTH + SLOTS);

/// What a work request was for. It comes back as the id of its completion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Request {
    Write,
    Send(Lane),
    /// Into this slot.
    Receive(Lane, usize),
}

impl Request {
    pub(super) fn id(self) -> u64 {
        let (kind, lane, slot) = match self {
            Self::Write => (0, Lane::Main, 0),
            Self::Send(lane) => (1, lane, 0),
            Self::Receive(lane, slot) => (2, lane, slot as u8),
        };
        u32::from_le_bytes([kind, lane as u8, slot, 0]).into()
    }

    pub(super) fn from_id(id: u64) -> Self {
        let [kind, lane, slot, ..] = id.to_le_bytes();
        let lane = Lane::BOTH[usize::from(lane) % 2];
        match kind {
            0 => Self::Write,
            1 => Self::Send(lane),
            _ => Self::Receive(lane, usize::from(slot) % SLOTS),
        }
    }

    pub(super) fn lane(self) -> Lane {
        match self {
            Self::Write => Lane::Main,
            Self::Send(lane) | Self::Receive(lane, _) => lane,
        }
    }
}

/// A queue pair for each lane, which share one completion queue.
pub(in crate::verbs) struct QueuePairs<'a> {
    pub(super) adapter: &'a Adapter,
    completions: Handle,
    pairs: [*mut abi::QueuePair; 2],
    /// The slots that each lane receives into, and then those that each sends from.
    frames: Registered,
}

impl<'a> QueuePairs<'a> {
    pub(in crate::verbs) fn new(adapter: &'a Adapter) -> Result<Self, Ending> {
        let library = &adapter.library;
        let room = COMPLETIONS as c_int;
        // SAFETY: the context is open, and a queue needs no channel.
        let queue =
            unsafe { (library.create_cq)(adapter.context, room, null_mut(), null_mut(), 0) };
        let completions = created(queue)
            .map_err(|error| setup::refused(&adapter.name, "ibv_create_cq", &error))?;
        let create_pair = || {
            let mut wanted = abi::InitAttributes {
                send_cq: completions,
                recv_cq: completions,
                cap: abi::Capacities {
                    max_send_wr: SEND_DEPTH as u32,
                    max_recv_wr: SLOTS as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: abi::IBV_QPT_RC,
                ..Zeroable::zeroed()
            };
            // SAFETY: the domain and the queue are live.
            created(unsafe { (library.create_qp)(adapter.domain, &mut wanted) })
                .map_err(|error| setup::refused(&adapter.name, "ibv_create_qp", &error))
        };
        let frame_bytes = 4 * SLOTS * size_of::<Frame>();
        Ok(Self {
            adapter,
            completions,
            pairs: [create_pair()?, create_pair()?],
            frames: Registered::new(adapter, frame_bytes, abi::IBV_ACCESS_LOCAL_WRITE)?,
        })
    }

    /// The number of each lane's queue pair.
    pub(in crate::verbs) fn numbers(&self) -> [u32; 2] {
        // SAFETY: both queue pairs are live.
        self.pairs.map(|pair| unsafe { (*pair).qp_num })
    }

    /// The place of one of the `4 * SLOTS` frames.
    fn frame(&self, number: usize) -> *mut Frame {
        self.frames.words.cast::<Frame>().wrapping_add(number)
    }

    pub(super) fn segment_of(&self, frame: *mut Frame) -> abi::Segment {
        abi::Segment {
            addr: frame as u64,
            length: size_of::<Frame>() as u32,
            lkey: self.frames.region.local_key,
        }
    }

    pub(super) fn receiving_frame(&self, lane: Lane, slot: usize) -> *mut Frame {
        self.frame(lane as usize * SLOTS + slot % SLOTS)
    }

    pub(super) fn sending_frame(&self, lane: Lane, slot: usize) -> *mut Frame {
        self.frame((2 + lane as usize) * SLOTS + slot % SLOTS)
    }

    /// Moves a queue pair to the state in `wanted`, and sets the other fields that `mask` names.
    pub(super) fn modify(
        &self,
        lane: Lane,
        mut wanted: QueuePairAttributes,
        mask: c_int,
    ) -> io::Result<()> {
        let pair = self.pairs[lane as usize];
        let mask = mask | abi::IBV_QP_STATE;
        // SAFETY: the queue pair is live.
        outcome(unsafe { (self.adapter.library.modify_qp)(pair, &mut wanted, mask) })
    }

    pub(super) fn post_receive(&self, lane: Lane, slot: usize) -> Result<(), Fault> {
        let mut segment = self.segment_of(self.receiving_frame(lane, slot));
        let mut request = abi::ReceiveRequest {
            wr_id: Request::Receive(lane, slot).id(),
            next: null_mut(),
            sg_list: &mut segment,
            num_sge: 1,
        };
        // SAFETY: the context and the queue pair are live, and the request outlives the call.
        let status = unsafe {
            let post = (*self.adapter.context).post_recv;
            post.map(|post| post(self.pairs[lane as usize], &mut request, &mut null_mut()))
        };
        posted("ibv_post_recv", status)
    }

    /// Queues requests of one segment each, in one call. Only the last reports its success.
    pub(super) fn post_sends(
        &self,
        lane: Lane,
        requests: &mut [(abi::SendRequest, abi::Segment)],
    ) -> Result<(), Fault> {
        let mut first = null_mut::<abi::SendRequest>();
        for (request, segment) in requests.iter_mut().rev() {
            if first.is_null() {
                request.send_flags = abi::IBV_SEND_SIGNALED;
            }
            request.sg_list = segment;
            request.num_sge = 1;
            request.next = first;
            first = request;
        }
        // SAFETY: the context and the queue pair are live, and the chain outlives the call.
        let status = unsafe {
            let post = (*self.adapter.context).post_send;
            post.map(|post| post(self.pairs[lane as usize], first, &mut null_mut()))
        };
        posted("ibv_post_send", status)
    }

    pub(super) fn next_completion(&self) -> Result<Option<abi::Completion>, Fault> {
        let mut completion = abi::Completion::zeroed();
        // SAFETY: the context and the queue are live, and there is room for one completion.
        let count = unsafe {
            let poll = (*self.adapter.context).poll_cq;
            poll.map(|poll| poll(self.completions, 1, &mut completion))
        };
        match count {
            Some(0) => Ok(None),
            Some(1) => Ok(Some(completion)),
            _ => Err(Ending::new(Kind::ToolFailed, "ibv_poll_cq failed").into()),
        }
    }
}

fn posted(call: &str, status: Option<c_int>) -> Result<(), Fault> {
    let result = status.map_or(Err(io::ErrorKind::Unsupported.into()), outcome);
    result.map_err(|error| failed(call, &error))
}

pub(super) fn failed(call: &str, error: &io::Error) -> Fault {
    Ending::new(Kind::ToolFailed, format!("{call} failed: {error}")).into()
}
