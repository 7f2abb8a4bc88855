//! The structures and numbers of libibverbs, as `infiniband/verbs.h` lays them out.
//!
//! They are the same on x86-64 and arm64. A structure that only the library allocates is given as
//! far as it is read. A test compares every size, offset and number with the header.

use std::ffi::{c_char, c_int, c_void};

use bytemuck::Zeroable;

pub(super) const IBV_PORT_ACTIVE: u32 = 4;
pub(super) const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub(super) const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub(super) const IBV_QPT_RC: u32 = 2;

pub(super) const IBV_ACCESS_LOCAL_WRITE: u32 = 1;
pub(super) const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub(super) const IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub(super) const IBV_QPS_RESET: u32 = 0;
pub(super) const IBV_QPS_INIT: u32 = 1;
pub(super) const IBV_QPS_RTR: u32 = 2;
pub(super) const IBV_QPS_RTS: u32 = 3;

pub(super) const IBV_QP_STATE: c_int = 1;
pub(super) const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub(super) const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub(super) const IBV_QP_PORT: c_int = 1 << 5;
pub(super) const IBV_QP_AV: c_int = 1 << 7;
pub(super) const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub(super) const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub(super) const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub(super) const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub(super) const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub(super) const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub(super) const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub(super) const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub(super) const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub(super) const IBV_QP_DEST_QPN: c_int = 1 << 20;

pub(super) const IBV_WR_RDMA_WRITE: u32 = 0;
pub(super) const IBV_WR_SEND: u32 = 2;
pub(super) const IBV_SEND_SIGNALED: u32 = 1 << 1;

pub(super) const IBV_WC_SUCCESS: u32 = 0;
pub(super) const IBV_WC_LOC_LEN_ERR: u32 = 1;
pub(super) const IBV_WC_LOC_QP_OP_ERR: u32 = 2;
pub(super) const IBV_WC_LOC_PROT_ERR: u32 = 4;
pub(super) const IBV_WC_LOC_ACCESS_ERR: u32 = 8;
pub(super) const IBV_WC_RETRY_EXC_ERR: u32 = 12;

#[repr(C)]
pub(super) struct Device {
    pub ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64],
    pub dev_name: [c_char; 64],
    pub dev_path: [c_char; 256],
    pub ibdev_path: [c_char; 256],
}

type PollCq = unsafe extern "C" fn(*mut c_void, c_int, *mut Completion) -> c_int;
type Post<Request> = unsafe extern "C" fn(*mut QueuePair, *mut Request, *mut *mut Request) -> c_int;

/// The calls of the fast path are inline functions of the header, which go through this table.
#[repr(C)]
pub(super) struct Context {
    pub device: *mut Device,
    pub earlier_ops: [usize; 11],
    pub poll_cq: Option<PollCq>,
    pub later_ops: [usize; 13],
    pub post_send: Option<Post<SendRequest>>,
    pub post_recv: Option<Post<ReceiveRequest>>,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct PortAttributes {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    pub tables_and_counters: [u32; 5],
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub subnet_and_link: [u8; 10],
    pub link_layer: u8,
    pub flags: u8,
    /// Later versions of the library have more fields.
    pub room: [u32; 16],
}

#[repr(C)]
pub(super) struct MemoryRegion {
    pub context: *mut Context,
    pub pd: *mut c_void,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub(super) struct QueuePair {
    pub owners: [usize; 6],
    pub handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Capacities {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct InitAttributes {
    pub qp_context: *mut c_void,
    pub send_cq: *mut c_void,
    pub recv_cq: *mut c_void,
    pub srq: *mut c_void,
    pub cap: Capacities,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

/// The header's GID is a union with two 64-bit halves, which gives this its alignment.
#[repr(C, align(8))]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct GlobalRoute {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct AddressVector {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct QueuePairAttributes {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: Capacities,
    pub ah_attr: AddressVector,
    pub alt_ah_attr: AddressVector,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

/// A stretch of registered memory.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Segment {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct SendRequest {
    pub wr_id: u64,
    pub next: *mut SendRequest,
    pub sg_list: *mut Segment,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    /// The rest of the unions, which other kinds of request use.
    pub unused: [u32; 19],
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct ReceiveRequest {
    pub wr_id: u64,
    pub next: *mut ReceiveRequest,
    pub sg_list: *mut Segment,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Completion {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub unused: [u32; 6],
}
