//! The launch is rounded up to whole batches and the buffer is not, so some values of BATCH write
//! far past its end.

use fleet_examples::{ELEMENT_BYTES, THREADS, blocks};

const ELEMENTS: u64 = 4096;
/// A write faults only where nothing is mapped. On an H100, one that runs 64 MiB past the end goes
/// unnoticed, so this one runs 1 GiB past it.
const DEFAULT_BATCH: u64 = 1 << 28;

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let batch = fleet_examples::setting("BATCH", DEFAULT_BATCH).max(1);
        let out = card.must_allocate(ELEMENT_BYTES * ELEMENTS)?;
        card.launch(
            kernels.squares_unguarded,
            blocks(ELEMENTS.next_multiple_of(batch)),
            THREADS,
            &[out],
        )
    })
}
