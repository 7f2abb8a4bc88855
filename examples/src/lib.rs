//! What the example programs share: a card, their kernels, and a plain CUDA program's way of dying.

use std::process::ExitCode;

pub use fleet_proto::Ending;
pub use stress_kernels::gpu::{Card, Kernel};

pub const THREADS: u32 = 256;

pub struct Kernels {
    pub squares: Kernel,
    pub squares_unguarded: Kernel,
    pub fill: Kernel,
}

/// Runs `work` on the first card that CUDA shows.
pub fn main(work: impl FnOnce(&mut Card<'_>, Kernels) -> Result<(), Ending>) -> ExitCode {
    let run = || {
        let mut card = Card::open_first()?;
        let names = [c"squares", c"squares_unguarded", c"fill"];
        let [squares, squares_unguarded, fill] =
            card.load(include_str!("../ptx/examples.ptx"), names)?;
        work(
            &mut card,
            Kernels {
                squares,
                squares_unguarded,
                fill,
            },
        )?;
        card.finish()
    };
    run().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {}", error.detail);
        ExitCode::FAILURE
    })
}

pub fn blocks(elements: u64) -> [usize; 2] {
    [elements.div_ceil(THREADS.into()) as usize, 1]
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(default)
}
