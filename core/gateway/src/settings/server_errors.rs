//! Turns the MCP client's errors into errors for callers, with advice and without the server's secrets.

use http::StatusCode;
use toolway_mcp::ErrorKind;
use url::{Position, Url};

use super::{ServerKind, StoredServer};
use crate::{
    base::{Code, Error},
    masking::Scrubber,
};

impl StoredServer {
    /// Converts an error from connecting, listing or reading. Those are all safe to repeat, so the result may be
    /// retryable.
    pub(crate) fn failure(&self, error: &toolway_mcp::Error, scrubber: &Scrubber) -> Error {
        // An error from fetching a credential is the gateway's own, and is ready for the caller.
        if let ErrorKind::Credential(cause) = error.kind()
            && let Some(own) = cause.downcast_ref::<Error>()
        {
            return own.clone();
        }

        let (code, advice) = match error.kind() {
            ErrorKind::Network(toolway_egress::Error::Denied(_)) => (Code::EgressDenied, ""),
            ErrorKind::Network(toolway_egress::Error::OverBudget(_)) => (Code::Overloaded, ""),
            ErrorKind::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                let advice = match error.challenge().and_then(|challenge| challenge.resource_metadata.as_ref()) {
                    _ if self.settings.auth.is_some() => "; check its `auth`",
                    Some(_) => "; it may need `auth` of the type `oauth`",
                    None => "; it may need `auth`",
                };
                (Code::AuthorizationRequired, advice)
            }
            ErrorKind::Status(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _)
                if self.settings.is_openapi() =>
            {
                (Code::UpstreamUnavailable, "; check `openapi`")
            }
            ErrorKind::Status(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _) => {
                (Code::UpstreamUnavailable, "; check the URL's path, which is often /mcp or /sse")
            }
            ErrorKind::Status(status, _) if status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS => {
                (Code::UpstreamUnavailable, "")
            }
            ErrorKind::Status(..) | ErrorKind::Rpc(_) | ErrorKind::Protocol(_) | ErrorKind::Unsupported(_) => {
                (Code::UpstreamError, "")
            }
            ErrorKind::Timeout(_) => (Code::Timeout, "; `timeout_seconds` sets the limit"),
            ErrorKind::TooLarge(_) => (Code::ResultTooLarge, ""),
            ErrorKind::Closed(_)
                if !matches!(self.settings.kind(), Ok(ServerKind::Url { .. } | ServerKind::OpenApi { .. })) =>
            {
                (Code::UpstreamUnavailable, "; `check` shows its stderr")
            }
            _ => (Code::UpstreamUnavailable, ""),
        };

        let mut cause = scrubber.scrub(&error.to_string());
        if let ErrorKind::Network(network) = error.kind() {
            // A description can lead to hosts that the settings do not name.
            let may_name_any_host = self.is_shared && self.settings.is_openapi() && !network.dispatched();
            cause = if may_name_any_host {
                "its host cannot be reached".into()
            } else {
                self.without_shared_address(cause)
            };
        }
        let detail = format!("server `{}`: {cause}{advice}", self.name);
        let upstream = error.rpc().map(|rpc| scrubber.mask_error(rpc.as_json().clone()));
        Error::new(code, detail).with_upstream(upstream)
    }

    /// Tenants cannot see where a shared server is, and an error of the network would tell them.
    fn without_shared_address(&self, text: String) -> String {
        let url = self.settings.url.as_deref().filter(|_| self.is_shared).and_then(|url| Url::parse(url).ok());
        let Some(url) = url else { return text };
        let names = [&url[Position::BeforeHost..Position::AfterPort], url.host_str().unwrap_or_default()];
        names.iter().fold(text, |text, name| text.replace(name, "its host"))
    }
}
