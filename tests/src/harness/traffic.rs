//! Counts what passes between a node and Postgres.

use std::time::{Duration, Instant};

use super::{Database, Relay};

/// A relay in front of a database. Give its `url` to the node that is to be measured.
pub struct Traffic {
    pub url: String,
    relay: Relay,
}

impl Traffic {
    pub async fn to(database: &Database) -> Self {
        let relay = Relay::start(database.address(), None).await;
        relay.start_recording();
        Self { url: database.url_at(relay.address.port()), relay }
    }

    /// All bytes that Postgres has sent so far.
    pub fn bytes_read(&self) -> usize {
        self.relay.recordings().iter().map(|connection| connection.from_server.len()).sum()
    }

    /// How many transactions have begun so far.
    pub fn transactions(&self) -> usize {
        // Postgres confirms each with a `CommandComplete` message.
        const BEGUN: &[u8] = b"C\0\0\0\x0aBEGIN\0";
        let count = |bytes: &[u8]| bytes.windows(BEGUN.len()).filter(|window| *window == BEGUN).count();
        self.relay.recordings().iter().map(|connection| count(&connection.from_server)).sum()
    }

    /// Waits for `span`, and returns the transactions a second in it.
    pub async fn transaction_rate(&self, span: Duration) -> f64 {
        let (before, since) = (self.transactions(), Instant::now());
        tokio::time::sleep(span).await;
        let elapsed = since.elapsed();
        (self.transactions() - before) as f64 / elapsed.as_secs_f64()
    }
}
