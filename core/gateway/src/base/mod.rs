//! Types and small tools that every other part uses. Nothing here does I/O, or knows about tenants, servers or calls.

pub(crate) mod alias;
mod attributes;
mod batcher;
pub(crate) mod blob;
mod cache;
mod counts;
pub(crate) mod digest;
pub(crate) mod document;
mod edit;
mod error;
mod expiring_map;
mod frame;
pub(crate) mod headers;
mod ids;
pub(crate) mod json;
mod lifecycle;
mod names;
mod page;
mod patterns;
mod publisher;
mod regex;
mod sampler;
mod secret;
mod status;
mod stream;
mod tasks;
mod text_enum;
mod trail;
mod usd;

#[cfg(test)]
pub(crate) use self::status::assert_sound_transitions;
pub use self::{
    attributes::Attributes,
    document::{Metadata, Saved},
    edit::{EditOptions, Versioned},
    error::{Code, Error, ErrorDetails, Result, StartError, Violation},
    frame::Frame,
    ids::{ActionId, CallId, ConversationId, CredentialId, KeyId, NodeId, RunId, SessionId, WebhookId, new_request_id},
    names::Name,
    page::{Page, Paging},
    patterns::{Patterns, ToolPatterns},
    sampler::{LogSampler, Sample},
    secret::Secret,
    trail::Source,
    usd::Usd,
};
pub(crate) use self::{
    batcher::Batcher,
    cache::{Age, Cache, RowCache},
    counts::Counts,
    digest::sha256_hex,
    error::LoginNeeded,
    expiring_map::{ExpiringMap, Expiry},
    ids::{AuditId, BindingId, DeliveryId, LeaseToken, LoginId, QuestionId, RevocationId, TenantId, TokenId},
    lifecycle::{Lifecycle, OUTAGE_RETRY_PAUSE},
    names::check_label,
    patterns::glob,
    publisher::{AsyncPublisher, Publisher},
    regex::Regex,
    secret::new_secret,
    status::Status,
    stream::spawn_stream,
    tasks::Tasks,
    text_enum::{postgres_text, text_enum},
    trail::Trail,
};
