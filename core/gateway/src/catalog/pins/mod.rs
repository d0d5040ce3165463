//! Pins freeze a server's tools and instructions, so that the server cannot put new text before a model unnoticed.

mod difference;
mod offer;

use std::sync::Arc;

use serde::Deserialize;
use utoipa::ToSchema;

pub use self::difference::{InstructionsDifference, Pin, ToolDifference};
pub(crate) use self::offer::FetchOffer;
use super::Catalogs;
use crate::{
    access::{Caller, Permit, Use},
    base::{Code, Error, Result, Saved},
    settings::Scope,
    tenants::store::pins,
};

/// The request to pin a server's current tools and instructions.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewPin {
    /// The `digest` of the difference that you have reviewed. If the server has changed again, the request fails with
    /// 409.
    pub digest: Option<String>,
}

/// A pin shows and covers all of a server's tools, so the caller must be allowed the whole server.
fn permit_to_pin(caller: &Caller, server: &str) -> Result<Permit> {
    caller.require(Scope::Manage)?;
    caller.permit(server, Use::Content)
}

fn not_pinned(server: &str) -> Error {
    Error::not_found("pin of the server", server)
}

impl Catalogs {
    /// Pins the tools and instructions that a server has now, which accepts any difference from an earlier pin.
    /// Without `new`, an earlier pin is left as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, the server does not exist or fails, or its tools are not those of `digest`.
    pub async fn put_pin(self: &Arc<Self>, caller: &Caller, server: &str, new: Option<NewPin>) -> Result<Saved<Pin>> {
        let offer = self.offer(permit_to_pin(caller, server)?).await?;
        let reviewed = new.as_ref().and_then(|new| new.digest.as_ref());
        if reviewed.is_some_and(|reviewed| *reviewed != offer.digest()) {
            let detail = "the tools or instructions are no longer those of `digest`; review them again";
            return Err(Error::new(Code::Conflict, detail));
        }
        let new_row = offer.to_row();

        let mut tx = self.db.begin(caller).await?;
        let old_row = pins::find(&mut tx, server).await?;
        let created = old_row.is_none();
        if let Some(old_row) = old_row {
            let is_same =
                old_row.digests == new_row.digests && old_row.instructions_digest == new_row.instructions_digest;
            if new.is_none() || is_same {
                return Ok(Saved { value: Pin::compare(old_row, &offer), created });
            }
        }

        let row = pins::upsert(&mut tx, &caller.tenant.id, server, &new_row).await?;
        caller.audit(if created { "pin.created" } else { "pin.updated" }, server).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [caller.tenant.change()]).await?;
        Ok(Saved { value: Pin::compare(row, &offer), created })
    }

    /// Fetches a pinned server's tools and instructions, and returns how they differ from the pin.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the server does not exist, is not pinned or fails.
    pub async fn get_pin(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<Pin> {
        let permit = permit_to_pin(caller, server)?;
        let row = pins::find(&mut self.db.begin(caller).await?, server).await?.ok_or_else(|| not_pinned(server))?;
        let offer = self.offer(permit).await?;
        Ok(Pin::compare(row, &offer))
    }

    /// Removes a server's pin, so that its tools are listed and called whatever their definitions.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the server does not exist or is not pinned.
    pub async fn delete_pin(&self, caller: &Caller, server: &str) -> Result<()> {
        permit_to_pin(caller, server)?;
        let mut tx = self.db.begin(caller).await?;
        if !pins::delete(&mut tx, server).await? {
            return Err(not_pinned(server));
        }
        caller.audit("pin.deleted", server).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [caller.tenant.change()]).await
    }
}
