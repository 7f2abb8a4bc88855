//! NVML's events. A process has one set, for one card's Xids.
#![allow(unsafe_code, non_snake_case, reason = "the NVML boundary")]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::nvml::{INVALID_ARGUMENT, NOT_SUPPORTED, card, give};
use super::{Out, Status, export};

const TIMEOUT: u32 = 10;
const XID_EVENT: u64 = 8;
const THE_SET: usize = 0xe5e7;

static HANDLE: AtomicUsize = AtomicUsize::new(0);
static DELIVERED: AtomicUsize = AtomicUsize::new(0);

fn check(set: usize) -> Status {
    if set == THE_SET {
        Ok(())
    } else {
        Err(INVALID_ARGUMENT)
    }
}

export! {
    fn nvmlEventSetCreate(set: Out<'_, usize>) {
        give(set, THE_SET)
    }

    fn nvmlEventSetFree(set: usize) {
        check(set).map(|()| HANDLE.store(0, Relaxed))
    }

    fn nvmlDeviceRegisterEvents(handle: usize, kinds: u64, set: usize) {
        check(set).and(if kinds == XID_EVENT { Ok(()) } else { Err(NOT_SUPPORTED) })?;
        DELIVERED.store(card(handle)?.1.xids.len(), Relaxed);
        HANDLE.store(handle, Relaxed);
        Ok(())
    }

    fn nvmlEventSetWait_v2(set: usize, event: Out<'_, nvmlEventData_t>, timeout_ms: u32) {
        let began = Instant::now();
        let handle = HANDLE.load(Relaxed);
        check(set)?;
        while began.elapsed().as_millis() <= timeout_ms.into() {
            if let Some(&(number, _)) = card(handle)?.1.xids.get(DELIVERED.load(Relaxed)) {
                DELIVERED.fetch_add(1, Relaxed);
                let device = handle as _;
                let eventData = number.into();
                return give(event, nvmlEventData_t { device, eventType: XID_EVENT, eventData, gpuInstanceId: !0, computeInstanceId: !0 });
            }
            std::thread::sleep(Duration::from_millis(250));
        }
        Err(TIMEOUT)
    }
}
