//! A checked flow over InfiniBand or RoCE, by RDMA writes on a reliable connection.
//!
//! `adapter` is the boundary with libibverbs, and `protocol` is what the two ends do. They meet in
//! the traits of `wire`. All that can be wrong with a node's set-up shows before the rendezvous.

mod adapter;
mod address;
mod protocol;
mod setup;
mod silence;
mod wire;

use std::time::{Duration, Instant};

use fleet_platform::neighbours::{ArpSetup, arp_setup};
use fleet_platform::rdma::{self, Gid};
use fleet_proto::ending::Kind;
use fleet_proto::flow_result::Problem;
use fleet_proto::{Ending, Flow, FlowResult};

use self::adapter::{Adapter, Connection, GpuBuffer, HostBuffer, PortState, QueuePairs};
use self::address::{Class, Endpoint, LARGEST_NUMBER, Route, choose_roce_gid, ip_of};
use self::protocol::{Cap, Limits, Plan};
use self::wire::Buffer;
use crate::FlowEnd;
use crate::secret::Secret;

pub(crate) fn run(end: &FlowEnd<'_>) -> Result<FlowResult, Ending> {
    let flow = end.flow;
    rdma::raise_locked_memory_limit();
    let adapter = Adapter::open(&flow.port)?;
    let port = adapter.port_state(&flow.port)?;
    let gid = choose_gid(flow, &port, &adapter.gids())?;
    let queues = QueuePairs::new(&adapter)?;
    let mut host = HostBuffer::new(&adapter)?;
    end.agent.alive();
    let (mut gpu, no_gpu_memory) = match gpu_buffer(end, &adapter) {
        Ok(buffer) => (buffer, String::new()),
        Err(reason) => (None, reason),
    };

    let own = Endpoint {
        gid: gid.address,
        lid: if port.is_ethernet { 0 } else { port.lid },
        needs_global_route: port.needs_global_route,
        mtu: port.mtu,
        queue_pairs: queues.numbers(),
        first_psn: Secret::new()?.0 as u32 & LARGEST_NUMBER,
        has_gpu_memory: gpu.is_some(),
        secret: Secret::new()?,
        arp: ip_of(&flow.partner_address).map_or(ArpSetup::Plain, |partner| {
            arp_setup(&gid.interface, gid.address.to_canonical(), partner)
        }),
    };
    let addresses = end.agent.meet(own.to_string());
    let partner = partner_among(&addresses, end.index, flow)?;
    if let Some(detail) = own.mismatch(&partner) {
        return Ok(FlowResult {
            problem: Problem::Blocked.into(),
            detail,
            no_gpu_memory,
            ..FlowResult::default()
        });
    }

    let plan = Plan {
        is_first: end.index == 0,
        seed: end.seed,
        own_secret: own.secret,
        partners_secret: partner.secret,
        duration: Duration::from_millis(flow.duration_ms),
        cap: Cap(flow.max_mbit_per_s.try_into().ok()),
        limits: Limits::USUAL,
    };
    let class = Class::of_site(crate::site_setting::of);
    let mut wire = Connection::new(queues, Route::new(&own, gid.index, partner, class));
    let gpu = gpu.as_mut().filter(|_| partner.has_gpu_memory);
    let gpu = gpu.map(|buffer| buffer as &mut dyn Buffer);
    let alive = || end.agent.alive();
    let began = Instant::now();
    let mut result = protocol::run(&plan, &mut wire, &mut host, gpu, &alive)?;
    if result.problem() == Problem::NoAnswer
        && own.is_roce()
        && let Some(obstacle) = silence::obstacle(&gid.interface, [&own, &partner], began, &alive)
    {
        result.set_problem(Problem::Blocked);
        result.detail = obstacle;
    }
    result.no_gpu_memory = no_gpu_memory;
    Ok(result)
}

fn choose_gid(flow: &Flow, port: &PortState, gids: &[Gid]) -> Result<Gid, Ending> {
    if port.is_ethernet {
        let chosen = choose_roce_gid(gids, &flow.address).cloned();
        chosen.ok_or_else(|| setup::no_gid(&flow.port, &flow.address))
    } else {
        // The subnet manager gives a port its LID and its first GID together.
        let first = gids.first().cloned();
        first.ok_or_else(|| setup::no_lid(&flow.port))
    }
}

/// The GPU's buffer, if the flow asks for one. The error says why there can be none.
fn gpu_buffer(end: &FlowEnd<'_>, adapter: &Adapter) -> Result<Option<GpuBuffer>, String> {
    if !end.flow.gpu_memory {
        return Ok(None);
    }
    let gpu = end.gpu.ok_or("the task holds no GPU")?;
    GpuBuffer::new(adapter, gpu).map(Some)
}

/// The partner's endpoint, which has to be at the address that the run has planned.
fn partner_among(addresses: &[String], index: usize, flow: &Flow) -> Result<Endpoint, Ending> {
    let text = match (addresses, index) {
        ([_, partner], 0) | ([partner, _], 1) => partner.as_str(),
        _ => "",
    };
    let Some(partner) = Endpoint::parse(text) else {
        let detail = "the partner gave no RDMA address that this agent can read";
        return Err(Ending::new(Kind::ToolFailed, detail));
    };
    let planned = &flow.partner_address;
    if !planned.is_empty() && ip_of(planned) != Some(partner.ip()) {
        let found = partner.ip();
        let detail = format!("the partner gave {found} and not {planned}, so nothing was sent");
        return Err(Ending::new(Kind::ToolFailed, detail));
    }
    Ok(partner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_partner_at_the_planned_address_is_accepted() {
        let at = |host| format!("verbs1 ::ffff:10.0.0.{host} 0 false 3 17 18 99 false 1f 0");
        let addresses = [at(1), at(2)];
        let accepts = |addresses: &[String], index, planned: &str| {
            let flow = Flow {
                partner_address: planned.into(),
                ..Flow::default()
            };
            partner_among(addresses, index, &flow).is_ok()
        };
        assert!(accepts(&addresses, 0, "10.0.0.2"));
        assert!(accepts(&addresses, 1, "10.0.0.1/24"));
        assert!(accepts(&addresses, 1, ""));
        assert!(!accepts(&addresses, 0, "10.0.0.1"));
        assert!(!accepts(&addresses, 0, "nonsense"));
        assert!(!accepts(&addresses[..1], 0, ""));
    }
}
