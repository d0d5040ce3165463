//! A server's health, as the API shows it.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{Code, text_enum};

text_enum! {
    /// What the latest requests to a server have shown.
    #[derive(Default, ToSchema)]
    #[non_exhaustive]
    pub enum HealthStatus {
        /// It answers.
        Ok = "ok",
        /// Five requests in a row have failed, and none has been answered since.
        Failing = "failing",
        /// It has not been used since it was saved, or since it was last pointed elsewhere.
        #[default]
        Unknown = "unknown",
    }
}

/// Whether a server works. It follows from the requests that are made to it; Toolway sends none of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ServerHealth {
    /// What the latest requests have shown.
    pub status: HealthStatus,
    /// Since when it has had this status. Null while it is `unknown`.
    pub since: Option<DateTime<Utc>>,
    /// While it is `failing`: the failure that made it so.
    pub error: Option<HealthError>,
}

/// Why a server is failing. It never quotes the server, whose words may be about one end user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct HealthError {
    /// The kind of failure, such as `upstream_unavailable`.
    #[schema(value_type = String)]
    pub code: Code,
    /// What went wrong.
    pub detail: String,
}
