//! Has a C compiler compare `abi` with the installed header.
//!
//! Nothing is run, so `CC=aarch64-linux-gnu-gcc` checks the layout of arm64 on any machine.

use std::io::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::{Command, Stdio};

use super::abi::*;

const HEADER: &str = "/usr/include/infiniband/verbs.h";

/// The offset of each field. `ours = "theirs"` is for one that has another name in C.
macro_rules! offsets {
    ($ours:ty, $theirs:literal: $($field:ident $(= $path:literal)?),+) => {
        vec![$({
            let path = [$($path,)? stringify!($field)][0];
            format!("offsetof(struct {}, {path}) == {}", $theirs, offset_of!($ours, $field))
        }),+]
    };
}

macro_rules! numbers {
    ($($name:ident)+) => {
        vec![$(format!("{} == {}", stringify!($name), $name)),+]
    };
}

fn size<Ours>(theirs: &str, relation: &str) -> Vec<String> {
    let bytes = size_of::<Ours>();
    vec![format!("sizeof(struct {theirs}) {relation} {bytes}")]
}

#[rustfmt::skip]
fn claims() -> Vec<String> {
    [
        size::<Device>("ibv_device", "=="),
        offsets!(Device, "ibv_device": name, ibdev_path),
        offsets!(Context, "ibv_context":
            poll_cq = "ops.poll_cq", post_send = "ops.post_send", post_recv = "ops.post_recv"),
        size::<PortAttributes>("ibv_port_attr", "<="),
        offsets!(PortAttributes, "ibv_port_attr": state, active_mtu, lid, link_layer, flags),
        offsets!(MemoryRegion, "ibv_mr": lkey, rkey),
        offsets!(QueuePair, "ibv_qp": qp_num),
        size::<Capacities>("ibv_qp_cap", "=="),
        offsets!(Capacities, "ibv_qp_cap": max_send_wr, max_recv_wr, max_send_sge, max_recv_sge),
        size::<InitAttributes>("ibv_qp_init_attr", "=="),
        offsets!(InitAttributes, "ibv_qp_init_attr": send_cq, recv_cq, cap, qp_type, sq_sig_all),
        size::<GlobalRoute>("ibv_global_route", "=="),
        offsets!(GlobalRoute, "ibv_global_route": dgid, sgid_index, hop_limit, traffic_class),
        size::<AddressVector>("ibv_ah_attr", "=="),
        offsets!(AddressVector, "ibv_ah_attr": grh, dlid, sl, is_global, port_num),
        size::<QueuePairAttributes>("ibv_qp_attr", "=="),
        offsets!(QueuePairAttributes, "ibv_qp_attr":
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
            rnr_retry),
        size::<Segment>("ibv_sge", "=="),
        offsets!(Segment, "ibv_sge": addr, length, lkey),
        size::<SendRequest>("ibv_send_wr", "=="),
        offsets!(SendRequest, "ibv_send_wr":
            wr_id, next, sg_list, num_sge, opcode, send_flags,
            remote_addr = "wr.rdma.remote_addr", rkey = "wr.rdma.rkey"),
        size::<ReceiveRequest>("ibv_recv_wr", "=="),
        offsets!(ReceiveRequest, "ibv_recv_wr": wr_id, next, sg_list, num_sge),
        size::<Completion>("ibv_wc", "=="),
        offsets!(Completion, "ibv_wc": wr_id, status, vendor_err, byte_len),
        numbers!(
            IBV_PORT_ACTIVE IBV_LINK_LAYER_ETHERNET IBV_QPF_GRH_REQUIRED IBV_QPT_RC
            IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_RELAXED_ORDERING
            IBV_QPS_RESET IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS
            IBV_QP_STATE IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_AV
            IBV_QP_PATH_MTU IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY IBV_QP_RQ_PSN
            IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC
            IBV_QP_DEST_QPN IBV_WR_RDMA_WRITE IBV_WR_SEND IBV_SEND_SIGNALED
            IBV_WC_SUCCESS IBV_WC_LOC_LEN_ERR IBV_WC_LOC_QP_OP_ERR IBV_WC_LOC_PROT_ERR
            IBV_WC_LOC_ACCESS_ERR IBV_WC_RETRY_EXC_ERR
        ),
    ]
    .concat()
}

/// The compiler's complaints, if any claim is false.
fn refutation(claims: &[String]) -> Option<String> {
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()))
        .args(["-fsyntax-only", "-idirafter", "/usr/include", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n#include \"{HEADER}\"").unwrap();
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    drop(source);
    let output = compiler.wait_with_output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    (!output.status.success()).then(|| complaints.into())
}

#[test]
fn every_size_offset_and_number_is_the_headers() {
    if !Path::new(HEADER).exists() {
        let may_skip = std::env::var_os("FLEETCTL_TEST_NO_SKIPPING").is_none();
        assert!(may_skip, "install libibverbs-dev");
        return;
    }
    assert_eq!(refutation(&claims()), None);
    assert!(refutation(&size::<u8>("ibv_wc", "==")).is_some());
}
