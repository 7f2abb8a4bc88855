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
        // SAFETY: it only tries to load the library. Without this check cudarc panics.
        if !unsafe { sys::is_culib_present() } {
            return Err(Ending::new(ending::Kind::Setup, "the CUDA driver library, libcuda.so.1, was not found")
                .with_remedy("Install the driver's compute libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."));
        }
        call!(cuInit(0))?;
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
        self.finish()?;
        let mut values = vec![T::zeroed(); count];
        call!(cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), address, count * size_of::<T>())).map(|()| values)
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
        let ([start, end], mut milliseconds) = (self.timer, 0.0);
        call!(cuEventRecord(end, std::ptr::null_mut()))?;
        self.finish()?;
        self.wait_for(end)?;
        call!(cuEventElapsedTime(&mut milliseconds, start, end))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

/// CUDA and NVML number cards differently, so only the UUID says which is which.
fn find(uuid: &str) -> Result<sys::CUdevice, Ending> {
    let (wanted, mut count) = (uuid.trim_start_matches("GPU-").replace('-', ""), 0);
    call!(cuDeviceGetCount(&mut count))?;
    for ordinal in 0..count {
        let (mut device, mut found) = (0, sys::CUuuid { bytes: [0; 16] });
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetUuid(&mut found, device))?;
        if found.bytes.map(|byte| format!("{byte:02x}")).concat() == wanted {
            return Ok(device);
        }
    }
    Err(Ending::new(ending::Kind::Setup, "NVML lists the card, but CUDA does not")
        .with_remedy("Check that the agent may open the card's /dev/nvidia* file."))
}
