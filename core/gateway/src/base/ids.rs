//! The ids that Toolway generates. Each kind is a type of its own, so one cannot be passed where another is expected.
//!
//! An id such as `call_…` is a prefix, the time in microseconds, and 72 random bits. Ids of one kind sort by age.

use std::{
    borrow::Borrow,
    fmt,
    ops::Deref,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::postgres_text;

const RANDOM_BITS: u32 = 72;
/// How many hexadecimal digits after the prefix hold the time.
const TIME_DIGITS: usize = 14;

fn generate(prefix: &str, time: SystemTime) -> Arc<str> {
    let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
    let random = rand::random::<u128>() >> (u128::BITS - RANDOM_BITS);
    let bits = (micros << RANDOM_BITS) | random;
    [prefix, "_", hex::Buffer::<16>::new().format(&bits.to_be_bytes())].concat().into()
}

fn time_of(id: &str) -> Option<DateTime<Utc>> {
    let (_, digits) = id.split_once('_')?;
    let micros = i64::from_str_radix(digits.get(..TIME_DIGITS)?, 16).ok()?;
    DateTime::from_timestamp_micros(micros)
}

/// Whether `text` has the form of an id with this prefix.
pub(super) fn is_id(text: &str, prefix: &str) -> bool {
    let digits = text.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('_'));
    digits.is_some_and(|digits| digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// An id for an HTTP request that has no `X-Request-Id`. It is plain text, because clients can choose their own.
pub fn new_request_id() -> Arc<str> {
    generate("req", SystemTime::now())
}

macro_rules! ids {
    ($($(#[$doc:meta])* $visibility:vis $name:ident = $prefix:literal;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        $visibility struct $name(Arc<str>);

        impl $name {
            pub(crate) const PREFIX: &str = $prefix;

            /// The id as text.
            $visibility fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        postgres_text!($name, |text| Ok(text.into()));
    )+};
}

ids! {
    /// The id of an approval, a question or a login that something waits for.
    pub ActionId = "act";
    /// The id of a tool call.
    pub CallId = "call";
    /// The id of a chain of runs that continue one another.
    pub ConversationId = "conv";
    /// The id of a stored credential. It changes whenever the credential is replaced.
    pub CredentialId = "cred";
    /// The id of an API key.
    pub KeyId = "key";
    /// The id of a running process. It is new at every start.
    pub NodeId = "node";
    /// The id of a run.
    pub RunId = "run";
    /// The id of a live session with a server.
    pub SessionId = "ses";
    /// The id of a webhook.
    pub WebhookId = "wh";
    /// The id of an entry in the audit log.
    pub(crate) AuditId = "aud";
    /// The id of a server's or provider's row. Credentials are stored under it, so a new one cuts them off.
    pub(crate) BindingId = "bind";
    /// The id of one event that is queued for one webhook.
    pub(crate) DeliveryId = "msg";
    /// The token that proves who holds the lease on a durable call or a run.
    pub(crate) LeaseToken = "lease";
    /// The id of an OAuth login that is under way.
    pub(crate) LoginId = "login";
    /// The id of a server's question that has been passed to an MCP client on another node.
    pub(crate) QuestionId = "ask";
    /// The id of an OAuth grant that is queued to be revoked.
    pub(crate) RevocationId = "rev";
    /// The id of a tenant. A tenant that is deleted and created again under the same name gets a new one.
    pub(crate) TenantId = "ten";
    /// The id of a minted token, which is its `jti` claim.
    pub(crate) TokenId = "tok";
}

macro_rules! generated_now {
    ($($name:ident),+) => {$(
        impl $name {
            pub(crate) fn generate() -> Self {
                Self(generate(Self::PREFIX, SystemTime::now()))
            }
        }
    )+};
}

generated_now!(ActionId, CallId, ConversationId, CredentialId, KeyId, NodeId, RunId, SessionId, WebhookId);
generated_now!(AuditId, BindingId, DeliveryId, LeaseToken, LoginId, QuestionId, RevocationId, TenantId);

impl CallId {
    /// When the id was generated.
    pub(crate) fn time(&self) -> Option<DateTime<Utc>> {
        time_of(self)
    }
}

impl TokenId {
    /// An id that records this time of issue.
    pub(crate) fn generate_at(time: DateTime<Utc>) -> Self {
        Self(generate(Self::PREFIX, time.into()))
    }

    /// The time of issue.
    pub(crate) fn time(&self) -> Option<DateTime<Utc>> {
        time_of(self)
    }
}

impl TenantId {
    /// The name under which the tenant's management requests have a share of a budget, apart from its other work.
    pub(crate) fn management_share(&self) -> String {
        format!("{self}/management")
    }

    const SHARED: &str = "shared";

    /// The row of `tenants` that owns what the operator shares with all tenants. It is not a customer, and no route
    /// shows it as one.
    pub(crate) fn shared() -> Self {
        Self::SHARED.into()
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.as_str() == Self::SHARED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_records_its_time_to_the_microsecond() {
        let time = DateTime::from_timestamp_micros(1_800_000_000_123_456).expect("a valid time");
        let id = TokenId::generate_at(time);
        assert_eq!((id.time(), id.len()), (Some(time), "tok_".len() + 32));
    }

    #[test]
    fn ids_sort_by_age() {
        let now = Utc::now();
        assert!(TokenId::generate_at(now) < TokenId::generate_at(now + chrono::TimeDelta::microseconds(1)));
    }
}
