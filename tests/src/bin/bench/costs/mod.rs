//! Costs follow the work. Each measure is taken at a usual size and at ten times that.

mod conversation;
mod waiting;

use toolway_tests::harness::Database;

pub(crate) async fn measure(database: &Database) -> bool {
    conversation::measure(database).await & waiting::measure(database).await
}
