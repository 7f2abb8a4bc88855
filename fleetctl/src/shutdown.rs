//! The events that ask an agent or a coordinator to stop.

use std::io;

use anyhow::Result;
use fleet_platform::interrupts::Interrupts;
use tokio_util::sync::CancellationToken;

/// Returns a token that Ctrl-C or SIGTERM cancels.
pub fn on_interrupt() -> Result<CancellationToken> {
    let mut interrupts = Interrupts::catch()?;
    let stop = CancellationToken::new();
    let stop_on_interrupt = stop.clone();
    tokio::spawn(async move {
        interrupts.next().await;
        stop_on_interrupt.cancel();
    });
    Ok(stop)
}

/// Cancels `stop` when standard input closes, as it does when the parent process dies.
pub fn also_when_stdin_closes(stop: &CancellationToken) -> Result<()> {
    let stop = stop.clone();
    std::thread::Builder::new().spawn(move || {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        stop.cancel();
    })?;
    Ok(())
}
