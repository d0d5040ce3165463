//! Validates a call's arguments against its tool's input schema.

use sha2::{Digest, Sha256};
use toolway_mcp::{Arguments, RawJson, Schema, Violation};

use super::{KnownTool, MIB};
use crate::base::Cache;

/// A longer schema is only partly compiled, and so counts as this long. It has to fit into the cache, or every call
/// would compile it again.
const MAX_COUNTED_BYTES: usize = 1024 * 1024;
/// A compiled schema takes some tens of times the memory of its text.
const COMPILED_BYTES_PER_BYTE: usize = 60;
const SCHEMA_OVERHEAD_BYTES: usize = 4096;

/// A schema's text, and its hash.
pub(super) struct SchemaSource {
    text: RawJson,
    hash: [u8; 32],
}

impl SchemaSource {
    pub(super) fn new(text: RawJson) -> Self {
        Self { hash: Sha256::digest(text.as_bytes()).into(), text }
    }
}

#[derive(Clone)]
struct Compiled {
    /// `None` if the text is not a schema at all.
    schema: Option<Schema>,
    bytes: usize,
}

/// Compiled schemas by the hash of their text, so that all sessions share them.
pub(crate) struct Schemas(Cache<[u8; 32], Compiled>);

impl Schemas {
    pub(crate) fn new() -> Self {
        Self(Cache::new(128 * MIB, |compiled: &Compiled| compiled.bytes))
    }

    /// The ways in which the arguments do not fit. A tool without a usable schema takes any arguments.
    pub(crate) async fn violations(&self, known: &KnownTool, arguments: &Arguments) -> Vec<Violation> {
        let Some(source) = known.input_schema() else { return Vec::new() };
        let load = || async { Ok(compile(known.tool.name(), &source.text).await) };
        match self.0.get(&source.hash, |_| true, load).await {
            Ok(Compiled { schema: Some(schema), .. }) => schema.violations(arguments).await,
            _ => Vec::new(),
        }
    }
}

async fn compile(tool: &str, text: &RawJson) -> Compiled {
    match Schema::compile(text.clone()).await {
        Ok(schema) => {
            if let Some(defect) = schema.defect() {
                tracing::info!(tool, defect, "only a part of the schema is validated");
            }
            let counted = text.as_bytes().len().min(MAX_COUNTED_BYTES);
            Compiled { schema: Some(schema), bytes: SCHEMA_OVERHEAD_BYTES + COMPILED_BYTES_PER_BYTE * counted }
        }
        Err(error) => {
            tracing::info!(tool, %error, "not validated");
            Compiled { schema: None, bytes: SCHEMA_OVERHEAD_BYTES }
        }
    }
}
