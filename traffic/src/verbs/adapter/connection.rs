//! Connects the queue pairs to the partner's, and makes them the protocol's wire.

use std::io;

use bytemuck::Zeroable;
use fleet_proto::Ending;
use fleet_proto::ending::Kind;

use super::abi::{self, QueuePairAttributes};
use super::queue_pairs::{QueuePairs, Request, SLOTS, WRITE_BYTES, failed};
use crate::pattern::WORD_BYTES;
use crate::verbs::address::Route;
use crate::verbs::wire::{Event, Fault, Frame, Lane, Region, Target, Wire};

/// For each lane, an adapter waits 4.096 µs times two to this power for an acknowledgement. That is
/// 0.27 s and 1.1 s. A greeting is sent again until the partner has connected, and the port counts
/// each time as a loss, so there must be few.
const ACK_TIMEOUTS: [u8; 2] = [16, 18];
/// The most retries that can be asked for. For a receiver that is not ready, it means no limit.
const RETRIES: u8 = 7;
/// The code for a pause of 0.64 ms, after which such a receiver is tried again.
const NOT_READY_PAUSE: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// Queue pairs that know their partner.
pub(in crate::verbs) struct Connection<'a> {
    queues: QueuePairs<'a>,
    route: Route,
    /// How many messages each lane has sent.
    sent: [usize; 2],
}

impl<'a> Connection<'a> {
    /// Nothing is sent until it is connected.
    pub(in crate::verbs) fn new(queues: QueuePairs<'a>, route: Route) -> Self {
        Self {
            queues,
            route,
            sent: [0; 2],
        }
    }

    fn initialise(&self, lane: Lane) -> io::Result<()> {
        let wanted = QueuePairAttributes {
            qp_state: abi::IBV_QPS_INIT,
            pkey_index: self.route.class.pkey_index.into(),
            port_num: self.queues.adapter.port_number,
            qp_access_flags: abi::IBV_ACCESS_REMOTE_WRITE,
            ..Zeroable::zeroed()
        };
        let mask = abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT | abi::IBV_QP_ACCESS_FLAGS;
        self.queues.modify(lane, wanted, mask)
    }

    /// On RoCE, this is where the kernel looks for the partner's MAC address.
    fn start_receiving(&self, lane: Lane) -> io::Result<()> {
        let route = &self.route;
        let wanted = QueuePairAttributes {
            qp_state: abi::IBV_QPS_RTR,
            path_mtu: route.mtu.into(),
            dest_qp_num: route.partner.queue_pairs[lane as usize],
            rq_psn: route.partner.first_psn,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_PAUSE,
            ah_attr: abi::AddressVector {
                grh: abi::GlobalRoute {
                    dgid: route.partner.gid.octets(),
                    flow_label: 0,
                    sgid_index: route.gid_index,
                    hop_limit: HOP_LIMIT,
                    traffic_class: route.class.traffic_class,
                },
                dlid: route.partner.lid,
                sl: route.class.service_level,
                is_global: route.is_global.into(),
                port_num: self.queues.adapter.port_number,
                ..Zeroable::zeroed()
            },
            ..Zeroable::zeroed()
        };
        let mask = abi::IBV_QP_AV
            | abi::IBV_QP_PATH_MTU
            | abi::IBV_QP_DEST_QPN
            | abi::IBV_QP_RQ_PSN
            | abi::IBV_QP_MAX_DEST_RD_ATOMIC
            | abi::IBV_QP_MIN_RNR_TIMER;
        self.queues.modify(lane, wanted, mask)
    }

    fn start_sending(&self, lane: Lane) -> io::Result<()> {
        let wanted = QueuePairAttributes {
            qp_state: abi::IBV_QPS_RTS,
            sq_psn: self.route.first_psn,
            timeout: ACK_TIMEOUTS[lane as usize],
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            max_rd_atomic: 1,
            ..Zeroable::zeroed()
        };
        let mask = abi::IBV_QP_SQ_PSN
            | abi::IBV_QP_TIMEOUT
            | abi::IBV_QP_RETRY_CNT
            | abi::IBV_QP_RNR_RETRY
            | abi::IBV_QP_MAX_QP_RD_ATOMIC;
        self.queues.modify(lane, wanted, mask)
    }

    fn fault_of(&self, completion: &abi::Completion) -> Fault {
        let status = self
            .queues
            .adapter
            .library
            .describe_status(completion.status);
        let clause = format!("the adapter reported \"{status}\"");
        match completion.status {
            abi::IBV_WC_RETRY_EXC_ERR => Fault::Unanswered(clause),
            abi::IBV_WC_LOC_LEN_ERR
            | abi::IBV_WC_LOC_QP_OP_ERR
            | abi::IBV_WC_LOC_PROT_ERR
            | abi::IBV_WC_LOC_ACCESS_ERR => {
                let detail = format!("{clause}, with its own code {:#x}", completion.vendor_err);
                Ending::new(Kind::ToolFailed, detail).into()
            }
            _ => Fault::Broken(clause),
        }
    }
}

fn unreachable_partner(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable => {
            Fault::Unanswered("the partner's address did not answer ARP".into())
        }
        io::ErrorKind::NetworkUnreachable => {
            Fault::NoPath("the port has no route to the partner's address".into())
        }
        _ => failed("ibv_modify_qp", &error),
    }
}

impl Wire for Connection<'_> {
    fn connect(&mut self) -> Result<(), Fault> {
        let not_modified = |error| failed("ibv_modify_qp", &error);
        let reset = QueuePairAttributes {
            qp_state: abi::IBV_QPS_RESET,
            ..Zeroable::zeroed()
        };
        for lane in Lane::BOTH {
            self.queues.modify(lane, reset, 0).map_err(not_modified)?;
        }
        while self.queues.next_completion()?.is_some() {}

        // The side lane comes last, so that both work once the partner has an answer on it.
        for lane in [Lane::Main, Lane::Side] {
            self.initialise(lane).map_err(not_modified)?;
            for slot in 0..SLOTS {
                self.queues.post_receive(lane, slot)?;
            }
            self.start_receiving(lane).map_err(unreachable_partner)?;
            self.start_sending(lane).map_err(not_modified)?;
        }
        Ok(())
    }

    fn send(&mut self, lane: Lane, frame: Frame) -> Result<(), Fault> {
        let place = self.queues.sending_frame(lane, self.sent[lane as usize]);
        self.sent[lane as usize] += 1;
        // SAFETY: the slot is in the mapping, and its last message was answered long ago.
        unsafe { place.write_volatile(frame) };
        let request = abi::SendRequest {
            wr_id: Request::Send(lane).id(),
            opcode: abi::IBV_WR_SEND,
            ..Zeroable::zeroed()
        };
        let segment = self.queues.segment_of(place);
        self.queues.post_sends(lane, &mut [(request, segment)])
    }

    fn write(&mut self, from: Region, to: Target, words: usize) -> Result<(), Fault> {
        let bytes = words * WORD_BYTES;
        let write_at = |offset: usize| {
            let request = abi::SendRequest {
                wr_id: Request::Write.id(),
                opcode: abi::IBV_WR_RDMA_WRITE,
                remote_addr: to.address.wrapping_add(offset as u64),
                rkey: to.key,
                ..Zeroable::zeroed()
            };
            let segment = abi::Segment {
                addr: from.address + offset as u64,
                length: WRITE_BYTES.min(bytes - offset) as u32,
                lkey: from.local_key,
            };
            (request, segment)
        };
        let mut writes: Vec<_> = (0..bytes).step_by(WRITE_BYTES).map(write_at).collect();
        self.queues.post_sends(Lane::Main, &mut writes)
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        let Some(completion) = self.queues.next_completion()? else {
            return Ok(None);
        };
        let request = Request::from_id(completion.wr_id);
        if completion.status != abi::IBV_WC_SUCCESS {
            let fault = self.fault_of(&completion);
            return Ok(Some(Event::Failed(request.lane(), fault)));
        }
        Ok(Some(match request {
            Request::Write => Event::Written,
            Request::Send(lane) => Event::Delivered(lane),
            Request::Receive(lane, slot) => {
                // SAFETY: the slot is in the mapping, and the adapter has finished with it.
                let frame = unsafe { self.queues.receiving_frame(lane, slot).read_volatile() };
                self.queues.post_receive(lane, slot)?;
                Event::Received(frame)
            }
        }))
    }
}
