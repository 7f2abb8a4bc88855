//! The CUDA driver, as far as the tests need it. Nothing is freed: a worker's exit does that.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::{CStr, CString, c_void};
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use fleet_proto::{Ending, ending};

use super::driver_error::{OUT_OF_MEMORY, explain};

/// Launches queued ahead. At up to 100 ms each, a stop takes effect within a second.
const QUEUE_DEPTH: usize = 8;

/// Calls the driver, and keeps its answer as a number: a newer driver gives some that the enum lacks.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the library is present, and each caller passes live handles and buffers of the stated size.
        let code = unsafe { sys::$function($($argument),*) } as u32;
        if code == 0 { Ok(()) } else { Err(explain(stringify!($function), code, &error_name(code))) }
    }};
}

fn error_name(code: u32) -> String {
    type GetName = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    let mut name = std::ptr::null();
    // SAFETY: this is the signature in cuda.h, with the enum as its number. The name is a static C string.
    unsafe {
        let known = sys::culib().get::<GetName>("cuGetErrorName").is_ok_and(|get| get(code, &mut name) == 0);
        if known && !name.is_null() {
            CStr::from_ptr(name).to_string_lossy().into()
        } else {
            "unknown".into()
        }
    }
}

/// Whether the driver library is gpu-sim's. It does not initialise CUDA.
pub fn driver_is_simulated() -> bool {
    // SAFETY: loading the driver library runs only its own initialisers, and the symbol is not called.
    unsafe { sys::is_culib_present() && sys::culib().get::<*const c_void>("gpuSimVersion").is_ok() }
}

#[derive(Clone, Copy)]
pub struct Kernel(sys::CUfunction);

pub struct Card<'a> {
    device: sys::CUdevice,
    context: sys::CUcontext,
    /// One event behind each launch in flight.
    queue: Vec<sys::CUevent>,
    launches: usize,
    timer: [sys::CUevent; 2],
    on_progress: Box<dyn Fn() + 'a>,
}

impl<'a> Card<'a> {
    /// Makes the card's context current on this thread. `on_progress` is called as work finishes.
    pub fn open(uuid: &str, on_progress: impl Fn() + 'a) -> Result<Self, Ending> {
        Self::open_chosen(|| find(uuid), on_progress)
    }

    /// The first card that CUDA shows, as an ordinary program takes it.
    pub fn open_first() -> Result<Self, Ending> {
        let mut device = 0;
        Self::open_chosen(|| call!(cuDeviceGet(&mut device, 0)).map(|()| device), || {})
    }

    fn open_chosen(
        choose: impl FnOnce() -> Result<sys::CUdevice, Ending>,
        on_progress: impl Fn() + 'a,
    ) -> Result<Self, Ending> {
        initialise()?;
        let device = choose()?;
        let mut context = std::ptr::null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuCtxSetCurrent(context))?;
        let event = || {
            let mut event = std::ptr::null_mut();
            call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32))
                .map(|()| event)
        };
        let queue = (0..QUEUE_DEPTH).map(|_| event()).collect::<Result<_, _>>()?;
        Ok(Self {
            device,
            context,
            queue,
            launches: 0,
            timer: [event()?, event()?],
            on_progress: Box::new(on_progress),
        })
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32, Ending> {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, self.device)).map(|()| value.max(0) as u32)
    }

    /// For a process with two cards. Every other call acts on the one that is current.
    pub fn make_current(&self) -> Result<(), Ending> {
        call!(cuCtxSetCurrent(self.context))
    }

    /// Lets this card reach the other's memory, if it can. Otherwise copies go through the host.
    pub fn reach(&self, other: &Card<'_>) -> Result<bool, Ending> {
        let mut can = 0;
        call!(cuDeviceCanAccessPeer(&mut can, self.device, other.device))?;
        self.make_current()?;
        Ok(can == 1 && call!(cuCtxEnablePeerAccess(other.context, 0)).is_ok())
    }

    pub fn copy_to(&mut self, other: &Card<'_>, to: u64, from: u64, bytes: u64) -> Result<(), Ending> {
        call!(cuMemcpyPeer(to, other.context, from, self.context, bytes as usize))
    }

    /// Host memory that the card copies to and from at its link's full speed.
    pub fn pinned_words(&self, bytes: u64) -> Result<&'static mut [u64], Ending> {
        let (mut start, words) = (std::ptr::null_mut(), bytes as usize / 8);
        call!(cuMemHostAlloc(&mut start, 8 * words, 0))?;
        // SAFETY: the driver gave that many bytes, aligned to a page, and they are never freed.
        unsafe {
            start.cast::<u64>().write_bytes(0, words);
            Ok(std::slice::from_raw_parts_mut(start.cast(), words))
        }
    }

    /// sm_86 is 86.
    pub fn target(&self) -> Result<u32, Ending> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn sm_count(&self) -> Result<u32, Ending> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    pub fn l2_bytes(&self) -> Result<u64, Ending> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE).map(u64::from)
    }

    pub fn free_and_total_bytes(&self) -> Result<(u64, u64), Ending> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free as u64, total as u64))
    }

    pub fn load<const N: usize>(&self, ptx: &str, names: [&CStr; N]) -> Result<[Kernel; N], Ending> {
        let (ptx, mut module) = (CString::new(ptx).unwrap_or_default(), std::ptr::null_mut());
        call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
        let mut kernels = [Kernel(std::ptr::null_mut()); N];
        for (kernel, name) in kernels.iter_mut().zip(names) {
            call!(cuModuleGetFunction(&mut kernel.0, module, name.as_ptr()))?;
        }
        (self.on_progress)();
        Ok(kernels)
    }

    /// Straight from the driver, never from a pool.
    pub fn must_allocate(&self, bytes: u64) -> Result<u64, Ending> {
        let mut address = 0;
        let outcome = call!(cuMemAlloc_v2(&mut address, bytes as usize));
        (self.on_progress)();
        outcome.map(|()| address)
    }

    /// `None` when it does not fit.
    pub fn allocate(&self, bytes: u64) -> Result<Option<u64>, Ending> {
        match self.must_allocate(bytes) {
            Err(error) if error.cuda_error == Some(OUT_OF_MEMORY) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Queues a launch, after waiting for room. A 32-bit parameter is the low half of its word.
    pub fn launch(
        &mut self,
        kernel: Kernel,
        grid: [usize; 2],
        threads: u32,
        parameters: &[u64],
    ) -> Result<(), Ending> {
        let event = self.queue[self.launches % QUEUE_DEPTH];
        if self.launches >= QUEUE_DEPTH {
            self.wait_for(event)?;
        }
        self.launches += 1;
        let mut pointers: Vec<*mut c_void> =
            parameters.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect();
        let ([x, y], stream, extra) =
            (grid.map(|blocks| blocks as u32), std::ptr::null_mut(), std::ptr::null_mut());
        call!(cuLaunchKernel(kernel.0, x, y, 1, threads, 1, 1, 0, stream, pointers.as_mut_ptr(), extra))?;
        call!(cuEventRecord(event, stream))
    }

    fn wait_for(&self, event: sys::CUevent) -> Result<(), Ending> {
        call!(cuEventSynchronize(event))?;
        (self.on_progress)();
        Ok(())
    }

    /// Waits for every launch, oldest first, so that each one counts as progress.
    pub fn finish(&mut self) -> Result<(), Ending> {
        let pending = self.launches.saturating_sub(QUEUE_DEPTH)..std::mem::take(&mut self.launches);
        pending.into_iter().try_for_each(|launch| self.wait_for(self.queue[launch % QUEUE_DEPTH]))
    }

    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> Result<(), Ending> {
        self.finish()?;
        call!(cuMemcpyHtoD_v2(address, values.as_ptr().cast(), size_of_val(values)))
    }

    pub fn read<T: Pod>(&mut self, address: u64, count: usize) -> Result<Vec<T>, Ending> {
        let mut values = vec![T::zeroed(); count];
        self.read_into(address, &mut values).map(|()| values)
    }

    pub fn read_into<T: Pod>(&mut self, address: u64, values: &mut [T]) -> Result<(), Ending> {
        self.finish()?;
        call!(cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), address, size_of_val(values)))
    }

    /// Queues a copy within the card.
    pub fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<(), Ending> {
        call!(cuMemcpyDtoD_v2(to, from, bytes as usize))
    }

    pub fn start_timer(&mut self) -> Result<(), Ending> {
        call!(cuEventRecord(self.timer[0], std::ptr::null_mut()))
    }

    /// Waits for the work since `start_timer`, and gives its time by the card's own clock.
    pub fn stop_timer(&mut self) -> Result<Duration, Ending> {
        self.mark_time()?;
        self.marked_time()
    }

    /// Stops the timer without waiting, for a host that has work of its own meanwhile.
    pub fn mark_time(&mut self) -> Result<(), Ending> {
        call!(cuEventRecord(self.timer[1], std::ptr::null_mut()))
    }

    pub fn marked_time(&mut self) -> Result<Duration, Ending> {
        let ([start, end], mut milliseconds) = (self.timer, 0.0);
        self.finish()?;
        self.wait_for(end)?;
        call!(cuEventElapsedTime(&mut milliseconds, start, end))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

fn initialise() -> Result<(), Ending> {
    // SAFETY: it only tries to load the library. Without this check cudarc panics.
    if !unsafe { sys::is_culib_present() } {
        return Err(Ending::new(ending::Kind::Setup, "the CUDA driver library, libcuda.so.1, was not found")
            .with_remedy("Install the driver's compute libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."));
    }
    call!(cuInit(0))
}

/// Each with its UUID as NVML writes it.
fn devices() -> Result<Vec<(sys::CUdevice, String)>, Ending> {
    let mut count = 0;
    call!(cuDeviceGetCount(&mut count))?;
    let describe = |ordinal| {
        let (mut device, mut found) = (0, sys::CUuuid { bytes: [0; 16] });
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetUuid(&mut found, device))?;
        let hex = found.bytes.map(|byte| format!("{byte:02x}")).concat();
        Ok((
            device,
            format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")),
        ))
    };
    (0..count).map(describe).collect()
}

/// The cards that `CUDA_VISIBLE_DEVICES` leaves. Only CUDA knows which its numbers mean.
pub fn visible_uuids() -> Result<Vec<String>, Ending> {
    const NO_DEVICE: u32 = 100;
    match initialise() {
        Err(error) if error.cuda_error == Some(NO_DEVICE) => Ok(Vec::new()),
        started => Ok(started.and_then(|()| devices())?.into_iter().map(|it| it.1).collect()),
    }
}

/// CUDA and NVML number cards differently, so only the UUID says which is which.
fn find(uuid: &str) -> Result<sys::CUdevice, Ending> {
    devices()?.into_iter().find(|it| it.1 == uuid).map(|it| it.0).ok_or_else(|| {
        Ending::new(ending::Kind::Setup, "NVML lists the card, but CUDA does not")
            .with_remedy("Check that the agent may open the card's /dev/nvidia* file.")
    })
}
