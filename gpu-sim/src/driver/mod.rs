//! The C functions that stand in for NVIDIA's two driver libraries, cuBLASLt and NCCL.
//!
//! CUDA is in [`cuda`] and [`link`], on top of a [`context`], whose kernels run on [`silicon`] and
//! [`memory`]. NVML is in [`nvml`], [`thermal`], [`health`] and [`events`]. The exported functions
//! do what NVIDIA's manuals say of those with the same names.

mod context;
mod cublas;
mod cuda;
mod cuda_error;
mod events;
mod health;
mod link;
mod memory;
mod nccl;
mod nvml;
mod silicon;
mod thermal;

use std::mem::MaybeUninit;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::node::Node;

/// The node that this process is on, if it is on one.
static NODE: LazyLock<Option<Node>> = LazyLock::new(Node::of_this_process);

/// A call's status: `Err` holds the library's own error number.
type Status<T = ()> = Result<T, u32>;

/// The status of a call that has worked, in all of the libraries.
const SUCCESS: u32 = 0;

/// A pointer to the caller's result, which may be null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Exports functions whose bodies give a `Status`.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> u32 {
            fn body($($parameter: $type),*) -> Status $body
            body($($parameter),*).err().unwrap_or($crate::driver::SUCCESS)
        }
    )*};
}
use export;

/// Fails with that error unless the condition holds.
fn require(condition: bool, error: u32) -> Status {
    if condition { Ok(()) } else { Err(error) }
}

/// Writes the caller's result, or fails with `if_null` where its pointer is null.
fn write_out<T>(out: Out<'_, T>, value: T, if_null: u32) -> Status {
    out.ok_or(if_null)?.write(value);
    Ok(())
}

/// Locks a mutex even if it is poisoned, since a panic must not cross into the caller's C.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hangs the calling thread, as a sick card does.
fn block_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}
