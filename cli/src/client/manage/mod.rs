//! The management commands `tenants`, `keys`, `servers`, `providers` and `actions`. Without a subcommand, each prints a
//! list.

mod actions;
mod keys;
mod providers;
mod servers;
mod tenants;

use clap::{Args, Subcommand};
use http::Method;
use toolway_gateway::Code;
use toolway_mcp::RawJson;

use super::{
    error::{Exit, Result},
    gateway::{Gateway, Tenant},
    input,
    terminal::{self, Column, Format, Layout},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Manage the gateway's tenants, with the operator's token
    Tenants(Group<tenants::Verb>),
    /// Manage a tenant's keys
    Keys(Group<keys::Verb>),
    /// Manage the gateway's servers
    Servers(Group<servers::Verb>),
    /// Manage model providers
    Providers(Group<providers::Verb>),
    /// List, approve and deny the calls that are waiting for approval
    Actions(Group<actions::Verb>),
}

#[derive(Args)]
pub(crate) struct Group<V: Subcommand> {
    #[command(subcommand)]
    verb: Option<V>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    tenant: Tenant,
}

impl Command {
    pub(super) async fn run(self) -> Result {
        match self {
            Self::Tenants(it) => tenants::run(it.open("tenants", tenants::COLUMNS)?, it.verb).await,
            Self::Keys(it) => keys::run(it.open("keys", keys::COLUMNS)?, it.verb).await,
            Self::Servers(it) => servers::run(it.open("servers", servers::COLUMNS)?, it.verb).await,
            Self::Providers(it) => providers::run(it.open("providers", providers::COLUMNS)?, it.verb).await,
            Self::Actions(it) => actions::run(it.open("actions", actions::COLUMNS)?, it.verb).await,
        }
    }
}

impl<V: Subcommand> Group<V> {
    fn open(&self, route: &'static str, columns: &'static [Column]) -> Result<Collection> {
        Ok(Collection { gateway: Gateway::to_manage(&self.tenant)?, route, columns, format: self.format })
    }
}

/// The arguments that `add` takes for a tenant, a server or a provider.
#[derive(Args)]
pub(crate) struct AddArgs {
    name: String,
    /// Any other fields of the PUT request: a JSON object, @FILE, or - for stdin
    #[arg(long, value_name = "JSON")]
    settings: Option<String>,
    /// Replace an existing one of the same name
    #[arg(long)]
    replace: bool,
}

#[derive(Args)]
pub(crate) struct UpdateArgs {
    name: String,
    /// The fields to change, with null for those to unset: a JSON object, @FILE, or - for stdin
    patch: String,
}

/// A REST collection, such as `/v1/servers`, and how to print its items.
struct Collection {
    gateway: Gateway,
    route: &'static str,
    columns: &'static [Column],
    format: Format,
}

impl Collection {
    async fn list(&self, filter: &[(&str, &str)]) -> Result {
        let listing = self.gateway.list(&[self.route], filter).await?;
        self.format.print(&RawJson::of(&listing), &listing.data, self.columns)
    }

    /// Prints one item as JSON, because a table has no room for all its fields.
    async fn get(&self, name: &str) -> Result {
        let layout = if self.format.json { Layout::Line } else { Layout::Indented };
        terminal::print_json(&self.gateway.get(&[self.route, name])?.read().await?, layout)
    }

    async fn add(&self, new: &AddArgs, flags: serde_json::Value) -> Result {
        let body = input::body(flags, new.settings.as_deref())?;
        // A PUT resets every setting that it leaves out, so an existing item is overwritten only with `--replace`.
        match self.gateway.get(&[self.route, &new.name])?.read::<RawJson>().await {
            Ok(old) if !new.replace && old.field("shared") != Some(true) => {
                Err(Exit::Other.because(format_args!("`{}` exists already; --replace replaces it", new.name)))
            }
            Err(error) if !error.is(Code::NotFound) => Err(error),
            _ => self.send(Method::PUT, &new.name, body).await,
        }
    }

    async fn update(&self, change: &UpdateArgs) -> Result {
        let patch =
            input::object(&change.patch).map_err(|why| Exit::Arguments.because(format_args!("the patch: {why}")))?;
        self.send(Method::PATCH, &change.name, patch).await
    }

    async fn send(&self, method: Method, name: &str, body: RawJson) -> Result {
        let item: RawJson = self.gateway.request(method, &[self.route, name])?.body(body).read().await?;
        self.format.print(&item, std::slice::from_ref(&item), self.columns)
    }

    async fn remove(&self, name: &str) -> Result {
        self.gateway.request(Method::DELETE, &[self.route, name])?.bytes().await?;
        terminal::note(format_args!("Removed {name}."));
        Ok(())
    }
}
