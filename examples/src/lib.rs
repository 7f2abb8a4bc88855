//! What the example programs share: a card, their kernels, and the way in which an ordinary
//! CUDA program fails.

use std::process::ExitCode;

pub use fleet_proto::Ending;
pub use stress_kernels::gpu::{Card, Grid, Kernel};

/// The threads in each block of a launch.
pub const THREADS: u32 = 256;

/// The kernels of `cuda/examples.cu`.
pub struct Kernels {
    /// Writes the square of its index into each element, up to a count.
    pub squares: Kernel,
    /// Does the same for every thread, with no count to stop at.
    pub squares_unguarded: Kernel,
    /// Writes 1 into the elements from a first index up to a count.
    pub fill: Kernel,
}

/// The size of one element of a buffer.
pub const ELEMENT_BYTES: u64 = 4;

/// Runs `work` on the first card that CUDA shows. An error is printed, and gives exit status 1.
pub fn main(work: impl FnOnce(&mut Card<'_>, Kernels) -> Result<(), Ending>) -> ExitCode {
    match run(work) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", error.detail);
            ExitCode::FAILURE
        }
    }
}

fn run(work: impl FnOnce(&mut Card<'_>, Kernels) -> Result<(), Ending>) -> Result<(), Ending> {
    let mut card = Card::open_first()?;
    let names = [c"squares", c"squares_unguarded", c"fill"];
    let [squares, squares_unguarded, fill] =
        card.load(include_str!("../ptx/examples.ptx"), names)?;
    let kernels = Kernels {
        squares,
        squares_unguarded,
        fill,
    };
    work(&mut card, kernels)?;
    card.finish()
}

/// The smallest grid that has a thread for each element.
pub fn blocks(elements: u64) -> Grid {
    Grid::line(elements.div_ceil(THREADS.into()) as usize)
}

/// The number in an environment variable, or the default if there is none.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or(default)
}
