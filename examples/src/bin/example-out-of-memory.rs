//! Each step takes a new buffer and never frees it, so a long enough run fills any card.

use fleet_examples::{THREADS, blocks};

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let bytes = card.free_and_total_bytes()?.1 / 16;
        for step in 0..fleet_examples::setting("STEPS", 20) {
            let out = card.must_allocate(bytes)?;
            card.launch(
                kernels.fill,
                blocks(THREADS.into()),
                THREADS,
                &[out, 0, bytes / 4],
            )?;
            println!("step {step}");
        }
        Ok(())
    })
}
