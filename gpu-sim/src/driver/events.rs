//! NVML's events. A process has one set, for one card's Xids.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::nvml::{INVALID_ARGUMENT, give, only_if, state_of};
use super::{Out, Status, export, require};

const TIMEOUT: u32 = 10;
const XID_EVENT: u64 = 8;
/// The handle of the one set.
const THE_SET: usize = 0xe5e7;
/// An event's MIG instance, where it has none.
const NO_INSTANCE: u32 = u32::MAX;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The handle of the card that is registered with the set, or 0.
static REGISTERED: AtomicUsize = AtomicUsize::new(0);
/// How many of that card's Xids have been delivered, or came before it was registered.
static DELIVERED: AtomicUsize = AtomicUsize::new(0);

fn check(set: usize) -> Status {
    require(set == THE_SET, INVALID_ARGUMENT)
}

fn xid_event(handle: usize, xid: u32) -> nvmlEventData_t {
    nvmlEventData_t {
        device: handle as _,
        eventType: XID_EVENT,
        eventData: xid.into(),
        gpuInstanceId: NO_INSTANCE,
        computeInstanceId: NO_INSTANCE,
    }
}

export! {
    fn nvmlEventSetCreate(set: Out<'_, usize>) {
        give(set, THE_SET)
    }

    fn nvmlEventSetFree(set: usize) {
        check(set)?;
        REGISTERED.store(0, Relaxed);
        Ok(())
    }

    fn nvmlDeviceRegisterEvents(handle: usize, kinds: u64, set: usize) {
        check(set)?;
        only_if(kinds == XID_EVENT)?;
        DELIVERED.store(state_of(handle)?.xids.len(), Relaxed);
        REGISTERED.store(handle, Relaxed);
        Ok(())
    }

    fn nvmlEventSetWait_v2(set: usize, event: Out<'_, nvmlEventData_t>, timeout_ms: u32) {
        let began = Instant::now();
        let handle = REGISTERED.load(Relaxed);
        check(set)?;
        while began.elapsed().as_millis() <= timeout_ms.into() {
            if let Some(xid) = state_of(handle)?.xids.get(DELIVERED.load(Relaxed)) {
                DELIVERED.fetch_add(1, Relaxed);
                return give(event, xid_event(handle, xid.number));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(TIMEOUT)
    }
}
