//! CUDA's error numbers, and their names.

use std::ffi::CStr;

/// Defines a constant for each error, and the function [`name`].
macro_rules! errors {
    ($($constant:ident = $number:literal,)*) => {
        $(
            #[doc = concat!("The number of `CUDA_ERROR_", stringify!($constant), "`.")]
            pub const $constant: u32 = $number;
        )*

        /// CUDA's name for a status, if it is one that the simulator gives.
        pub fn name(status: u32) -> Option<&'static CStr> {
            let name = match status {
                0 => "CUDA_SUCCESS\0",
                $($constant => concat!("CUDA_ERROR_", stringify!($constant), "\0"),)*
                _ => return None,
            };
            CStr::from_bytes_with_nul(name.as_bytes()).ok()
        }
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    ECC_UNCORRECTABLE = 214,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    UNKNOWN = 999,
}
