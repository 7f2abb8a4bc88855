//! NCCL, loaded at run time. The signatures and numbers are those of `nccl.h`.
#![allow(unsafe_code, reason = "the NCCL boundary")]

use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;
use stress_kernels::gpu::Card;

const FILE_NAME: &str = "libnccl.so.2";
/// The library is looked for here, after the loader's own path.
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64";

const SUCCESS: u32 = 0;
const IN_PROGRESS: u32 = 7;
const TIMEOUT: u32 = 8;
const UINT32: c_int = 3;
const SUM: c_int = 0;
const ID_BYTES: usize = 128;

type Handle = *mut c_void;

/// `ncclUniqueId`, by which the ranks of one communicator find each other.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct UniqueId(pub [u8; ID_BYTES]);

impl UniqueId {
    pub(super) fn to_hex(self) -> String {
        self.0.map(|byte| format!("{byte:02x}")).concat()
    }

    pub(super) fn from_hex(text: &str) -> Option<Self> {
        let (pairs, []) = text.as_bytes().as_chunks::<2>() else {
            return None;
        };
        let digit = |letter: u8| char::from(letter).to_digit(16);
        let byte = |&[high, low]: &[u8; 2]| Some((16 * digit(high)? + digit(low)?) as u8);
        let bytes: Vec<u8> = pairs.iter().map(byte).collect::<Option<_>>()?;
        bytes.try_into().ok().map(Self)
    }
}

/// A call of NCCL that failed, or never finished.
#[derive(Debug, PartialEq)]
pub(super) struct NcclError {
    /// An `ncclResult_t`.
    pub code: u32,
    /// A clause that says what happened.
    pub detail: String,
}

impl NcclError {
    pub(super) fn timeout(detail: String) -> Self {
        Self {
            code: TIMEOUT,
            detail,
        }
    }
}

/// The library's functions. It is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Nccl {
    get_version: unsafe extern "C" fn(*mut c_int) -> u32,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> u32,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> u32,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> u32,
    get_async_error: unsafe extern "C" fn(Handle, *mut u32) -> u32,
    destroy: unsafe extern "C" fn(Handle) -> u32,
    get_error_string: unsafe extern "C" fn(u32) -> *const c_char,
    /// NCCL has it from 2.13 on.
    get_last_error: Option<unsafe extern "C" fn(Handle) -> *const c_char>,
}

fn open() -> Result<Library, String> {
    // SAFETY: it is NVIDIA's library, whose initialisers are sound.
    let load = |path: &str| unsafe { Library::new(path) };
    let error = match load(FILE_NAME) {
        Ok(library) => return Ok(library),
        Err(error) => error,
    };
    load(&format!("{TOOLKIT_FOLDER}/{FILE_NAME}")).map_err(|_| {
        let words = error.source().unwrap_or(&error).to_string();
        // The loader gives no number. Where a dependency is missing, its words name that instead.
        if words.contains(FILE_NAME) && words.contains("No such file") {
            format!("{FILE_NAME} was not found on the agent's library path")
        } else {
            format!("{FILE_NAME} could not be loaded: {words}")
        }
    })
}

/// # Safety
/// `F` must be the function's signature.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller gives the signature, and the library is never unloaded.
    match unsafe { library.get::<F>(name) } {
        Ok(symbol) => Ok(*symbol),
        Err(_) => Err(format!("{FILE_NAME} is too old to have {name}")),
    }
}

/// # Safety
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller gives a C string.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().trim().into()
}

impl Nccl {
    /// Loads the library. The error is a clause that says why the node has none to use.
    pub(super) fn load() -> Result<Self, String> {
        let library = Box::leak(Box::new(open()?));
        // SAFETY: each field's type is the signature in nccl.h. An enum is its number there, and
        // an address on a card is a 64-bit pointer.
        unsafe {
            Ok(Self {
                get_version: function(library, "ncclGetVersion")?,
                get_unique_id: function(library, "ncclGetUniqueId")?,
                init_rank: function(library, "ncclCommInitRank")?,
                all_reduce: function(library, "ncclAllReduce")?,
                get_async_error: function(library, "ncclCommGetAsyncError")?,
                destroy: function(library, "ncclCommDestroy")?,
                get_error_string: function(library, "ncclGetErrorString")?,
                get_last_error: function(library, "ncclGetLastError").ok(),
            })
        }
    }

    /// Turns a result code into an error with NCCL's own words.
    fn check(self, call: &str, code: u32) -> Result<(), NcclError> {
        if code == SUCCESS {
            return Ok(());
        }
        // SAFETY: it takes any number, and gives a static C string.
        let meaning = unsafe { text((self.get_error_string)(code)) };
        // Some of these go on to advise a rerun with NCCL_DEBUG, which the finding does itself.
        let meaning = meaning.split(['(', '-']).next().unwrap_or_default().trim();
        let mut detail = format!("{call} gave NCCL error {code} ({meaning})");

        // SAFETY: it ignores the communicator, and gives a C string in a static buffer.
        let last_error = (self.get_last_error).map(|get| unsafe { text(get(null_mut())) });
        if let Some(words) = last_error.filter(|words| !words.is_empty()) {
            detail += &format!(": {words}");
        }
        Err(NcclError { code, detail })
    }

    /// Its version, where 22705 means 2.27.5.
    pub(super) fn version(self) -> Result<u32, NcclError> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        let code = unsafe { (self.get_version)(&mut version) };
        self.check("ncclGetVersion", code)?;
        Ok(version.max(0) as u32)
    }

    /// Starts the listener at which the ranks meet, and gives its address and secret.
    pub(super) fn unique_id(self) -> Result<UniqueId, NcclError> {
        let mut id = UniqueId([0; ID_BYTES]);
        // SAFETY: the pointer is to a live id.
        let code = unsafe { (self.get_unique_id)(&mut id) };
        self.check("ncclGetUniqueId", code)?;
        Ok(id)
    }

    /// Makes the thread's current card a rank. It returns once all ranks have called it.
    pub(super) fn join(self, id: UniqueId, rank: u32, ranks: u32) -> Result<Comm, NcclError> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle, and NCCL checks the two numbers.
        let code = unsafe { (self.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        self.check("ncclCommInitRank", code)?;
        Ok(Comm { nccl: self, handle })
    }
}

/// One rank's communicator. Unless it is destroyed, it lasts until the worker ends.
pub(super) struct Comm {
    nccl: Nccl,
    handle: Handle,
}

// SAFETY: NCCL lets any thread use a communicator.
unsafe impl Send for Comm {}
// SAFETY: only its rank's thread queues work on it. Another may ask for its error meanwhile.
unsafe impl Sync for Comm {}

impl Comm {
    /// Queues the sum of all ranks' 32-bit words at `from`, to be written at `to`.
    pub(super) fn all_reduce(
        &self,
        card: &Card<'_>,
        from: u64,
        to: u64,
        words: usize,
    ) -> Result<(), NcclError> {
        let stream = card.stream().cast();
        // SAFETY: the handles are live. The two addresses are the card's, and no host memory.
        let code =
            unsafe { (self.nccl.all_reduce)(from, to, words, UINT32, SUM, self.handle, stream) };
        self.nccl.check("ncclAllReduce", code)
    }

    /// Fails if NCCL's own threads have met an error. The work in its stream then never ends.
    pub(super) fn check_async_error(&self) -> Result<(), NcclError> {
        let mut state = SUCCESS;
        // SAFETY: the handle is live, and so is the integer.
        let code = unsafe { (self.nccl.get_async_error)(self.handle, &mut state) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        if state == IN_PROGRESS {
            return Ok(());
        }
        self.nccl.check("the all-reduce", state)
    }

    /// Waits until all that this rank owes the others has been sent.
    pub(super) fn destroy(self) {
        // SAFETY: the handle is live, and this is its last use.
        unsafe { (self.nccl.destroy)(self.handle) };
    }
}

/// Sets or removes an environment variable, which is the only way to give NCCL most settings.
///
/// It is for a worker that has loaded neither CUDA nor NCCL yet.
pub(super) fn set_variable(name: &str, value: Option<&str>) {
    // SAFETY: such a worker's one other thread only reads from its pipe.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}
