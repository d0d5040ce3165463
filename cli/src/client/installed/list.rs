//! `toolway list`.

use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;
use toolway_gateway::{Code, masking::Scrubber};
use toolway_mcp::RawJson;

use super::InstalledCommand;
use crate::client::{
    config::{Auth, Remote, Target},
    error::Result,
    gateway::{ActingFlags, Gateway},
    network,
    terminal::{self, Column, Format},
};

const COLUMNS: [Column; 5] =
    [("NAME", "name"), ("WRAPPER", "wrapper"), ("AUTH", "auth"), ("EXPIRES", "expires_at"), ("URL", "url")];
/// The timeout is short so that an unreachable gateway does not hold up the list.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    wrapper: bool,
    auth: &'static str,
    expires_at: Option<DateTime<Utc>>,
    refreshable: bool,
    url: Option<String>,
}

pub(super) async fn print(format: Format) -> Result {
    let rows = join_all(InstalledCommand::all()?.iter().map(row)).await;
    format.print(&RawJson::of(&json!({"data": rows})), &rows, &COLUMNS)
}

async fn row(installed: &InstalledCommand) -> RawJson {
    let name = &installed.name;
    let wrapper = installed.link.exists();
    let mut row = Row { name, wrapper, auth: "unknown", expires_at: None, refreshable: false, url: None };
    match installed.config().map(|config| config.target) {
        Ok(Target::Direct(remote)) => row.fill_from_file(installed, &remote),
        Ok(Target::Gateway(server)) => drop(timeout(GATEWAY_TIMEOUT, row.fill_from_gateway(&server)).await),
        Err(error) => terminal::note(format_args!("toolway: {error}")),
    }
    RawJson::of(&row)
}

/// Makes a URL safe to show: drops its query, and masks any password or key in the rest. Variables are not expanded.
fn without_secrets(url: &str) -> String {
    let url = url.split_once('?').map_or(url, |(place, _query)| place).trim();
    let scrubber = Scrubber::default();
    scrubber.learn_from_url(url);
    scrubber.scrub(url)
}

impl Row<'_> {
    fn fill_from_file(&mut self, installed: &InstalledCommand, remote: &Remote) {
        self.url = Some(without_secrets(&remote.url.written));
        self.auth = match (&remote.auth, remote.url.read(network::parse_http_url)) {
            (Auth::None, _) => "none",
            (Auth::Bearer(_), _) => "bearer",
            (Auth::Headers(_), _) => "headers",
            (Auth::Oauth(_), Err(_)) => "unknown",
            (Auth::Oauth(_), Ok(url)) => installed.tokens().read(&url).map_or("no-login", |grant| {
                self.expires_at = grant.expires_at().map(Into::into);
                self.refreshable = grant.is_refreshable();
                self.validity()
            }),
        };
    }

    async fn fill_from_gateway(&mut self, server: &str) -> Result {
        self.url = Some(format!("gateway:{server}"));
        let gateway = Gateway::find(&ActingFlags::from_environment())?;
        let credential = match gateway.get(&["servers", server, "credential"])?.read::<RawJson>().await {
            Err(error) if error.is(Code::NotFound) || error.is(Code::Forbidden) => {
                self.auth = "gateway";
                return Ok(());
            }
            credential => credential?,
        };

        self.expires_at = credential.field("expires_at");
        self.refreshable = credential.field("refreshable") == Some(true);
        let has_failed = credential.field::<String>("state").is_some_and(|state| state == "failed");
        self.auth = if has_failed { "failed" } else { self.validity() };
        Ok(())
    }

    fn validity(&self) -> &'static str {
        if self.expires_at.is_some_and(|end| end <= Utc::now()) { "expired" } else { "valid" }
    }
}
