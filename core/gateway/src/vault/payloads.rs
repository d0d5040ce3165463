//! The cipher for payloads: arguments, results, error texts, transcripts and queued webhooks.
//!
//! Each value has a key of its own, derived from its tenant's key, its column and its row, so a copy in another row or
//! column cannot be opened. The cipher is AES-256-GCM, which processors run several times as fast as the cipher for
//! secrets. A sealed payload is the byte 2, a nonce, the ciphertext and a tag.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Serialize, de::DeserializeOwned};
use toolway_mcp::RawJson;

use super::{SealingKey, hmac};
use crate::base::{Error, Result, json};

/// The first byte of a sealed payload. No text begins with it, so it tells sealed payloads from plain ones.
const SEALED: u8 = 2;
const HEAD_BYTES: usize = 1 + NONCE_LEN;

/// A column that holds payloads.
#[derive(Clone, Copy)]
pub(crate) struct PayloadColumn {
    pub(crate) table: &'static str,
    pub(crate) name: &'static str,
    /// The column that holds the row's id.
    pub(crate) id: &'static str,
    /// The column that numbers the rows, in a table that can have several rows with one id.
    pub(crate) position: Option<&'static str>,
    /// The table name that goes into the derivation of keys. It is part of the stored format, so it stays the same
    /// when rows move to another table.
    key_label: &'static str,
}

impl PayloadColumn {
    pub(crate) const CALL_ARGUMENTS: Self = Self::new("calls", "arguments");
    pub(crate) const CALL_RESULT: Self = Self::new("calls", "result");
    pub(crate) const CALL_ERROR: Self = Self::new("calls", "error");
    pub(crate) const CALL_LOG_ARGUMENTS: Self = Self::CALL_ARGUMENTS.in_table("call_log");
    pub(crate) const CALL_LOG_RESULT: Self = Self::CALL_RESULT.in_table("call_log");
    pub(crate) const CALL_LOG_ERROR: Self = Self::CALL_ERROR.in_table("call_log");
    pub(crate) const CALL_ATTRIBUTES: Self = Self::new("calls", "attributes");
    pub(crate) const CALL_LOG_ATTRIBUTES: Self = Self::CALL_ATTRIBUTES.in_table("call_log");
    pub(crate) const RESULT_PART: Self = Self::new("result_parts", "part").numbered("call_id", "place");
    pub(crate) const ACTION_REQUEST: Self = Self::new("actions", "request");
    pub(crate) const ACTION_ANSWER: Self = Self::new("actions", "answer");
    pub(crate) const RUN_REQUEST: Self = Self::new("runs", "request");
    pub(crate) const RUN_SUMMARY: Self = Self::new("runs", "summary");
    pub(crate) const RUN_TITLE: Self = Self::new("runs", "title");
    pub(crate) const RUN_INSTRUCTIONS: Self = Self::new("runs", "instructions");
    pub(crate) const RUN_TRANSCRIPT: Self = Self::new("runs", "transcript");
    pub(crate) const RUN_REASONING: Self = Self::new("runs", "reasoning");
    pub(crate) const EVENT_DATA: Self = Self::new("run_events", "data").numbered("run_id", "seq");
    pub(crate) const EVENT_ENTRY: Self = Self::new("run_events", "entry").numbered("run_id", "seq");
    pub(crate) const DELIVERY: Self = Self::new("deliveries", "payload");
    pub(crate) const CREDENTIAL_FAILURE: Self = Self::new("credentials", "failure");

    pub(crate) const ALL: [Self; 21] = [
        Self::CALL_ATTRIBUTES,
        Self::CALL_LOG_ATTRIBUTES,
        Self::CALL_ARGUMENTS,
        Self::CALL_RESULT,
        Self::CALL_ERROR,
        Self::CALL_LOG_ARGUMENTS,
        Self::CALL_LOG_RESULT,
        Self::CALL_LOG_ERROR,
        Self::RESULT_PART,
        Self::ACTION_REQUEST,
        Self::ACTION_ANSWER,
        Self::RUN_REQUEST,
        Self::RUN_SUMMARY,
        Self::RUN_TITLE,
        Self::RUN_INSTRUCTIONS,
        Self::RUN_TRANSCRIPT,
        Self::RUN_REASONING,
        Self::EVENT_DATA,
        Self::EVENT_ENTRY,
        Self::DELIVERY,
        Self::CREDENTIAL_FAILURE,
    ];

    const fn new(table: &'static str, name: &'static str) -> Self {
        Self { table, name, id: "id", position: None, key_label: table }
    }

    const fn numbered(self, id: &'static str, position: &'static str) -> Self {
        Self { id, position: Some(position), ..self }
    }

    /// The same column in another table. It has the same keys, so sealed values can be moved between the two.
    const fn in_table(self, table: &'static str) -> Self {
        Self { table, ..self }
    }

    /// This column in the row with this id.
    pub(crate) fn of(self, id: &str) -> Field<'_> {
        self.at(id, 0)
    }

    /// This column in the row with this id and this position.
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
    pub(crate) fn new(tenant_key: &SealingKey) -> Self {
        Self(tenant_key.derive(&["payloads"]))
    }

    fn cipher(&self, Field { column, id, position }: Field) -> LessSafeKey {
        let key = hmac(&self.0, &[format!("{}.{}/{position}/{id}", column.key_label, column.name).as_bytes()]);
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
        self.seal(field, json::to_text(value).as_bytes())
    }

    /// Decrypts the bytes of a column. Release 0.1.0 stored payloads as plain text, which is returned as it is until a
    /// background task has sealed it.
    pub(crate) fn open(&self, field: Field, stored: &[u8]) -> Result<Vec<u8>> {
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

    pub(crate) fn open_text(&self, field: Field, stored: &[u8]) -> Result<String> {
        String::from_utf8(self.open(field, stored)?).map_err(Error::internal)
    }

    pub(crate) fn open_raw(&self, field: Field, stored: &[u8]) -> Result<RawJson> {
        RawJson::parse_stored(self.open(field, stored)?).map_err(json::unreadable(field.column.name))
    }

    pub(crate) fn open_json<T: DeserializeOwned>(&self, field: Field, stored: &[u8]) -> Result<T> {
        json::from_stored(&self.open(field, stored)?, field.column.name)
    }

    pub(crate) fn open_optional_text(&self, field: Field, stored: Option<&[u8]>) -> Result<Option<String>> {
        stored.map(|stored| self.open_text(field, stored)).transpose()
    }

    pub(crate) fn open_optional_raw(&self, field: Field, stored: Option<&[u8]>) -> Result<Option<RawJson>> {
        stored.map(|stored| self.open_raw(field, stored)).transpose()
    }

    /// Returns `None` for SQL's `NULL` and for JSON's `null` alike.
    pub(crate) fn open_optional_json<T: DeserializeOwned>(
        &self,
        field: Field,
        stored: Option<&[u8]>,
    ) -> Result<Option<T>> {
        stored.map_or(Ok(None), |stored| self.open_json(field, stored))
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
    fn a_payload_that_was_sealed_for_calls_opens_in_the_call_log() {
        let sealed = key(1).seal(PayloadColumn::CALL_RESULT.of("call_a"), b"{}");
        assert_eq!(key(1).open(PayloadColumn::CALL_LOG_RESULT.of("call_a"), &sealed).unwrap(), b"{}");
    }

    #[test]
    fn a_plain_payload_is_read_as_it_is() {
        assert_eq!(key(1).open_text(PayloadColumn::DELIVERY.of("msg_a"), b"{}").unwrap(), "{}");
    }

    #[test]
    fn sealing_adds_the_bytes_that_the_sql_function_opened_length_takes_off() {
        assert_eq!(key(1).seal(PayloadColumn::DELIVERY.of("msg_a"), b"").len(), 29);
    }
}
