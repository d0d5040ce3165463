//! The SQL for the tables `credentials`, `logins`, `oauth_clients`, `revocations` and `signing_keys`.

pub(super) mod credentials;
pub(super) mod logins;
pub(super) mod oauth_clients;
pub(super) mod revocations;
pub(super) mod signing_keys;

use crate::base::BindingId;

/// Identifies one account's rows among those of a tenant.
#[derive(Clone, Copy)]
pub(super) struct AccountKey<'a> {
    pub(super) binding: &'a BindingId,
    /// The end user, or the empty string for the tenant itself.
    pub(super) owner: &'a str,
}

impl<'a> AccountKey<'a> {
    /// The context that the account's secret is sealed with.
    pub(super) fn sealing_context(self) -> [&'a str; 3] {
        ["credential", self.binding.as_str(), self.owner]
    }
}
