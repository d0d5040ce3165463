//! Compiles a tenant's stored rules for its snapshot.

use std::sync::Arc;

use super::{Tenants, store::definitions::DefinitionRow};
use crate::{
    base::{Error, Result},
    policy::{CompiledRule, MAX_COMPILED_BYTES},
    settings::{Definition, Rule},
    vault::SealingKey,
};

const MAX_LOADED_BYTES: usize = 2 * MAX_COMPILED_BYTES;

impl Tenants {
    /// The rules among these definitions, by name. Leaving one out would let calls through, so one that cannot be read
    /// or compiled denies every call.
    pub(super) async fn compile_rules(&self, rows: &[DefinitionRow], key: &SealingKey) -> Vec<Arc<CompiledRule>> {
        let mut rules = Vec::new();
        let mut bytes = 0;
        for row in rows.iter().filter(|row| row.kind == Rule::KIND) {
            // Saving a rule checks the limit too, but rules that are saved at the same moment can pass it together.
            let compiled = match bytes {
                ..=MAX_LOADED_BYTES => self.compiled_rules.get(&row.revision, |_| true, || compile(row, key)).await,
                _ => Err(Error::invalid("the tenant's rules are too large")),
            };
            let rule = compiled.unwrap_or_else(|error| {
                let DefinitionRow { tenant_id, name, .. } = row;
                tracing::warn!(%tenant_id, %name, code = %error.code, "an unusable rule denies every call");
                Arc::new(CompiledRule::deny_all(row.name.clone(), row.tenant_id.is_shared(), row.updated_at))
            });
            bytes += rule.bytes();
            rules.push(rule);
        }
        rules.sort_by(|a, b| a.name.cmp(&b.name));
        rules
    }
}

async fn compile(row: &DefinitionRow, key: &SealingKey) -> Result<Arc<CompiledRule>> {
    let stored = row.open::<Rule>(key)?;
    let settings = Rule { created_at: Some(stored.created_at), updated_at: Some(stored.updated_at), ..stored.settings };
    CompiledRule::new(stored.name, stored.is_shared, settings).await.map(Arc::new)
}
