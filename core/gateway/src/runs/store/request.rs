//! A run's request. Its instructions have a column of their own, so that later runs with the same ones can refer to it.

use toolway_mcp::RawJson;

use crate::{
    base::{Error, Result, RunId},
    limits::{COPIES, Room, parsed_size},
    runs::RunRequest,
    store::{Tx, row},
    vault::{PayloadColumn, PayloadKey},
};

/// A request as it is stored.
pub(in crate::runs) struct StoredRequest {
    /// It lacks the instructions if there is an `instructions_run`.
    pub(in crate::runs) json: RawJson,
    /// The run whose row has this request's instructions.
    pub(in crate::runs) instructions_run: Option<RunId>,
    instructions_bytes: usize,
}

row! {
    struct SizeRow {
        instructions_run: Option<RunId>,
        request_bytes: i32,
        instructions_bytes: Option<i32>,
    }
}

/// Reads a run's request without its instructions. `room` gets enough to spare for both.
pub(in crate::runs) async fn request(tx: &mut Tx, id: &RunId, room: &mut Room) -> Result<StoredRequest> {
    let query = sqlx::query_as(
        "SELECT instructions_run, octet_length(request) AS request_bytes,
                (SELECT octet_length(instructions) FROM runs AS holder WHERE holder.id = runs.instructions_run)
                    AS instructions_bytes
         FROM runs WHERE id = $1",
    );
    let size: SizeRow = query.bind(id).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))?;
    let instructions_bytes = size.instructions_bytes.unwrap_or(0) as usize;
    room.ensure_spare(COPIES * (size.request_bytes as usize + instructions_bytes))?;

    let query = sqlx::query_scalar("SELECT request FROM runs WHERE id = $1").bind(id);
    let sealed: Vec<u8> = query.fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))?;
    let json = tx.payload_key().await?.open_raw(PayloadColumn::RUN_REQUEST.of(id), &sealed)?;
    let stored = StoredRequest { json, instructions_run: size.instructions_run, instructions_bytes };
    room.ensure_spare(stored.memory())?;
    Ok(stored)
}

impl StoredRequest {
    /// The bytes of memory that the whole request takes once it is parsed and in use.
    pub(in crate::runs) fn memory(&self) -> usize {
        parsed_size(&self.json) + COPIES * self.instructions_bytes
    }

    /// The request, for a reader that does not need its `instructions`.
    pub(in crate::runs) fn parse(&self) -> Result<RunRequest> {
        RunRequest::from_stored(&self.json)
    }

    pub(in crate::runs) async fn with_instructions(&self, tx: &mut Tx) -> Result<RunRequest> {
        let mut request = self.parse()?;
        if let Some(holder) = &self.instructions_run {
            let query = sqlx::query_scalar("SELECT instructions FROM runs WHERE id = $1").bind(holder);
            let sealed: Vec<u8> = query.fetch_one(&mut **tx).await?;
            request.instructions = Some(open_instructions(&tx.payload_key().await?, holder, &sealed)?);
        }
        Ok(request)
    }
}

pub(super) fn open_instructions(key: &PayloadKey, holder: &RunId, sealed: &[u8]) -> Result<String> {
    key.open_text(PayloadColumn::RUN_INSTRUCTIONS.of(holder), sealed)
}
