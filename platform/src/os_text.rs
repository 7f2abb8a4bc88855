//! Paths and environment variables as bytes, for messages that must carry them unchanged.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The bytes of a path or a variable, which need not be UTF-8.
pub fn to_bytes(text: &OsStr) -> Vec<u8> {
    text.as_bytes().to_vec()
}

/// The path or variable that [`to_bytes`] gave these bytes for.
pub fn from_bytes(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).to_owned()
}
