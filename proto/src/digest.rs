//! SHA-256 digests, which name certificates, tokens and findings.

use sha2::{Digest, Sha256};

/// The 32 bytes of the digest.
pub fn sha256(bytes: &[u8]) -> Vec<u8> {
    Sha256::digest(bytes).to_vec()
}

/// Two lower-case digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
