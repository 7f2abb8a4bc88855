//! A program with no bug. It fills most of the card with squares, checks them, and prints their
//! sum.

use fleet_examples::{ELEMENT_BYTES, Ending, THREADS, blocks};

/// The buffer is no larger than this, so that it can be read back in a moment.
const MOST_BYTES: u64 = 1 << 30;

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let three_quarters = card.memory_info()?.total_bytes / 4 * 3;
        let count = three_quarters.min(MOST_BYTES) / ELEMENT_BYTES;
        let out = card.must_allocate(ELEMENT_BYTES * count)?;
        card.launch(kernels.squares, blocks(count), THREADS, &[out, count])?;
        let squares = card.read::<u32>(out, count as usize)?;
        let sum: u64 = squares.iter().copied().map(u64::from).sum();
        println!("sum {sum}");
        if fleet_examples::setting("CHECK", 1) == 1 {
            check(&squares)?;
        }
        Ok(())
    })
}

fn check(squares: &[u32]) -> Result<(), Ending> {
    for (index, &square) in (0u32..).zip(squares) {
        if square != index.wrapping_mul(index) {
            return Err(Ending {
                detail: format!("{index} squared came out as {square}"),
                ..Ending::default()
            });
        }
    }
    Ok(())
}
