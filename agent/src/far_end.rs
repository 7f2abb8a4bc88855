//! The second card of a link test. It works too, so it is guarded like the first. Behind a switch
//! each card counts the errors of its own links, so its counters are evidence as well.
//!
//! The card is held by a passive member of the link's step. A coordinator of the first release
//! knows no steps, and gives both cards to the one task that runs the worker.

use fleet_proto::ending::Kind;
use fleet_proto::observation::Fact;
use fleet_proto::{Ending, FarEnd, Gpu, Health, Task, WatchFarEnd, ids};
use tokio::time::timeout;

use crate::monitor::{GRACE_PERIOD, Monitor};
use crate::run_task::TaskContext;
use crate::steps::Membership;

/// The far card of a link test, if the task that runs the worker holds that card as well.
pub(crate) fn held_with_the_worker(task: &Task) -> Option<&Gpu> {
    let peer = task.stress()?.peer.as_deref()?;
    let is_listed = task.devices.contains(&ids::gpu(&task.node, peer.index));
    (is_listed || task.member.is_none()).then_some(peer)
}

/// Guards the far card as a passive member, until its step is over. The monitor is left in
/// `monitor`, so that the counters can be reported however the task is stopped.
pub(crate) async fn watch(
    context: &TaskContext<'_>,
    work: &WatchFarEnd,
    monitor: &mut Option<Monitor>,
) -> Ending {
    let (Some(gpu), Some(membership)) = (&work.gpu, context.membership) else {
        return Ending::new(
            Kind::ToolFailed,
            "the task that watches the far end of a link names no card or no step",
        );
    };
    let monitor = match Monitor::start(gpu, &context.config.timings).await {
        Ok(started) => monitor.insert(started),
        Err(obstacle) => return obstacle,
    };
    // A card that is too hot already must not be reported as ready.
    if let Err(ending) = monitor.next_if_safe().await {
        return ending;
    }
    // It has no load to start, so it need not wait for its own Go.
    context.report_ready();
    tokio::select! {
        ending = monitor.guard() => ending,
        () = membership.finish() => Ending::new(Kind::Completed, ""),
    }
}

/// Reports the errors that a passive member's card counted, once its watch has ended.
pub(crate) async fn report(context: &TaskContext<'_>, mut monitor: Monitor, ending: &Ending) {
    let has_started = context.membership.is_some_and(Membership::has_started);
    match ending.kind() {
        Kind::Completed => await_last_counters(&mut monitor).await,
        // Errors that were counted with no load on the link are not this test's.
        _ if !has_started => return,
        Kind::PartnerEnded => await_last_counters(&mut monitor).await,
        // Any other ending is news that should not wait, so the counters are taken as they are.
        _ => {}
    }
    if let Some(errors) = errors_counted(&monitor) {
        context.emit(Fact::FarEnd(errors));
    }
}

/// Gives NVML the time to show the errors of the load that has just ended.
pub(crate) async fn await_last_counters(monitor: &mut Monitor) {
    let read_on = async { while monitor.next().await.is_ok() {} };
    timeout(GRACE_PERIOD, read_on).await.ok();
}

/// How far the card's NVLink counters have risen since the monitor started, if they have.
pub(crate) fn errors_counted(monitor: &Monitor) -> Option<FarEnd> {
    rise_between(&monitor.gpu.health?, &monitor.health?)
}

fn rise_between(before: &Health, after: &Health) -> Option<FarEnd> {
    let rise = |before: Option<u64>, after: Option<u64>| match (before, after) {
        (Some(before), Some(after)) => after.saturating_sub(before),
        _ => 0,
    };
    let errors = FarEnd {
        nvlink_errors: rise(before.nvlink_errors, after.nvlink_errors),
        nvlink_crc_errors: rise(before.nvlink_crc_errors, after.nvlink_crc_errors),
    };
    (errors != FarEnd::default()).then_some(errors)
}

#[cfg(test)]
mod tests {
    use fleet_proto::Stress;
    use fleet_proto::task::Work;

    use super::*;

    #[test]
    fn only_a_counter_that_was_read_twice_and_rose_is_reported() {
        let counting = |nvlink_errors| Health {
            nvlink_errors,
            ..Health::default()
        };
        let rise = |before, after| rise_between(&counting(before), &counting(after));
        assert_eq!(rise(Some(3), Some(10)).unwrap().nvlink_errors, 7);
        assert_eq!(rise(Some(3), Some(3)), None);
        assert_eq!(rise(Some(3), Some(0)), None);
        assert_eq!(rise(None, Some(10)), None);
    }

    #[test]
    fn a_member_leaves_the_far_card_to_its_partner() {
        let stress = Stress {
            gpu: Some(Gpu::default()),
            peer: Some(Box::new(Gpu {
                index: 1,
                ..Gpu::default()
            })),
            ..Stress::default()
        };
        let mut task = Task {
            node: "n1".into(),
            devices: vec!["n1/gpu0".into(), "n1/gpu1".into()],
            work: Some(Work::Stress(stress)),
            ..Task::default()
        };
        assert!(held_with_the_worker(&task).is_some());
        task.member = Some(Box::default());
        task.devices.pop();
        assert!(held_with_the_worker(&task).is_none());
    }
}
