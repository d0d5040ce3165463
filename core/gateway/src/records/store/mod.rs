//! The SQL for the tables `audit`, `usage`, `webhooks` and `deliveries`.
//!
//! Some statements also read a tenant's name or `retention_days` from `tenants`.

pub(crate) mod audit;
pub(crate) mod deliveries;
pub(crate) mod usage;
pub(crate) mod webhooks;
