//! Each step takes a new buffer and never frees it, so a long enough run fills any card.

use fleet_examples::{ELEMENT_BYTES, THREADS, blocks};

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let bytes = card.memory_info()?.total_bytes / 16;
        for step in 0..fleet_examples::setting("STEPS", 20) {
            let out = card.must_allocate(bytes)?;
            card.launch(
                kernels.fill,
                blocks(THREADS.into()),
                THREADS,
                &[out, 0, bytes / ELEMENT_BYTES],
            )?;
            println!("step {step}");
        }
        Ok(())
    })
}
