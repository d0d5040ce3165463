//! The SQL for the table `pins`.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use toolway_mcp::RawJson;

use crate::{
    base::{Result, TenantId, json},
    store::{JsonText, Tx, row},
    tenants::{Pinned, Pins},
};

/// What to accept of a server.
pub(crate) struct NewPinRow {
    /// The digest of each tool's definition, by the tool's name.
    pub(crate) digests: BTreeMap<String, String>,
    /// Each tool's definition, by the tool's name.
    pub(crate) definitions: BTreeMap<String, RawJson>,
    pub(crate) instructions: Option<String>,
    pub(crate) instructions_digest: Option<String>,
}

/// A stored pin, with the fields of [`NewPinRow`].
pub(crate) struct PinRow {
    pub(crate) server: String,
    pub(crate) digests: BTreeMap<String, String>,
    pub(crate) definitions: BTreeMap<String, RawJson>,
    pub(crate) instructions: Option<String>,
    pub(crate) instructions_digest: Option<String>,
    pub(crate) pinned_at: DateTime<Utc>,
}

row! {
    struct JsonRow {
        server: String,
        digests: JsonText<BTreeMap<String, String>>,
        definitions: JsonText<BTreeMap<String, RawJson>>,
        instructions: Option<JsonText<String>>,
        instructions_digest: Option<String>,
        pinned_at: DateTime<Utc>,
    }
}

row! {
    struct DigestsRow {
        server: String,
        digests: JsonText<BTreeMap<String, String>>,
        instructions_digest: Option<String>,
        pinned_at: DateTime<Utc>,
    }
}

impl From<JsonRow> for PinRow {
    fn from(row: JsonRow) -> Self {
        Self {
            server: row.server,
            digests: row.digests.0,
            definitions: row.definitions.0,
            instructions: row.instructions.map(|json| json.0),
            instructions_digest: row.instructions_digest,
            pinned_at: row.pinned_at,
        }
    }
}

/// The digests of all of the tenant's pins, for its snapshot.
pub(in crate::tenants) async fn load_digests(tx: &mut Tx) -> Result<Pins> {
    let sql = "SELECT server, digests, instructions_digest, pinned_at FROM pins";
    let rows: Vec<DigestsRow> = sqlx::query_as(sql).fetch_all(&mut **tx).await?;
    let entry = |row: DigestsRow| {
        (row.server, Pinned { tools: row.digests.0, instructions: row.instructions_digest, pinned_at: row.pinned_at })
    };
    Ok(rows.into_iter().map(entry).collect())
}

pub(crate) async fn find(tx: &mut Tx, server: &str) -> Result<Option<PinRow>> {
    let sql = "SELECT * FROM pins WHERE server = $1";
    let row: Option<JsonRow> = sqlx::query_as(sql).bind(server).fetch_optional(&mut **tx).await?;
    Ok(row.map(PinRow::from))
}

pub(crate) async fn upsert(tx: &mut Tx, tenant: &TenantId, server: &str, pin: &NewPinRow) -> Result<PinRow> {
    let row: JsonRow = sqlx::query_as(
        "INSERT INTO pins (tenant_id, server, digests, definitions, instructions, instructions_digest)
         VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (tenant_id, server) DO UPDATE
         SET digests = $3, definitions = $4, instructions = $5, instructions_digest = $6, pinned_at = now()
         RETURNING *",
    )
    .bind(tenant)
    .bind(server)
    .bind(json::to_text(&pin.digests))
    .bind(json::to_text(&pin.definitions))
    .bind(pin.instructions.as_ref().map(json::to_text))
    .bind(&pin.instructions_digest)
    .fetch_one(&mut **tx)
    .await?;
    Ok(row.into())
}

/// Returns whether the server was pinned.
pub(crate) async fn delete(tx: &mut Tx, server: &str) -> Result<bool> {
    let done = sqlx::query("DELETE FROM pins WHERE server = $1").bind(server).execute(&mut **tx).await?;
    Ok(done.rows_affected() > 0)
}
