//! How much of its time a thread wants a core.

use std::time::{Duration, Instant};

use crate::hardware::read_trimmed;

/// Measures the calling thread, from its start on. It must stay on that thread.
pub struct ThreadLoad {
    began: Instant,
    busy_before: Option<Duration>,
}

impl ThreadLoad {
    /// Starts to measure.
    pub fn start() -> Self {
        Self {
            began: Instant::now(),
            busy_before: busy_so_far(),
        }
    }

    /// The share of the time that the thread ran or waited for a core, from 0 to 1. It is absent
    /// where the kernel does not count that.
    pub fn busy_share(&self) -> Option<f32> {
        let busy = busy_so_far()?.saturating_sub(self.busy_before?);
        let share = busy.div_duration_f32(self.began.elapsed());
        share.is_finite().then_some(share.min(1.0))
    }
}

fn busy_so_far() -> Option<Duration> {
    let text = read_trimmed("/proc/thread-self/schedstat");
    let mut fields = text.split(' ').map(|field| field.parse::<u64>().ok());
    let running_ns = fields.next()??;
    let waiting_ns = fields.next()??;
    let time_slices = fields.next()??;
    // A kernel that is not counting writes zeros.
    (time_slices > 0).then(|| Duration::from_nanos(running_ns.saturating_add(waiting_ns)))
}
