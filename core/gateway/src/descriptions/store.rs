//! The SQL for the table `descriptions`, and the form in which a description is stored.

use std::io::{Read, Write};

use chrono::{DateTime, Utc};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use url::Url;

use crate::{
    base::{BindingId, Error, Result, TenantId},
    store::{Tx, row},
    vault::SealingKey,
};

row! {
    pub(super) struct DescriptionRow {
        pub(super) source: String,
        content: Vec<u8>,
        location: Option<Vec<u8>>,
        pub(super) stored_at: DateTime<Utc>,
    }
}

impl DescriptionRow {
    /// This blocks.
    pub(super) fn seal(key: &SealingKey, source: String, content: &[u8], location: Option<&Url>) -> Result<Self> {
        let mut compressor = GzEncoder::new(Vec::new(), Compression::fast());
        let compressed = compressor.write_all(content).and_then(|()| compressor.finish()).map_err(Error::internal)?;
        Ok(Self {
            content: key.seal(&["description", &source], &compressed),
            location: location.map(|url| key.seal_json(&["description's location", &source], url)),
            source,
            stored_at: Utc::now(),
        })
    }

    /// The description's bytes and its location. This blocks.
    pub(super) fn open(&self, key: &SealingKey) -> Result<(Vec<u8>, Option<Url>)> {
        let compressed = key.open(&["description", &self.source], &self.content);
        let compressed = compressed.ok_or_else(|| Error::internal("a stored description is damaged"))?;
        let mut content = Vec::new();
        GzDecoder::new(&compressed[..]).read_to_end(&mut content).map_err(Error::internal)?;

        let open_location = |sealed| key.open_json(&["description's location", &self.source], sealed);
        Ok((content, self.location.as_deref().map(open_location).transpose()?))
    }

    /// About how many bytes the description has once it is opened.
    pub(super) fn estimated_bytes(&self) -> usize {
        (8 * self.content.len()).min(toolway_openapi::MAX_BYTES)
    }
}

pub(super) async fn find(tx: &mut Tx, server: &str, source: &str) -> Result<Option<DescriptionRow>> {
    let sql = "SELECT * FROM descriptions WHERE server = $1 AND source = $2";
    Ok(sqlx::query_as(sql).bind(server).bind(source).fetch_optional(&mut **tx).await?)
}

/// `binding` is set for the copy of a fetched description. Such a copy never replaces an inline description, which may
/// have been saved during the fetch.
pub(super) async fn upsert(
    tx: &mut Tx,
    tenant: &TenantId,
    server: &str,
    binding: Option<&BindingId>,
    row: &DescriptionRow,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO descriptions (tenant_id, server, binding, source, content, location) VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (tenant_id, server) DO UPDATE
         SET binding = $3, source = $4, content = $5, location = $6, stored_at = now()
         WHERE $3 IS NULL OR descriptions.binding IS NOT NULL",
    )
    .bind(tenant)
    .bind(server)
    .bind(binding)
    .bind(&row.source)
    .bind(&row.content)
    .bind(&row.location)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// The copy of a fetched description is deleted with its binding.
pub(super) async fn delete_inline(tx: &mut Tx, server: &str) -> Result<()> {
    sqlx::query("DELETE FROM descriptions WHERE server = $1 AND binding IS NULL")
        .bind(server)
        .execute(&mut **tx)
        .await?;
    Ok(())
}
