//! Supervises one task of traffic: its worker, its rendezvous, its port's counters and its cards.
//!
//! The worker opens the listener, so the listener ends with it. Here the worker starts before the
//! step's `Go`, because only the worker knows the address that its partners need.

use std::future::pending;
use std::time::Duration;

use fleet_platform::network_ports;
use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::task::Work;
use fleet_proto::{
    Ending, Gpu, ListenRange, PortCounters, Ready, Task, Traffic, WorkerAnswer, WorkerOrder,
    traffic,
};
use futures_util::future::{select_all, try_join_all};
use tokio::time::{Instant, interval, sleep_until};

use crate::child::WORKER;
use crate::monitor::Monitor;
use crate::process::Process;
use crate::run_task::TaskContext;
use crate::supervise::{HOST_HEARTBEAT, STARTUP_STALL, Supervision, host_heartbeat};

/// Runs the traffic to its end. The error is any ending but completion. The caller kills the worker.
pub(crate) async fn run(
    supervision: &mut Supervision,
    context: &TaskContext<'_>,
    traffic: &Traffic,
) -> Result<(), Ending> {
    let task = task_for_worker(context, traffic)?;
    let starts = traffic.gpus.iter().map(|gpu| start_monitor(context, gpu));
    let mut monitors = try_join_all(starts).await?;

    let uuids: Vec<_> = traffic.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    let worker = Process::start(&[WORKER, task.device()], &uuids.join(","))?;
    let worker = supervision.child.insert(worker);
    worker.send_large(&task).await;
    tokio::select! {
        biased;
        ending = guard_cards(&task.node, &mut monitors) => Err(ending),
        result = follow(context, worker) => result,
    }
}

/// The task, with a range to listen on that both the site and the run allow.
fn task_for_worker(context: &TaskContext<'_>, traffic: &Traffic) -> Result<Task, Ending> {
    let mut traffic = traffic.clone();
    if let Some(traffic::Kind::Flow(flow)) = &mut traffic.kind
        && !flow.link().is_rdma()
    {
        flow.listen = Some(listen_range(context.config.listen_ports, flow.listen)?);
    }
    Ok(Task {
        work: Some(Work::Traffic(Box::new(traffic))),
        ..context.task.clone()
    })
}

fn listen_range(
    of_site: Option<ListenRange>,
    of_run: Option<ListenRange>,
) -> Result<ListenRange, Ending> {
    let (Some(of_site), Some(of_run)) = (of_site, of_run) else {
        return Ok(of_site.or(of_run).unwrap_or(ListenRange::USUAL));
    };
    of_site.overlap(of_run).ok_or_else(|| {
        let detail = format!(
            "the agent may listen only on TCP ports {of_site}, and the run asks for {of_run}"
        );
        Ending::new(Kind::Setup, detail).with_remedy("Leave --listen-ports out of the burn-in.")
    })
}

async fn start_monitor(context: &TaskContext<'_>, gpu: &Gpu) -> Result<Monitor, Ending> {
    let about_this_card = |ending| about_card(&context.task.node, gpu, ending);
    let started = Monitor::start(gpu, &context.config.timings).await;
    let mut monitor = started.map_err(about_this_card)?;
    monitor.next_if_safe().await.map_err(about_this_card)?;
    Ok(monitor)
}

fn about_card(node: &str, gpu: &Gpu, ending: Ending) -> Ending {
    Ending {
        device: fleet_proto::ids::gpu(node, gpu.index),
        ..ending
    }
}

/// Waits until one of the cards must not be loaded. With no card, it never returns.
async fn guard_cards(node: &str, monitors: &mut [Monitor]) -> Ending {
    if monitors.is_empty() {
        return pending().await;
    }
    let guards = monitors.iter_mut().map(|monitor| {
        Box::pin(async move {
            let ending = monitor.guard().await;
            about_card(node, &monitor.gpu, ending)
        })
    });
    let (ending, ..) = select_all(guards).await;
    ending
}

/// Passes messages between the worker and the coordinator, until the worker has ended.
async fn follow(context: &TaskContext<'_>, worker: &mut Process) -> Result<(), Ending> {
    // NCCL and CUDA are slow to start, and a flow bounds its own waits.
    let stall_limit = context.config.timings.stall.max(STARTUP_STALL);
    let mut heartbeats = interval(HOST_HEARTBEAT);
    let mut last_news_at = Instant::now();
    // What the worker gave in its Ready, for as long as it waits for the others.
    let mut waiting: Option<Ready> = None;
    let mut counters_before = None;
    loop {
        tokio::select! {
            biased;
            _ = heartbeats.tick() => worker.send(&host_heartbeat()).await,
            addresses = addresses_of_step(context, waiting.as_ref()) => {
                waiting = None;
                last_news_at = Instant::now();
                counters_before = port_counters(context);
                worker.send_large(&WorkerOrder { addresses, ..host_heartbeat() }).await;
            }
            answer = worker.receive::<WorkerAnswer>() => {
                let Some(answer) = answer else {
                    return Err(worker.post_mortem("worker").await);
                };
                last_news_at = Instant::now();
                match answer.observation.and_then(|observation| observation.fact) {
                    Some(Fact::Ready(ready)) => {
                        context.emit(Fact::Ready(ready.clone()));
                        waiting = Some(ready);
                    }
                    Some(Fact::Ending(ending)) if ending.kind() == Kind::Completed => return Ok(()),
                    Some(Fact::Ending(ending)) => return Err(ending),
                    Some(Fact::FlowResult(mut result)) => {
                        let both = port_counters(context).zip(counters_before);
                        result.rise = both.map(|(now, before)| now.since(before));
                        context.emit(Fact::FlowResult(result));
                    }
                    other => context.emit_all(other),
                }
            }
            () = sleep_until(last_news_at + stall_limit), if waiting.is_none() => {
                return Err(stalled(stall_limit));
            }
        }
    }
}

/// Waits until every member is ready. While the worker is not waiting, it never returns.
async fn addresses_of_step(context: &TaskContext<'_>, waiting: Option<&Ready>) -> Vec<String> {
    match (waiting, context.membership) {
        (None, _) => pending().await,
        (Some(_), Some(membership)) => membership.go().await,
        (Some(ready), None) => vec![ready.address.clone()],
    }
}

/// What the task's port has counted so far, if the task is one end of a flow.
fn port_counters(context: &TaskContext<'_>) -> Option<PortCounters> {
    let flow = context.task.flow()?;
    let sysfs = &context.config.sysfs;
    Some(network_ports::counters(sysfs, &flow.port, flow.link()))
}

fn stalled(silence: Duration) -> Ending {
    let seconds = silence.as_secs();
    Ending::new(
        Kind::ToolFailed,
        format!("the worker gave no sign of life for {seconds} s"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_can_narrow_the_sites_range_and_never_leave_it() {
        let range = |text: &str| text.parse::<ListenRange>().ok();
        let chosen = |site, run| listen_range(range(site), range(run)).ok();
        assert_eq!(chosen("", ""), Some(ListenRange::USUAL));
        assert_eq!(chosen("100-200", ""), range("100-200"));
        assert_eq!(chosen("", "300-400"), range("300-400"));
        assert_eq!(chosen("100-200", "150-400"), range("150-200"));
        assert_eq!(chosen("100-200", "300-400"), None);
    }
}
