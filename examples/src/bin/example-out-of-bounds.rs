//! The launch is rounded up to whole batches and the buffer is not, so some values of BATCH write
//! far past its end.

use fleet_examples::{ELEMENT_BYTES, THREADS, blocks};

const ELEMENTS: u64 = 4096;

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let batch = fleet_examples::setting("BATCH", 1 << 24).max(1);
        let out = card.must_allocate(ELEMENT_BYTES * ELEMENTS)?;
        card.launch(
            kernels.squares_unguarded,
            blocks(ELEMENTS.next_multiple_of(batch)),
            THREADS,
            &[out],
        )
    })
}
