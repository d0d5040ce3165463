//! Lets a test work against a timeout or an expiry without depending on how fast the machine is.

/// Gives the outcome of the first attempt that was not overtaken by its time limit.
///
/// An attempt gets the limit in seconds, and returns `None` if the limit ran out too early for it. The next attempt
/// gets a longer limit, so a slow machine passes later, while a real fault fails with every limit.
pub async fn with_enough_seconds<T>(mut attempt: impl AsyncFnMut(u64) -> Option<T>) -> T {
    for seconds in [2, 8, 32] {
        if let Some(outcome) = attempt(seconds).await {
            return outcome;
        }
    }
    panic!("the time limit ran out too early, even when it was 32 seconds")
}
