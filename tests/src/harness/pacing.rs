//! Starts each test when the CPU has room for it.
//!
//! No fixed number of threads suits all tests: some wait for seconds, and others keep a core busy. Too many at once also
//! cost more in total, because every node polls Postgres for as long as its test lasts.

use std::{fs, thread::available_parallelism, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore, SemaphorePermit},
    time::sleep,
};

/// The most permits that are out at once, so that the shared Postgres's connections suffice.
const MAX_PERMITS: usize = 24;
/// This many permits are given out however busy the machine is.
const MIN_PERMITS: usize = 4;
/// The CPU has room if it has had room for this many samples in a row.
const SAMPLES: u32 = 3;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(8);

static PERMITS: Semaphore = Semaphore::const_new(MAX_PERMITS);

/// Waits until another test may start. The test holds the permits until it ends.
pub(super) async fn admit(permits: u32) -> SemaphorePermit<'static> {
    static FIRST_IN_LINE: Mutex<()> = Mutex::const_new(());
    let first_in_line = FIRST_IN_LINE.lock().await;

    let mut quiet_samples = 0;
    while permits > 0 && quiet_samples < SAMPLES && MAX_PERMITS - PERMITS.available_permits() >= MIN_PERMITS {
        sleep(SAMPLE_INTERVAL).await;
        quiet_samples = if is_cpu_full() { 0 } else { quiet_samples + 1 };
    }
    drop(first_in_line);
    PERMITS.acquire_many(permits).await.unwrap()
}

/// Whether more threads are ready to run than there are cores, not counting this one. Only Linux says.
fn is_cpu_full() -> bool {
    let Ok(load) = fs::read_to_string("/proc/loadavg") else { return false };
    let runnable: usize = load.split([' ', '/']).nth(3).unwrap().parse().unwrap();
    runnable > available_parallelism().unwrap().get() + 1
}
