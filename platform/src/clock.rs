//! The wall clock, and the clock that counts from the node's boot.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// Milliseconds since 1970, or 0 on a clock that is set before then.
pub fn unix_ms() -> u64 {
    let since_epoch = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    since_epoch.as_millis() as u64
}

/// The time since the node booted. It is the same for every process, and never jumps.
pub fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

/// When the node booted, by the wall clock. The stamps in the kernel's log count from then.
pub fn boot_unix_ms() -> u64 {
    unix_ms().saturating_sub(monotonic().as_millis() as u64)
}
