//! No bug. It fills most of the card with squares, checks them, and prints their sum.

use fleet_examples::{Ending, THREADS, blocks};

/// So that it can be read back in a moment.
const MOST_BYTES: u64 = 1 << 30;

fn main() -> std::process::ExitCode {
    fleet_examples::main(|card, kernels| {
        let count = (card.free_and_total_bytes()?.1 / 4 * 3).min(MOST_BYTES) / 4;
        let out = card.must_allocate(4 * count)?;
        card.launch(kernels.squares, blocks(count), THREADS, &[out, count])?;
        let squares = card.read::<u32>(out, count as usize)?;
        println!(
            "sum {}",
            squares.iter().map(|&square| u64::from(square)).sum::<u64>()
        );
        let is_wrong = |(index, square): &(u32, u32)| *square != index.wrapping_mul(*index);
        match (0..)
            .zip(squares)
            .find(is_wrong)
            .filter(|_| fleet_examples::setting("CHECK", 1) == 1)
        {
            Some((index, square)) => Err(Ending {
                detail: format!("{index} squared came out as {square}"),
                ..Ending::default()
            }),
            None => Ok(()),
        }
    })
}
