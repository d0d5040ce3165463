//! The SQL for the tables `tenants`, `definitions` and `pins`.

pub(crate) mod definitions;
pub(super) mod keys;
pub(crate) mod pins;
pub(crate) mod tenants;
