//! Seals payloads: arguments, results, error texts, transcripts and queued webhooks.
//!
//! Each value has a key of its own, derived from its tenant's key, its column and its row. So a value that is copied to
//! another place does not open there. The cipher is AES-256-GCM, which processors run several times as fast as the one
//! for secrets. A sealed payload is the byte 2, a nonce, the ciphertext and a tag.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};
use toolway_mcp::RawJson;

use super::{SealingKey, hmac};
use crate::{Error, Result, db};

/// No text begins with this byte, which tells a sealed payload from one that is still plain.
const SEALED: u8 = 2;
const HEAD_BYTES: usize = 1 + NONCE_LEN;

/// A column that holds payloads.
#[derive(Clone, Copy)]
pub(crate) struct PayloadColumn {
    pub(super) table: &'static str,
    pub(super) name: &'static str,
    /// The column with the row's id.
    pub(super) id: &'static str,
    /// The column that numbers the rows of one id, if there can be several.
    pub(super) position: Option<&'static str>,
}

impl PayloadColumn {
    pub(crate) const CALL_ARGUMENTS: Self = Self::new("calls", "arguments");
    pub(crate) const CALL_RESULT: Self = Self::new("calls", "result");
    pub(crate) const CALL_ERROR: Self = Self::new("calls", "error");
    pub(crate) const RESULT_PART: Self = Self::new("result_parts", "part").numbered("call_id", "place");
    pub(crate) const ACTION_REQUEST: Self = Self::new("actions", "request");
    pub(crate) const ACTION_ANSWER: Self = Self::new("actions", "answer");
    pub(crate) const RUN_REQUEST: Self = Self::new("runs", "request");
    pub(crate) const RUN_SUMMARY: Self = Self::new("runs", "summary");
    pub(crate) const EVENT_DATA: Self = Self::new("run_events", "data").numbered("run_id", "seq");
    pub(crate) const EVENT_ENTRY: Self = Self::new("run_events", "entry").numbered("run_id", "seq");
    pub(crate) const DELIVERY: Self = Self::new("deliveries", "payload");
    pub(crate) const CREDENTIAL_FAILURE: Self = Self::new("credentials", "failure");

    pub(super) const ALL: [Self; 12] = [
        Self::CALL_ARGUMENTS,
        Self::CALL_RESULT,
        Self::CALL_ERROR,
        Self::RESULT_PART,
        Self::ACTION_REQUEST,
        Self::ACTION_ANSWER,
        Self::RUN_REQUEST,
        Self::RUN_SUMMARY,
        Self::EVENT_DATA,
        Self::EVENT_ENTRY,
        Self::DELIVERY,
        Self::CREDENTIAL_FAILURE,
    ];

    const fn new(table: &'static str, name: &'static str) -> Self {
        Self { table, name, id: "id", position: None }
    }

    const fn numbered(self, id: &'static str, position: &'static str) -> Self {
        Self { id, position: Some(position), ..self }
    }

    /// This column in the row with this id.
    pub(crate) fn of(self, id: &str) -> Field<'_> {
        self.at(id, 0)
    }

    /// This column in one of the numbered rows of this id.
    pub(crate) fn at(self, id: &str, position: i64) -> Field<'_> {
        Field { column: self, id, position }
    }
}

/// One column of one row.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    column: PayloadColumn,
    id: &'a str,
    position: i64,
}

/// Seals and opens one tenant's payloads.
#[derive(Clone, Copy)]
pub(crate) struct PayloadKey([u8; 32]);

impl PayloadKey {
    pub(crate) fn new(tenants_key: &SealingKey) -> Self {
        Self(tenants_key.derive(&["payloads"]))
    }

    /// The names of the table and the column are part of the stored format.
    fn cipher(&self, Field { column, id, position }: Field) -> LessSafeKey {
        let key = hmac(&self.0, &[format!("{}.{}/{position}/{id}", column.table, column.name).as_bytes()]);
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("a digest has the length of a key"))
    }

    pub(crate) fn seal(&self, field: Field, plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        let mut sealed = Vec::with_capacity(HEAD_BYTES + plain.len() + AES_256_GCM.tag_len());
        sealed.push(SEALED);
        sealed.extend_from_slice(&nonce);
        sealed.extend_from_slice(plain);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = self.cipher(field).seal_in_place_separate_tag(nonce, Aad::empty(), &mut sealed[HEAD_BYTES..]);
        sealed.extend_from_slice(tag.expect("the cipher takes any length that Postgres does").as_ref());
        sealed
    }

    pub(crate) fn seal_json(&self, field: Field, value: &impl Serialize) -> Vec<u8> {
        self.seal(field, db::json(value).as_bytes())
    }

    /// A payload that release 0.1.0 stored is plain until the [backlog](super::backlog) reaches it.
    fn open(&self, field: Field, stored: &[u8]) -> Result<Vec<u8>> {
        let Some(sealed) = stored.strip_prefix(&[SEALED]) else { return Ok(stored.to_vec()) };
        let Field { column, id, .. } = field;
        let damaged = || Error::internal(format!("{}.{} of {id} cannot be unsealed", column.table, column.name));
        let (nonce, ciphertext) = sealed.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let mut plain = ciphertext.to_vec();
        let opened = self.cipher(field).open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut plain);
        let length = opened.map_err(|_| damaged())?.len();
        plain.truncate(length);
        Ok(plain)
    }

    /// Reads the field from a row that has selected its column. `None` is a NULL.
    pub(crate) fn bytes(&self, row: &PgRow, field: Field) -> Result<Option<Vec<u8>>> {
        row.try_get::<Option<&[u8]>, _>(field.column.name)?.map(|stored| self.open(field, stored)).transpose()
    }

    pub(crate) fn text(&self, row: &PgRow, field: Field) -> Result<Option<String>> {
        self.bytes(row, field)?.map(String::from_utf8).transpose().map_err(Error::internal)
    }

    pub(crate) fn raw(&self, row: &PgRow, field: Field) -> Result<Option<RawJson>> {
        self.bytes(row, field)?.map(RawJson::parse_stored).transpose().map_err(db::unreadable(field.column.name))
    }

    /// A NULL is read as JSON's `null`.
    pub(crate) fn json<T: DeserializeOwned>(&self, row: &PgRow, field: Field) -> Result<T> {
        db::from_stored(self.bytes(row, field)?.as_deref().unwrap_or(b"null"), field.column.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> PayloadKey {
        PayloadKey::new(&SealingKey::new(&[byte; 32]).unwrap())
    }

    #[test]
    fn a_payload_opens_only_for_its_tenant_in_its_own_field() {
        let field = PayloadColumn::EVENT_DATA.at("run_a", 1);
        let sealed = key(1).seal(field, b"{}");
        assert_eq!(key(1).open(field, &sealed).unwrap(), b"{}");
        assert!(key(2).open(field, &sealed).is_err());
        for other in [
            PayloadColumn::EVENT_DATA.at("run_a", 2),
            PayloadColumn::EVENT_DATA.at("run_b", 1),
            PayloadColumn::EVENT_ENTRY.at("run_a", 1),
        ] {
            assert!(key(1).open(other, &sealed).is_err());
        }
    }

    #[test]
    fn sealing_adds_the_bytes_that_the_sql_function_opened_length_takes_off() {
        assert_eq!(key(1).seal(PayloadColumn::DELIVERY.of("msg_a"), b"").len(), 29);
    }
}
