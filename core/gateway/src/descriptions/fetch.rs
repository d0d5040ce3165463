//! Loads a description from its stored copy or from its host.

use std::sync::Arc;

use chrono::Utc;
use tokio::time::Instant;
use toolway_mcp::Options;
use toolway_openapi::{Credential, Fetched, Service};
use url::Url;

use super::{
    Audience, Description, Descriptions, Key, Known, Source,
    known::{LastFetch, State},
    reader::Unread,
    store::{self, DescriptionRow},
};
use crate::{
    base::{Code, Error, Result, sha256_hex},
    tenants::TenantSnapshot,
};

impl Source {
    /// The `source` of the row that holds this description.
    fn row_source(&self, owner: &TenantSnapshot) -> String {
        let settings = &self.server.settings;
        if let Some(inline) = settings.stored_description() {
            return inline.digest.clone();
        }
        let url = settings.description_url().map(String::from).unwrap_or_default();
        let credential = if self.account.is_some() { self.server.binding.as_str() } else { "" };
        hex::encode(owner.key.derive(&["description", &url, credential]))
    }

    async fn fetch(&self, url: &Url, last: Option<&LastFetch>) -> Result<Fetched> {
        let service = match &self.account {
            Some((service, _)) => service.clone(),
            None => {
                let mut options = Options::default();
                options.timeout = self.server.settings.timeout();
                Arc::new(Service::new(self.tenant.http.clone(), url.origin(), Credential::default(), options))
            }
        };
        service.fetch(url, last.and_then(|last| last.etag.as_ref())).await.map_err(|cause| {
            let error = self.server.failure(&cause, &self.scrubber());
            let prefix = format!("server `{}`: ", self.server.name);
            let detail = error.detail.replacen(&prefix, &format!("{prefix}its description cannot be fetched: "), 1);
            // The limit is the description's own, and no call has been made.
            let code = if error.code == Code::ResultTooLarge { Code::UpstreamError } else { error.code };
            error.with_detail(detail).with_code(code)
        })
    }
}

impl Descriptions {
    /// What is known before anything has been fetched.
    pub(super) async fn load_stored(&self, source: &Source, audience: &Audience) -> Result<Known> {
        let is_inline = source.server.settings.stored_description().is_some();
        let owner = self.owner(source).await?;
        let row = match audience {
            Audience::Connection(_) => None,
            _ => self.find_row(&owner, &source.server.name, &source.row_source(&owner)).await?,
        };
        let Some(row) = row else {
            return if is_inline { Err(replaced_meanwhile()) } else { Ok(Known::new(None, None, State::NotFetched)) };
        };

        let (tenant, source) = (&source.tenant, source.clone());
        let read = self.reader.run(tenant, row.estimated_bytes(), move || {
            let (content, location) = row.open(&owner.key)?;
            Unread { digest: sha256_hex(&content), content: content.into(), location, stored_at: row.stored_at }
                .read(&source)
        });
        Ok(match (read.await?, is_inline) {
            (Ok(description), true) => Known::new(Some(description), None, State::Inline),
            (Err(failure), true) => Known::new(None, Some(failure), State::Inline),
            // A copy that does not suit the server's new settings is no good copy.
            (copy, false) => Known::new(copy.ok(), None, State::NotFetched),
        })
    }

    pub(super) async fn find_row(
        &self,
        owner: &TenantSnapshot,
        server: &str,
        source: &str,
    ) -> Result<Option<DescriptionRow>> {
        store::find(&mut self.db.begin_for(&owner.id).await?, server, source).await
    }

    /// Fetches the description, and puts the outcome into the cache.
    pub(super) async fn refresh(self: Arc<Self>, key: Key, known: Arc<Known>, source: Source) -> Arc<Known> {
        let settings = &source.server.settings;
        let Some(url) = settings.description_url() else { return known };
        let previous = if let State::Fetched(last) = &known.state { Some(last) } else { None };
        let is_at_home = settings.home_url().is_some_and(|home| home.origin() == url.origin());
        let mut last = LastFetch {
            started: Instant::now(),
            ended: Instant::now(),
            bytes: previous.map_or(0, |last| last.bytes),
            etag: previous.and_then(|last| last.etag.clone()),
            has_withheld_credential: source.account.is_none() && settings.has_credential() && is_at_home,
        };

        let outcome = async {
            let Fetched { body, location, etag, .. } = source.fetch(&url, previous).await?;
            let Some(content) = body else { return known.usable().cloned() };
            last.bytes = content.len();
            let unread = Unread { content, digest: String::new(), location: Some(location), stored_at: Utc::now() };
            let description = self.read_if_changed(&source, &key.1, &known, unread).await?;
            last.etag = etag;
            Ok(description)
        };
        let (description, failure) = match outcome.await {
            Ok(description) => (Some(description), None),
            Err(failure) => (known.description.clone(), Some(failure)),
        };

        last.ended = Instant::now();
        let next = Arc::new(Known::new(description, failure, State::Fetched(last)));
        log_change(&source, &known, &next);
        self.known.insert(key, next.clone());
        next
    }

    async fn read_if_changed(
        &self,
        source: &Source,
        audience: &Audience,
        known: &Known,
        mut unread: Unread,
    ) -> Result<Arc<Description>> {
        let owner = self.owner(source).await?;
        let bytes = unread.content.len();
        let work = {
            let (source, owner, current) = (source.clone(), owner.clone(), known.description.clone());
            move || {
                unread.digest = sha256_hex(&unread.content);
                if let Some(same) = current.filter(|it| it.digest == unread.digest && it.location == unread.location) {
                    return Ok((same, None));
                }
                let row_source = source.row_source(&owner);
                let row = DescriptionRow::seal(&owner.key, row_source, &unread.content, unread.location.as_ref())?;
                Ok::<_, Error>((unread.read(&source)?, Some(row)))
            }
        };
        let (description, row) = self.reader.run(&source.tenant, bytes, work).await??;

        if let Some(row) = row.filter(|_| !matches!(audience, Audience::Connection(_))) {
            let server = &source.server;
            let save = async {
                let mut tx = self.db.begin_for(&owner.id).await?;
                store::upsert(&mut tx, &owner.id, &server.name, Some(&server.binding), &row).await?;
                tx.commit().await
            };
            if let Err(error) = save.await {
                let (tenant, server) = (&*source.tenant.name, &*server.name);
                tracing::warn!(tenant, server, code = %error.code, "the copy of a description was not stored");
            }
        }
        Ok(description)
    }
}

pub(super) fn replaced_meanwhile() -> Error {
    Error::new(Code::UpstreamUnavailable, "the server's description was replaced meanwhile; try again")
}

fn log_change(source: &Source, old: &Known, new: &Known) {
    let (tenant, server) = (&*source.tenant.name, &*source.server.name);
    match (&old.failure, &new.failure) {
        (None, Some(failure)) if !new.may_need_credential() || new.description.is_some() => {
            let has_copy = new.description.is_some();
            tracing::warn!(tenant, server, code = %failure.code, has_copy, "cannot load a server's description");
        }
        (Some(_), None) => tracing::info!(tenant, server, "a server's description has loaded again"),
        _ => {}
    }
}
