//! The registered memory that bursts pass through, on the host or on a GPU.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Gpu};
use memmap2::{Advice, MmapMut};
use stress_kernels::gpu::Card;

use super::{Adapter, abi};
use crate::pattern::WORD_BYTES;
use crate::verbs::setup;
use crate::verbs::wire::{Buffer, Region};

/// The largest burst. At 400 Gbit/s it takes 670 µs, of which the round trip at its end is 1%.
pub(in crate::verbs) const BUFFER_BYTES: usize = 32 << 20;
const BUFFER_WORDS: usize = BUFFER_BYTES / WORD_BYTES;
/// Some hosts reach the link's rate only with relaxed ordering, which NCCL uses too. The message
/// after a burst is ordered strictly, so it still arrives after the data.
const ACCESS: u32 =
    abi::IBV_ACCESS_LOCAL_WRITE | abi::IBV_ACCESS_REMOTE_WRITE | abi::IBV_ACCESS_RELAXED_ORDERING;

/// Host memory that the adapter reads and writes behind the compiler's back.
pub(super) struct Registered {
    pub words: *mut u64,
    pub region: Region,
}

impl Registered {
    pub(super) fn new(adapter: &Adapter, bytes: usize, access: u32) -> Result<Self, Ending> {
        let map = MmapMut::map_anon(bytes)
            .map_err(|error| Ending::new(Kind::ToolFailed, format!("no memory: {error}")))?;
        // With huge pages the adapter has fewer addresses to translate.
        map.advise(Advice::HugePage).ok();
        let words: *mut u64 = Box::leak(Box::new(map)).as_mut_ptr().cast();
        // SAFETY: the memory is leaked, and is borrowed only between the adapter's writes.
        let region = unsafe { adapter.register(words as u64, bytes, access) }
            .map_err(|error| setup::refused(&adapter.name, "ibv_reg_mr", &error))?;
        Ok(Self { words, region })
    }
}

pub(in crate::verbs) struct HostBuffer(Registered);

impl HostBuffer {
    pub(in crate::verbs) fn new(adapter: &Adapter) -> Result<Self, Ending> {
        Registered::new(adapter, BUFFER_BYTES, ACCESS).map(Self)
    }

    fn first(&mut self, words: usize) -> &mut [u64] {
        // SAFETY: the mapping has that many words. The partner writes only after `Ready`, which is
        // not sent while they are borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.0.words, words.min(BUFFER_WORDS)) }
    }
}

impl Buffer for HostBuffer {
    fn region(&self) -> Region {
        self.0.region
    }

    fn capacity(&self) -> usize {
        BUFFER_WORDS
    }

    fn store(&mut self, words: usize, fill: &dyn Fn(&mut [u64])) -> Result<(), Ending> {
        fill(self.first(words));
        Ok(())
    }

    fn load(&mut self, words: usize) -> Result<&[u64], Ending> {
        Ok(self.first(words))
    }
}

/// GPU memory. Its words are made and checked on the host, and copied between bursts.
pub(in crate::verbs) struct GpuBuffer {
    card: Card<'static>,
    region: Region,
    on_host: &'static mut [u64],
}

impl GpuBuffer {
    /// The error is a clause that says why the adapter cannot use the card's memory.
    pub(in crate::verbs) fn new(adapter: &Adapter, gpu: &Gpu) -> Result<Self, String> {
        let detail = |ending: Ending| ending.detail;
        let card = Card::open(&gpu.uuid, || {}).map_err(detail)?;
        let address = card.must_allocate(BUFFER_BYTES as u64).map_err(detail)?;
        let region = register_gpu_memory(adapter, address)?;
        let on_host = card.pinned_words(BUFFER_BYTES as u64).map_err(detail)?;
        Ok(Self {
            card,
            region,
            on_host,
        })
    }
}

fn register_gpu_memory(adapter: &Adapter, address: u64) -> Result<Region, String> {
    let register =
        |file: OwnedFd| adapter.register_dma_buf(file.as_fd(), address, BUFFER_BYTES, ACCESS);
    let dma_buf_error = match export_dma_buf(address).and_then(register) {
        Ok(region) => return Ok(region),
        Err(error) => error,
    };
    // SAFETY: a card's memory is never freed, and the host cannot borrow it.
    unsafe { adapter.register(address, BUFFER_BYTES, ACCESS) }.map_err(|peer_error| {
        format!(
            "{} can register GPU memory neither as a dma-buf ({dma_buf_error}) nor through \
             nvidia-peermem ({peer_error})",
            adapter.name
        )
    })
}

/// Asks the CUDA driver for the buffer at `address` as a dma-buf. Drivers before 515 lack the call.
fn export_dma_buf(address: u64) -> io::Result<OwnedFd> {
    type GetHandle = unsafe extern "C" fn(*mut c_int, u64, usize, u32, u64) -> u32;
    const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: u32 = 1;
    const NO_FLAGS: u64 = 0;

    let lacking = |_| io::Error::other("the CUDA driver cannot export one");
    let mut file = -1;
    // SAFETY: the library is loaded already, and this is the signature in cuda.h. On success the
    // descriptor is new, and ours to close.
    unsafe {
        let cuda = libloading::Library::new("libcuda.so.1").map_err(lacking)?;
        let get_handle = cuda.get::<GetHandle>("cuMemGetHandleForAddressRange");
        let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        match get_handle.map_err(lacking)?(&mut file, address, BUFFER_BYTES, kind, NO_FLAGS) {
            0 if file >= 0 => Ok(OwnedFd::from_raw_fd(file)),
            code => Err(io::Error::other(format!("CUDA error {code}"))),
        }
    }
}

impl Buffer for GpuBuffer {
    fn region(&self) -> Region {
        self.region
    }

    fn capacity(&self) -> usize {
        BUFFER_WORDS
    }

    fn store(&mut self, words: usize, fill: &dyn Fn(&mut [u64])) -> Result<(), Ending> {
        let burst = &mut self.on_host[..words.min(BUFFER_WORDS)];
        fill(burst);
        self.card.write(self.region.address, burst)
    }

    fn load(&mut self, words: usize) -> Result<&[u64], Ending> {
        let burst = &mut self.on_host[..words.min(BUFFER_WORDS)];
        self.card.read_into(self.region.address, burst)?;
        Ok(burst)
    }
}
