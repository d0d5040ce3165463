//! The tools of an OpenAPI service, which come from its description and not from a connection.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::BoxFuture;
use serde_json::json;
use toolway_mcp::RawJson;

use super::{Catalogs, Check, KnownTool, MIB, SkippedOperation, Stage, check::unmatched_patterns, tools::Tools};
use crate::{
    access::Permit,
    base::{Age, Cache, Code, Error, Result},
    descriptions::{Audience, Description, Key, Known, Source},
    health::RequestKind,
    sessions::SessionGuard,
    settings::HealthError,
};

/// The tools of each description, with that description's serial number.
pub(super) struct ToolsCache(Cache<Key, (u64, Arc<Tools>)>);

impl ToolsCache {
    pub(super) fn new() -> Self {
        Self(Cache::new(256 * MIB, |(_, tools): &(u64, Arc<Tools>)| tools.bytes()))
    }
}

/// How new a description has to be.
#[derive(Clone, Copy)]
enum Wanted {
    Cached(Age),
    /// For a check, which waits for the host however long it takes.
    FetchedNow,
}

impl Catalogs {
    pub(super) fn described_tools<'a>(
        self: &'a Arc<Self>,
        session: &'a SessionGuard,
        age: Age,
    ) -> BoxFuture<'a, Result<Arc<Tools>>> {
        Box::pin(async move {
            let (key, known) = self.description(session, Wanted::Cached(age)).await?;
            let description = known.usable().inspect_err(|error| report_failure(session, error))?;
            self.tools_of(session, &key, description).await
        })
    }

    /// A description is first asked for without a credential, so that one copy serves all users, also those who have
    /// not signed in yet.
    async fn description(&self, session: &SessionGuard, wanted: Wanted) -> Result<(Key, Arc<Known>)> {
        let key = (session.server.session_revision, Audience::Everyone);
        let public = self.load_description(session, &key, wanted).await?;
        let must_ask = public.needs_credential();
        if !must_ask && (public.description.is_some() || !public.may_need_credential()) {
            return Ok((key, public));
        }

        let private = async {
            let connection = session.connect().await?;
            let is_users =
                session.server.settings.auth.as_ref().is_some_and(|auth| auth.per_user) && session.user().is_some();
            let audience = if is_users || session.server.settings.gets_identity() {
                Audience::Connection(connection.serial)
            } else {
                Audience::Tenant(session.tenant_id().clone())
            };
            let key = (key.0, audience);
            Ok::<_, Error>((self.load_description(session, &key, wanted).await?, key))
        };
        match Box::pin(private).await {
            Ok((private, key)) if must_ask || private.description.is_some() => Ok((key, private)),
            Err(error) if must_ask => Err(error),
            // The host has not asked for a credential, so its first answer says more about what is wrong.
            _ => Ok((key, public)),
        }
    }

    async fn load_description(&self, session: &SessionGuard, key: &Key, wanted: Wanted) -> Result<Arc<Known>> {
        let source = || {
            Box::pin(async {
                let tenant = self.tenants.snapshot(&session.tenant_name).await?;
                let tenant = tenant.filter(|tenant| tenant.id == *session.tenant_id());
                let tenant = tenant.ok_or_else(|| Error::not_found("tenant", &session.tenant_name))?;
                let service =
                    if key.1 == Audience::Everyone { None } else { session.connect().await?.service().cloned() };
                let account = service.map(|service| (service, session.scrubber.clone()));
                Ok(Source { tenant, server: session.server.clone(), account })
            })
        };
        match wanted {
            Wanted::Cached(age) => self.descriptions.get(key, age, source).await,
            Wanted::FetchedNow => Box::pin(async { self.descriptions.fetch_now(key, source().await?).await }).await,
        }
    }

    async fn tools_of(
        self: &Arc<Self>,
        session: &SessionGuard,
        key: &Key,
        description: &Arc<Description>,
    ) -> Result<Arc<Tools>> {
        let cache = &self.described_tools.0;
        let build = || async {
            // Users who share these tools must not be able to change them through a token that they have chosen.
            let is_shared = key.1 == Audience::Everyone;
            let scrubber = if is_shared { session.server.settings.scrubber() } else { session.scrubber.clone() };
            let source = description.clone();
            let build = move || {
                let operations = source.api.operations.iter();
                Tools::new(
                    operations.map(|it| KnownTool::of_operation(it, scrubber.mask_result(it.definition().clone()))),
                )
            };
            let tools = tokio::task::spawn_blocking(build).await.map_err(Error::internal)?;
            if cache.peek(key).is_some() {
                self.sessions.announce_changed_tools(&session.server);
            }
            Ok((description.serial, Arc::new(tools)))
        };
        let (serial, tools) = cache.get(key, |(serial, _)| *serial >= description.serial, build).await?;

        if session.description_seen.load(Relaxed) != serial && session.description_seen.swap(serial, Relaxed) != serial
        {
            self.report_if_changed(session, None, tools.all.clone());
        }
        Ok(tools)
    }

    /// No operation is called, since any of them may change something. So only a call can show that the service works.
    pub(super) async fn check_openapi(self: &Arc<Self>, permit: &Permit, session: &SessionGuard) -> Result<Check> {
        let mut check = Check::default();
        let loaded = self.description(session, Wanted::FetchedNow).await;
        let mut failure = loaded.as_ref().map_or_else(|error| Some(error.clone()), |(_, known)| known.failure.clone());

        if let Ok((key, known)) = &loaded
            && let Some(description) = &known.description
        {
            let tools = self.tools_of(session, key, description).await?;
            let names: Vec<_> = tools.all.iter().map(|known| known.tool.name()).collect();
            let api = &description.api;
            let skipped = api.skipped.iter().map(|skipped| SkippedOperation {
                operation: session.scrubber.scrub(&skipped.operation),
                name: skipped.name.clone(),
                reason: session.scrubber.scrub(&skipped.reason),
            });
            check.tools = Some(names.len());
            check.skipped = Some(skipped.collect());
            check.unmatched_patterns = unmatched_patterns(permit, &names, &[]);
            check.server_info =
                Some(session.scrubber.mask_result(RawJson::of(&json!({"name": api.title, "version": api.version}))));
            let since = description.stored_at.format("%Y-%m-%d %H:%M UTC");
            failure = failure.map(|error| error.append(&format!(". The copy of {since} is still in use")));
        }

        let listing = if check.tools.is_some() { "ok" } else { "skipped" };
        check.stages.push(stage("description", failure.as_ref()));
        check.stages.push(Stage { status: listing.to_owned(), ..stage("listing", None) });

        // Where each user brings a credential, the tenant needs none of its own.
        let auth = session.server.settings.auth.as_ref();
        if auth.is_some_and(|auth| !auth.per_user || permit.caller().user.is_some()) {
            let missing = session.connect().await.err().map(Error::from);
            check.stages.push(stage("auth", missing.as_ref()));
            failure = failure.or(missing);
        }
        Ok(Check { ok: failure.is_none(), error: failure.map(Into::into), ..check })
    }
}

fn stage(name: &str, failure: Option<&Error>) -> Stage {
    let status = if failure.is_some() { "failed" } else { "ok" };
    Stage { name: name.to_owned(), status: status.to_owned(), detail: failure.map(|error| error.detail.clone()) }
}

fn report_failure(session: &SessionGuard, error: &Error) {
    if error.code != Code::AuthorizationRequired {
        let error = HealthError { code: error.code, detail: "its description cannot be fetched or read".into() };
        session.health.record_failure(RequestKind::Other, error);
    }
}
