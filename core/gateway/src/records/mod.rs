//! The records that other parts write as they work: the audit log, usage totals, and the outbox of webhook deliveries.
//!
//! A record is written in the transaction of the change that it describes, so neither is ever stored without the other.

pub mod audit;
pub mod outbox;
mod store;
pub mod usage;
