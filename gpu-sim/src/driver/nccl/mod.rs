//! The functions of `libnccl.so.2`, for one collective: an all-reduce that sums 32-bit words.
#![allow(unsafe_code, non_snake_case, reason = "the NCCL boundary")]

mod exchange;
mod rank;

use std::ffi::{CString, c_char};
use std::sync::{Arc, Mutex};

use self::rank::Rank;
use super::context::Job;
use super::cuda::current;
use super::{NODE, Out, Status, export, lock, require, write_out};

const UNHANDLED_CUDA_ERROR: u32 = 1;
const SYSTEM_ERROR: u32 = 2;
const INVALID_ARGUMENT: u32 = 4;
const INVALID_USAGE: u32 = 5;
const REMOTE_ERROR: u32 = 6;

const UINT32: u32 = 3;
const SUM: u32 = 0;

/// This is `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// The ranks that this process has made. A handle is an index plus one.
static RANKS: Mutex<Vec<Option<Arc<Rank>>>> = Mutex::new(Vec::new());
/// The words of every error so far. They are all kept, since a caller may still be reading one.
static ERRORS: Mutex<Vec<CString>> = Mutex::new(Vec::new());

/// Keeps the words for `ncclGetLastError`, and returns the code.
fn error(code: u32, words: impl Into<String>) -> u32 {
    lock(&ERRORS).push(CString::new(words.into()).unwrap_or_default());
    code
}

fn give<T>(out: Out<'_, T>, value: T) -> Status {
    write_out(out, value, INVALID_ARGUMENT)
}

fn rank(handle: usize) -> Status<Arc<Rank>> {
    let found = lock(&RANKS).get(handle.wrapping_sub(1)).cloned();
    found.flatten().ok_or(INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: u32) -> *const c_char {
    let meaning = match code {
        0 => c"no error",
        UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        3 => c"internal error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    };
    meaning.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_handle: usize) -> *const c_char {
    let errors = lock(&ERRORS);
    errors.last().map_or(c"".as_ptr(), |words| words.as_ptr())
}

export! {
    fn ncclGetVersion(version: Out<'_, u32>) {
        let of_node = NODE.as_ref().and_then(|node| node.spec.nccl);
        give(version, of_node.ok_or(INVALID_USAGE)?.number())
    }

    fn ncclGetUniqueId(id: Out<'_, UniqueId>) {
        give(id, exchange::create()?)
    }

    fn ncclCommInitRank(handle: Out<'_, usize>, ranks: i32, id: UniqueId, number: i32) {
        require((0..ranks).contains(&number), INVALID_ARGUMENT)?;
        let context = current().map_err(|_| UNHANDLED_CUDA_ERROR)?;
        let rank = Rank::join(context, id, number as usize, ranks as usize)?;
        let mut all = lock(&RANKS);
        all.push(Some(Arc::new(rank)));
        give(handle, all.len())
    }

    fn ncclAllReduce(
        from: u64, to: u64, words: usize,
        element: u32, operation: u32,
        handle: usize,
        stream: usize,
    ) {
        require(element == UINT32 && operation == SUM, INVALID_ARGUMENT)?;
        let rank = rank(handle)?;
        let context = rank.context.clone();
        let job: Job = Box::new(move |_, _| rank.all_reduce(from, to, words));
        context.queue_library_kernel(stream, job).map_err(|_| UNHANDLED_CUDA_ERROR)
    }

    fn ncclCommGetAsyncError(handle: usize, state: Out<'_, u32>) {
        give(state, rank(handle)?.async_error())
    }

    fn ncclCommDestroy(handle: usize) {
        rank(handle)?.leave();
        lock(&RANKS)[handle - 1] = None;
        Ok(())
    }
}
