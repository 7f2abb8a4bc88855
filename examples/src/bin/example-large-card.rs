//! It takes half of the card, and keeps that size in a number that is too narrow. Cards of over 8
//! GiB then get a smaller buffer than the kernel is told of.
//!
//! SIZE_BITS is that number's width. The simulator's cards are 4,096 times smaller, so there it is
//! 20.

use fleet_examples::{ELEMENT_BYTES, THREADS, blocks};

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let bytes = card.memory_info()?.free_bytes / 2;
        let narrowed = bytes % (1 << fleet_examples::setting("SIZE_BITS", 32).min(63));
        let out = card.must_allocate(narrowed.max(ELEMENT_BYTES))?;
        let count = bytes / ELEMENT_BYTES;
        let last_block = count.saturating_sub(THREADS.into());
        card.launch(
            kernels.fill,
            blocks(THREADS.into()),
            THREADS,
            &[out, last_block, count],
        )
    })
}
