//! One stream of work on one card, as safe calls over the CUDA driver.
//!
//! Nothing is ever freed, because a worker's exit does that.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use fleet_proto::Ending;

use super::driver::{call, find, initialise};
use super::driver_error::OUT_OF_MEMORY;

/// How many launches are queued ahead. The shortest take a quarter of a millisecond, and a busy
/// host may wake this thread several milliseconds late.
const QUEUE_DEPTH: usize = 32;

/// A kernel that has been loaded, and can be launched.
#[derive(Clone, Copy)]
pub struct Kernel(sys::CUfunction);

// SAFETY: a function's handle is valid on every thread of the process, and is never freed.
unsafe impl Send for Kernel {}
// SAFETY: as for `Send`. Launching does not change it.
unsafe impl Sync for Kernel {}

/// How many blocks a launch has.
#[derive(Clone, Copy)]
pub struct Grid {
    /// The number of blocks along x.
    pub columns: usize,
    /// The number of blocks along y.
    pub rows: usize,
}

impl Grid {
    /// A grid with one row of this many blocks.
    pub fn line(blocks: usize) -> Self {
        Self {
            columns: blocks,
            rows: 1,
        }
    }
}

/// How much memory a card has.
#[derive(Clone, Copy)]
pub struct MemoryInfo {
    /// What no process has allocated.
    pub free_bytes: u64,
    /// All that CUDA can allocate on it.
    pub total_bytes: u64,
}

/// A CUDA stream on one card.
pub struct Card<'a> {
    device: sys::CUdevice,
    context: sys::CUcontext,
    stream: sys::CUstream,
    /// One event behind each launch in flight.
    queue: Vec<sys::CUevent>,
    /// How many pieces of work have been queued since the last wait for all of them.
    launches: usize,
    /// The start and the end of each timed stretch, of which the first `marks` are in use.
    timers: Vec<sys::CUevent>,
    marks: usize,
    on_progress: Arc<dyn Fn() + Send + Sync + 'a>,
}

// SAFETY: the driver's handles may be used on any thread, and a call there fails unless the context
// is current.
unsafe impl Send for Card<'_> {}

/// An address in one card's memory, as another card needs it for a copy.
#[derive(Clone, Copy)]
pub(crate) struct FarMemory {
    context: usize,
    address: u64,
}

fn new_event() -> Result<sys::CUevent, Ending> {
    let mut event = std::ptr::null_mut();
    call!(cuEventCreate(
        &mut event,
        sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
    ))?;
    Ok(event)
}

impl<'a> Card<'a> {
    /// Opens the card with this UUID, and makes its context current on this thread.
    ///
    /// `on_progress` is called whenever some work finishes.
    pub fn open(uuid: &str, on_progress: impl Fn() + Send + Sync + 'a) -> Result<Self, Ending> {
        Self::open_chosen(|| find(uuid), on_progress)
    }

    /// Opens the first card that CUDA shows, as an ordinary program does.
    pub fn open_first() -> Result<Self, Ending> {
        let first_device = || {
            let mut device = 0;
            call!(cuDeviceGet(&mut device, 0))?;
            Ok(device)
        };
        Self::open_chosen(first_device, || {})
    }

    fn open_chosen(
        choose: impl FnOnce() -> Result<sys::CUdevice, Ending>,
        on_progress: impl Fn() + Send + Sync + 'a,
    ) -> Result<Self, Ending> {
        initialise()?;
        let device = choose()?;
        let mut context = std::ptr::null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuCtxSetCurrent(context))?;
        Self::with_stream(device, context, Arc::new(on_progress))
    }

    fn with_stream(
        device: sys::CUdevice,
        context: sys::CUcontext,
        on_progress: Arc<dyn Fn() + Send + Sync + 'a>,
    ) -> Result<Self, Ending> {
        let mut stream = std::ptr::null_mut();
        call!(cuStreamCreate(
            &mut stream,
            sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
        ))?;
        let queue = (0..QUEUE_DEPTH)
            .map(|_| new_event())
            .collect::<Result<_, _>>()?;
        Ok(Self {
            device,
            context,
            stream,
            queue,
            launches: 0,
            timers: Vec::new(),
            marks: 0,
            on_progress,
        })
    }

    /// The same card, with a stream whose work runs beside this one's.
    pub fn second_stream(&self) -> Result<Self, Ending> {
        Self::with_stream(self.device, self.context, self.on_progress.clone())
    }

    /// The stream itself, for a library that is to queue its work on it.
    pub fn stream(&self) -> sys::CUstream {
        self.stream
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32, Ending> {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, self.device))?;
        Ok(value.max(0) as u32)
    }

    /// Makes this the card that the thread's calls act on. A new thread needs that, and so does a
    /// process with two cards.
    pub fn make_current(&self) -> Result<(), Ending> {
        call!(cuCtxSetCurrent(self.context))
    }

    /// Lets this card reach the other's memory, and says whether it can. If not, copies between
    /// them go through the host.
    pub fn reach(&self, other: &Card<'_>) -> Result<bool, Ending> {
        let mut is_possible = 0;
        call!(cuDeviceCanAccessPeer(
            &mut is_possible,
            self.device,
            other.device
        ))?;
        self.make_current()?;
        Ok(is_possible == 1 && call!(cuCtxEnablePeerAccess(other.context, 0)).is_ok())
    }

    /// Queues a copy from another card's memory into this one's.
    pub(crate) fn fetch(&mut self, to: u64, from: FarMemory, bytes: u64) -> Result<(), Ending> {
        let context = self.context;
        let far_context = from.context as sys::CUcontext;
        self.enqueue(|stream| {
            call!(cuMemcpyPeerAsync(
                to,
                context,
                from.address,
                far_context,
                bytes as usize,
                stream
            ))
        })
    }

    /// An address of this card, for another card to fetch from.
    pub(crate) fn offer(&self, address: u64) -> FarMemory {
        FarMemory {
            context: self.context as usize,
            address,
        }
    }

    /// Host memory that the card copies to and from at its link's full speed.
    pub fn pinned_words(&self, bytes: u64) -> Result<&'static mut [u64], Ending> {
        let mut start = std::ptr::null_mut();
        let words = bytes as usize / size_of::<u64>();
        call!(cuMemHostAlloc(&mut start, words * size_of::<u64>(), 0))?;
        // SAFETY: the driver gave that many bytes, aligned to a page, and they are never freed.
        unsafe {
            start.cast::<u64>().write_bytes(0, words);
            Ok(std::slice::from_raw_parts_mut(start.cast(), words))
        }
    }

    /// The card's compute capability, where 86 means 8.6.
    pub fn target(&self) -> Result<u32, Ending> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(10 * major + minor)
    }

    /// How many SMs the card has.
    pub fn sm_count(&self) -> Result<u32, Ending> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The size of the card's L2 cache.
    pub fn l2_bytes(&self) -> Result<u64, Ending> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
            .map(u64::from)
    }

    /// How much memory the card has, and how much of it is free now.
    pub fn memory_info(&self) -> Result<MemoryInfo, Ending> {
        let mut free = 0;
        let mut total = 0;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(MemoryInfo {
            free_bytes: free as u64,
            total_bytes: total as u64,
        })
    }

    /// Compiles a module of PTX, and returns its kernels with these names.
    pub fn load<const N: usize>(
        &self,
        ptx: &str,
        names: [&CStr; N],
    ) -> Result<[Kernel; N], Ending> {
        let ptx = CString::new(ptx).unwrap_or_default();
        let mut module = std::ptr::null_mut();
        call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
        let mut kernels = [Kernel(std::ptr::null_mut()); N];
        for (kernel, name) in kernels.iter_mut().zip(names) {
            call!(cuModuleGetFunction(&mut kernel.0, module, name.as_ptr()))?;
        }
        (self.on_progress)();
        Ok(kernels)
    }

    /// Allocates device memory, straight from the driver and never from a pool, and returns its
    /// address.
    pub fn must_allocate(&self, bytes: u64) -> Result<u64, Ending> {
        let mut address = 0;
        let outcome = call!(cuMemAlloc_v2(&mut address, bytes as usize));
        (self.on_progress)();
        outcome.map(|()| address)
    }

    /// The same as [`Self::must_allocate`], but gives `None` if the card has no room.
    pub fn allocate(&self, bytes: u64) -> Result<Option<u64>, Ending> {
        match self.must_allocate(bytes) {
            Err(error) if error.cuda_error == Some(OUT_OF_MEMORY) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Queues one piece of work on the stream, after waiting for room.
    pub(super) fn enqueue(
        &mut self,
        work: impl FnOnce(sys::CUstream) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        let event = self.queue[self.launches % QUEUE_DEPTH];
        if self.launches >= QUEUE_DEPTH {
            self.wait_for(event)?;
        }
        self.launches += 1;
        work(self.stream)?;
        call!(cuEventRecord(event, self.stream))
    }

    /// Queues a launch with this many threads in each block. A 32-bit parameter is the low half of
    /// its word.
    pub fn launch(
        &mut self,
        kernel: Kernel,
        grid: Grid,
        threads: u32,
        parameters: &[u64],
    ) -> Result<(), Ending> {
        let mut pointers: Vec<*mut c_void> = parameters
            .iter()
            .map(|word| std::ptr::from_ref(word).cast_mut().cast())
            .collect();
        let dynamic_shared_bytes = 0;
        let no_extras = std::ptr::null_mut();
        self.enqueue(|stream| {
            call!(cuLaunchKernel(
                kernel.0,
                grid.columns as u32,
                grid.rows as u32,
                1,
                threads,
                1,
                1,
                dynamic_shared_bytes,
                stream,
                pointers.as_mut_ptr(),
                no_extras
            ))
        })
    }

    fn wait_for(&self, event: sys::CUevent) -> Result<(), Ending> {
        call!(cuEventSynchronize(event))?;
        (self.on_progress)();
        Ok(())
    }

    /// Waits for every launch, oldest first, so that each one counts as progress.
    pub fn finish(&mut self) -> Result<(), Ending> {
        let launches = std::mem::take(&mut self.launches);
        for launch in launches.saturating_sub(QUEUE_DEPTH)..launches {
            self.wait_for(self.queue[launch % QUEUE_DEPTH])?;
        }
        Ok(())
    }

    /// Copies values to the card, after all earlier work, and waits for the copy.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> Result<(), Ending> {
        self.finish()?;
        let bytes = size_of_val(values);
        self.enqueue(|stream| {
            call!(cuMemcpyHtoDAsync_v2(
                address,
                values.as_ptr().cast(),
                bytes,
                stream
            ))
        })?;
        self.finish()
    }

    /// Copies `count` values from the card, after all earlier work.
    pub fn read<T: Pod>(&mut self, address: u64, count: usize) -> Result<Vec<T>, Ending> {
        let mut values = vec![T::zeroed(); count];
        self.read_into(address, &mut values)?;
        Ok(values)
    }

    /// The same as [`Self::read`], into a buffer that the caller has.
    pub fn read_into<T: Pod>(&mut self, address: u64, values: &mut [T]) -> Result<(), Ending> {
        self.finish()?;
        let bytes = size_of_val(values);
        self.enqueue(|stream| {
            call!(cuMemcpyDtoHAsync_v2(
                values.as_mut_ptr().cast(),
                address,
                bytes,
                stream
            ))
        })?;
        self.finish()
    }

    /// Queues a copy within the card.
    pub fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<(), Ending> {
        self.enqueue(|stream| call!(cuMemcpyDtoDAsync_v2(to, from, bytes as usize, stream)))
    }

    /// Counts what `work` queues towards the next [`Self::take_time`]. It does not wait.
    pub fn timed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Ending>,
    ) -> Result<T, Ending> {
        self.mark_time()?;
        let outcome = work(self);
        self.mark_time()?;
        outcome
    }

    /// Starts a timed stretch, or ends the one that is open.
    pub(super) fn mark_time(&mut self) -> Result<(), Ending> {
        if self.marks == self.timers.len() {
            self.timers.push(new_event()?);
        }
        self.marks += 1;
        call!(cuEventRecord(self.timers[self.marks - 1], self.stream))
    }

    /// Waits for all work, and gives the time of its timed stretches by the card's own clock.
    pub fn take_time(&mut self) -> Result<Duration, Ending> {
        let marks = std::mem::take(&mut self.marks);
        self.finish()?;
        let mut total_ms = 0.0;
        for &[start, end] in self.timers[..marks].as_chunks().0 {
            let mut milliseconds = 0.0;
            self.wait_for(end)?;
            call!(cuEventElapsedTime(&mut milliseconds, start, end))?;
            total_ms += f64::from(milliseconds);
        }
        Ok(Duration::try_from_secs_f64(total_ms / 1000.0).unwrap_or_default())
    }
}
