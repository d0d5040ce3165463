//! Freezes a server's tools and instructions, so that it cannot put new words before a model unnoticed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{
    KnownTool, digest,
    errands::{ListAnew, Offer},
};
use crate::{
    Code, Error, Gateway, Result, Saved,
    access::{Caller, Permit, Scope, Use},
    audit,
    cluster::Change,
    db::{self, Columns, Tx},
};

/// A pin, and how its server's tools differ from it now. Added and changed tools are neither listed nor called.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Pin {
    /// The server.
    pub server: String,
    /// How many tools are pinned.
    pub tools: usize,
    /// The tools that are new.
    pub added: Vec<ToolDifference>,
    /// The tools whose definitions are not the pinned ones.
    pub changed: Vec<ToolDifference>,
    /// The pinned tools that are gone.
    pub removed: Vec<ToolDifference>,
    /// There if the server's instructions are not the pinned ones. They are then withheld.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<InstructionsDifference>,
    /// Stands for the tools and instructions as they are now. A PUT with it accepts exactly this difference.
    pub digest: String,
    /// When the tools were last accepted.
    pub pinned_at: DateTime<Utc>,
}

/// One tool, as it was and as it is.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ToolDifference {
    /// Its name.
    pub name: String,
    /// The definition that was pinned.
    #[schema(value_type = Option<Object>)]
    pub pinned: Option<RawJson>,
    /// The definition that the server lists now.
    #[schema(value_type = Option<Object>)]
    pub current: Option<RawJson>,
}

/// A server's instructions, as they were and as they are.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct InstructionsDifference {
    /// The instructions that were pinned.
    pub pinned: Option<String>,
    /// The instructions that the server gives now.
    pub current: Option<String>,
}

/// What to accept.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewPin {
    /// The `digest` of the difference that was reviewed. If the server has changed again, the answer is a 409.
    pub digest: Option<String>,
}

type Digests = BTreeMap<String, String>;

/// A tenant's pins, by server.
pub(crate) struct Pins(HashMap<String, Pinned>);

/// The digests of what was accepted.
pub(super) struct Pinned {
    tools: Digests,
    pub(super) instructions: Option<String>,
    pub(super) pinned_at: DateTime<Utc>,
}

impl Pinned {
    fn read(row: &PgRow) -> Result<Self> {
        Ok(Self {
            tools: row.json("digests")?,
            instructions: row.try_get("instructions_digest")?,
            pinned_at: row.try_get("pinned_at")?,
        })
    }
}

impl Pins {
    pub(crate) async fn load(tx: &mut Tx) -> Result<Self> {
        let rows = sqlx::query("SELECT server, digests, instructions_digest, pinned_at FROM pins")
            .fetch_all(&mut **tx)
            .await?;
        rows.iter().map(|row| Ok((row.try_get("server")?, Pinned::read(row)?))).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.values().map(|pinned| 256 * (1 + pinned.tools.len())).sum()
    }

    pub(super) fn of(&self, server: &str) -> Option<&Pinned> {
        self.0.get(server)
    }

    pub(crate) fn has(&self, server: &str) -> bool {
        self.0.contains_key(server)
    }

    pub(super) fn admit(&self, server: &str, known: &KnownTool) -> bool {
        self.0.get(server).is_none_or(|pinned| is_among(known.tool.name(), known.digest(), &pinned.tools))
    }
}

fn is_among(name: &str, digest: &str, digests: &Digests) -> bool {
    digests.get(name).is_some_and(|pinned| pinned == digest)
}

fn digest_of(offer: &Offer) -> String {
    digest::of_all(offer.tools.iter().map(|tool| &*tool.digest).chain(offer.instructions_digest.as_deref()))
}

pub(crate) async fn unpin(tx: &mut Tx, server: &str) -> Result<bool> {
    Ok(sqlx::query("DELETE FROM pins WHERE server = $1").bind(server).execute(&mut **tx).await?.rows_affected() > 0)
}

fn compare(row: &PgRow, current: &Offer) -> Result<Pin> {
    let Pinned { tools: digests, instructions: instructions_digest, pinned_at } = Pinned::read(row)?;
    let mut gone: BTreeMap<String, RawJson> = row.json("definitions")?;
    let mut differences = Vec::new();
    for known in &current.tools {
        let (name, current) = (known.name.clone(), Some(known.definition.clone()));
        let pinned = gone.remove(&name);
        differences.extend((!is_among(&name, &known.digest, &digests)).then_some(ToolDifference {
            name,
            pinned,
            current,
        }));
    }
    let (changed, added) = differences.into_iter().partition(|difference| difference.pinned.is_some());
    let instructions =
        InstructionsDifference { pinned: row.json("instructions")?, current: current.instructions.clone() };
    Ok(Pin {
        server: row.try_get("server")?,
        tools: digests.len(),
        added,
        changed,
        removed: gone.into_iter().map(|(name, it)| ToolDifference { name, pinned: Some(it), current: None }).collect(),
        instructions: (instructions_digest != current.instructions_digest).then_some(instructions),
        digest: digest_of(current),
        pinned_at,
    })
}

/// A pin shows and covers all of a server's tools.
fn permit(caller: &Caller, server: &str) -> Result<Permit> {
    caller.require(Scope::Manage)?;
    caller.permit(server, Use::Content)
}

async fn find(tx: &mut Tx, server: &str) -> Result<Option<PgRow>> {
    Ok(sqlx::query("SELECT * FROM pins WHERE server = $1").bind(server).fetch_optional(&mut **tx).await?)
}

impl Gateway {
    /// Pins the tools and instructions that a server has now, which also accepts any difference from an earlier pin. Without
    /// `new` it leaves an earlier pin as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, the server does not exist or fails, or its tools are not those of `digest`.
    pub async fn put_pin(self: &Arc<Self>, caller: &Caller, server: &str, new: Option<NewPin>) -> Result<Saved<Pin>> {
        let offer = self.on_session(permit(caller, server)?, ListAnew).await?.0;
        if new.as_ref().and_then(|new| new.digest.as_ref()).is_some_and(|reviewed| *reviewed != digest_of(&offer)) {
            return Err(Error::new(
                Code::Conflict,
                "the tools or instructions are no longer those of `digest`; review them again",
            ));
        }
        let digests: BTreeMap<_, _> = offer.tools.iter().map(|it| (&it.name, &it.digest)).collect();
        let definitions: BTreeMap<_, _> = offer.tools.iter().map(|it| (&it.name, &it.definition)).collect();
        let (digests, mut tx) = (db::json(&digests), self.db.begin(caller).await?);
        let old = find(&mut tx, server).await?;
        let is_same = |old: &PgRow| {
            old.try_get("digests").ok() == Some(&*digests)
                && old.try_get("instructions_digest").ok() == Some(offer.instructions_digest.as_deref())
        };
        if let Some(unchanged) = old.as_ref().filter(|old| new.is_none() || is_same(old)) {
            return Ok(Saved { value: compare(unchanged, &offer)?, created: false });
        }
        let upsert = sqlx::query(
            "INSERT INTO pins (tenant_id, server, digests, definitions, instructions, instructions_digest)
             VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (tenant_id, server) DO UPDATE
             SET digests = $3, definitions = $4, instructions = $5, instructions_digest = $6, pinned_at = now()
             RETURNING *",
        );
        let upsert = upsert.bind(&*caller.tenant.id).bind(server).bind(digests).bind(db::json(&definitions));
        let upsert = upsert.bind(offer.instructions.as_ref().map(db::json)).bind(&offer.instructions_digest);
        let row = upsert.fetch_one(&mut *tx).await?;
        audit::Change::by(caller, if old.is_some() { "pin.updated" } else { "pin.created" }, server)
            .write(&mut tx)
            .await?;
        self.commit_changes(tx, [Change::of(&caller.tenant)]).await?;
        Ok(Saved { value: compare(&row, &offer)?, created: old.is_none() })
    }

    /// Lists a pinned server's tools anew, and gives the difference.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the server does not exist, is not pinned or fails.
    pub async fn get_pin(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<Pin> {
        let permit = permit(caller, server)?;
        let row = find(&mut self.db.begin(caller).await?, server).await?;
        compare(
            &row.ok_or_else(|| Error::not_found("pin of the server", server))?,
            &self.on_session(permit, ListAnew).await?.0,
        )
    }

    /// Lets a server's tools through again, whatever they are.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the server does not exist or is not pinned.
    pub async fn delete_pin(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<()> {
        permit(caller, server)?;
        let mut tx = self.db.begin(caller).await?;
        if !unpin(&mut tx, server).await? {
            return Err(Error::not_found("pin of the server", server));
        }
        audit::Change::by(caller, "pin.deleted", server).write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(&caller.tenant)]).await
    }
}
