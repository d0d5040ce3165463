//! What can be configured: a node's [`Config`], and the settings of tenants, servers, providers and rules.
//!
//! This part is data and validation. It runs no SQL, and it does not authenticate anyone.
//!
//! - Settings are checked and normalized before they are saved, so that equal settings compare equal.
//! - A secret is never shown again. It carries over to new settings only if those point to the same destination.
//! - Tenants can run only the commands in the operator's templates, which are sandboxed by default.

mod agent;
mod auth;
mod config;
mod definition;
mod demo;
pub(crate) mod endpoint;
mod health;
mod jwt;
mod limits;
mod model;
mod openapi;
mod provider;
mod rule;
mod run_options;
mod scope;
mod secrets;
mod server;
mod server_errors;
mod server_kind;
mod server_validation;
mod stored_server;
mod templates;
mod tenant;
mod toolset;

pub use self::{
    agent::Agent,
    auth::{Auth, AuthKind},
    config::Config,
    health::{HealthError, HealthStatus, ServerHealth},
    jwt::{GroupRights, Jwt},
    limits::Limits,
    model::{ModelFacts, Price},
    openapi::{OpenApi, StoredDescription},
    provider::{Provider, ProviderKind},
    rule::{Effect, HookEvent, OnFailure, Rule, RuleMode},
    run_options::{Function, Mode},
    scope::Scope,
    server::{ClientFeature, Server, SessionScope, Transport},
    templates::{Template, Templates, Variable},
    tenant::{LogPayloads, Tenant},
    toolset::{ToolsetArgument, ToolsetEntry},
};
pub(crate) use self::{
    definition::{Definition, Requester, Stored},
    run_options::with_run_options,
    secrets::Secrets,
    server_kind::ServerKind,
    stored_server::StoredServer,
    templates::TemplateSpec,
    tenant::parse_allowlist,
    toolset::{Toolset, ValueSource, check_entries},
};
