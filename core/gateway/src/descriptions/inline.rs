//! Checks and stores a description that is part of a server's settings.

use toolway_mcp::RawJson;
use toolway_openapi::{Api, ReadError, ReadOptions};
use url::Url;

use super::{
    Descriptions,
    fetch::replaced_meanwhile,
    store::{self, DescriptionRow},
};
use crate::{
    base::{Code, Error, Result, sha256_hex},
    settings::{OpenApi, StoredDescription},
    store::Tx,
    tenants::TenantSnapshot,
};

/// Stands for a base URL that the description leaves to the server's `url`.
const UNKNOWN_BASE: &str = "https://unknown.invalid/";

/// What an edit does to a server's inline description.
pub(crate) enum InlineChange {
    Keep,
    Remove,
    Replace(Box<NewDescription>),
}

pub(crate) struct NewDescription {
    stored: StoredDescription,
    row: DescriptionRow,
}

impl InlineChange {
    /// The description that the server has after the edit, given the one that it has had.
    pub(crate) fn applied_to<'a>(&'a self, old: Option<&'a StoredDescription>) -> Option<&'a StoredDescription> {
        match self {
            Self::Keep => old,
            Self::Remove => None,
            Self::Replace(new) => Some(&new.stored),
        }
    }

    /// Call it before the transaction takes the tenant's lock, which other edits wait for.
    pub(crate) async fn write(&self, tx: &mut Tx, tenant: &TenantSnapshot, server: &str) -> Result<()> {
        match self {
            Self::Keep => Ok(()),
            Self::Remove => store::delete_inline(tx, server).await,
            Self::Replace(new) => store::upsert(tx, &tenant.id, server, None, &new.row).await,
        }
    }
}

impl Descriptions {
    /// Checks the `openapi` of new settings. If it is a document, it is replaced by what the settings keep of one.
    pub(crate) async fn prepare(&self, tenant: &TenantSnapshot, openapi: &mut Option<OpenApi>) -> Result<InlineChange> {
        let document = match openapi {
            Some(OpenApi::Document(document)) => document.clone(),
            Some(OpenApi::Stored(_)) => return Ok(InlineChange::Keep),
            Some(OpenApi::Url(_)) | None => return Ok(InlineChange::Remove),
        };

        let key = tenant.key.clone();
        let new = self.reader.run(tenant, document.as_bytes().len(), move || {
            let text = document.text();
            let content = text.as_ref().map_or(&document.as_bytes()[..], |text| text.as_bytes());
            let stored = summarize(content).map_err(|error| {
                let code = if matches!(error, ReadError::TooLarge(_)) { Code::TooLarge } else { Code::InvalidRequest };
                Error::new(code, format!("in `openapi`, {error}"))
            })?;
            let row = DescriptionRow::seal(&key, stored.digest.clone(), content, None)?;
            Ok::<_, Error>(Box::new(NewDescription { stored, row }))
        });
        let new = new.await??;
        *openapi = Some(OpenApi::Stored(new.stored.clone()));
        Ok(InlineChange::Replace(new))
    }

    /// The inline description of one of the tenant's own servers, as JSON.
    pub(crate) async fn document(&self, tenant: &TenantSnapshot, server: &str, digest: &str) -> Result<RawJson> {
        let row = self.find_row(tenant, server, digest).await?.ok_or_else(replaced_meanwhile)?;
        let key = tenant.key.clone();
        let bytes = row.estimated_bytes();
        self.reader
            .run(tenant, bytes, move || toolway_openapi::parse(&row.open(&key)?.0).map_err(Error::internal))
            .await?
    }
}

fn summarize(content: &[u8]) -> Result<StoredDescription, ReadError> {
    let json = toolway_openapi::parse(content)?;
    let unknown: Url = UNKNOWN_BASE.parse().expect("a valid URL");
    let mut options = ReadOptions::default();
    let api = Api::read(&json, &options).or_else(|_| {
        options.base = Some(unknown.clone());
        Api::read(&json, &options)
    })?;

    let flows = api.oauth.login.iter().chain(&api.oauth.client_credentials).map(|flow| flow.token_url.clone());
    let issuer = api.oauth.issuer.as_ref().and_then(|issuer| issuer.parse().ok());
    let origins = flows.chain(issuer).map(|url| url.origin()).filter(|origin| *origin != unknown.origin());
    let mut oauth_origins: Vec<_> = origins.map(|origin| origin.ascii_serialization()).collect();
    oauth_origins.dedup();
    let base_url = Some(api.base).filter(|base| *base != unknown);
    Ok(StoredDescription { digest: sha256_hex(content), title: api.title, base_url, oauth_origins })
}
