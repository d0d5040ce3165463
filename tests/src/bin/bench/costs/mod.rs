//! Costs follow the work. Each measure is taken at a usual size and at ten times that.

pub(crate) mod conversation;
mod hanging;
mod tokens;
mod waiting;

use toolway_tests::harness::Database;

pub(crate) async fn measure(database: &Database) -> bool {
    conversation::measure(database).await
        & waiting::measure(database).await
        & tokens::measure(database).await
        & hanging::measure(database).await
}
