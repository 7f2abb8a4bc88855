//! Makes calls that may never return, as reading about a process that is stuck in a driver may not.

use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

/// The most threads that are at such calls. One that is stuck keeps its place until it returns.
static THREADS: Semaphore = Semaphore::const_new(256);

/// Gives what `call` gives, or `None` if it has not done so in time.
///
/// It has a thread of its own, since a stuck one of tokio's would keep this process from exiting.
pub(super) async fn within<T: Send + 'static>(
    deadline: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let calling = async {
        let place = THREADS.acquire().await.ok()?;
        let (sender, outcome) = oneshot::channel();
        let run = move || {
            sender.send(call()).ok();
            drop(place);
        };
        std::thread::Builder::new().spawn(run).ok()?;
        outcome.await.ok()
    };
    timeout(deadline, calling).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_does_not_return_is_left_behind() {
        let (_release, released) = std::sync::mpsc::channel::<()>();
        let stuck = within(Duration::from_millis(10), move || released.recv());
        assert_eq!(stuck.await, None);
        assert_eq!(within(Duration::from_secs(600), || 7).await, Some(7));
    }
}
