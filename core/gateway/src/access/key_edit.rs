//! Changes a key's name and restrictions. The key's tokens, streams and waiting work follow the change.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Access, Caller, Key, Revocation,
    keys::expiry,
    rights::{MAX_LAYERS, Rights},
    store::{self, KeyRow},
};
use crate::{
    base::{Attributes, Error, KeyId, Patterns, Result, ToolPatterns, check_label, document},
    cluster::Change,
    settings::Scope,
};

/// The fields of a key that a patch can change.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Editable {
    name: Option<String>,
    scopes: Vec<Scope>,
    allowed_tools: Option<ToolPatterns>,
    allowed_models: Option<Patterns>,
    allowed_agents: Option<Patterns>,
    #[serde(default)]
    attributes: Attributes,
    expires_at: Option<DateTime<Utc>>,
}

impl Editable {
    fn of(row: &KeyRow) -> Self {
        let rights = &row.rights.0;
        Self {
            name: row.name.clone(),
            scopes: rights.scopes.clone(),
            allowed_tools: rights.tools.last().cloned(),
            allowed_models: rights.models.last().cloned(),
            allowed_agents: rights.agents.last().cloned(),
            attributes: rights.attributes.clone(),
            expires_at: row.expires_at,
        }
    }
}

/// Replaces a key's last layer of patterns with `own`. The layers that it has inherited stay, and so do the caller's.
fn replace_own_layer<'a, T: Clone + PartialEq + 'a>(
    layers: &mut Vec<T>,
    own: Option<T>,
    of_caller: impl Iterator<Item = &'a T>,
) -> Result<()> {
    if layers.last() == own.as_ref() {
        return Ok(());
    }

    layers.pop();
    for layer in of_caller {
        if !layers.contains(layer) {
            layers.push(layer.clone());
        }
    }
    layers.extend(own);
    if layers.len() > MAX_LAYERS {
        return Err(Error::invalid(format!("restricted keys can make each other only {MAX_LAYERS} deep")));
    }
    Ok(())
}

impl Caller {
    /// The rights of a key after this caller has edited it.
    fn edited_rights(&self, row: &KeyRow, new: &Editable) -> Result<Rights> {
        let mut rights =
            Rights { scopes: new.scopes.clone(), attributes: new.attributes.clone(), ..row.rights.0.clone() };
        rights.scopes.sort();
        rights.scopes.dedup();
        if row.end_user.0.is_some() && rights.scopes.contains(&Scope::Manage) {
            return Err(Error::invalid("a key that is bound to a user cannot have the scope `manage`"));
        }

        replace_own_layer(&mut rights.tools, new.allowed_tools.clone(), self.tool_layers())?;
        replace_own_layer(&mut rights.models, new.allowed_models.clone(), self.all_rights().flat_map(|it| &it.models))?;
        replace_own_layer(&mut rights.agents, new.allowed_agents.clone(), self.all_rights().flat_map(|it| &it.agents))?;
        Ok(rights)
    }
}

impl Access {
    /// Changes a key by a JSON merge patch.
    ///
    /// # Errors
    /// The caller lacks `manage`, there is no such key, or the key has or would get rights that the caller lacks.
    pub async fn patch_key(&self, caller: &Caller, id: &KeyId, patch: &Value) -> Result<Key> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        let row = store::lock_key(&mut tx, id).await?.ok_or_else(|| Error::not_found("key", id))?;

        let old = Editable::of(&row);
        let new: Editable = document::patched(&old, patch)?;
        if let Some(name) = &new.name {
            check_label("`name`", name)?;
        }
        if new.expires_at != old.expires_at {
            expiry(new.expires_at, None)?;
        }
        let rights = caller.edited_rights(&row, &new)?;
        if !caller.could_have_granted(&row.rights.0, row.expires_at)
            || !caller.could_have_granted(&rights, new.expires_at)
        {
            return Err(Error::forbidden(
                "before or after the change, the key has a scope that the caller lacks, expires later than the caller, \
                 or lacks one of the caller's patterns or attributes",
            ));
        }

        let row = store::update_key(&mut tx, id, new.name.as_deref(), &rights, new.expires_at).await?;
        let hashes = store::hashes_of_key(&mut tx, id).await?;
        let user = row.end_user.0.clone().unwrap_or_default();
        caller.audit("key.updated", id).about(&user).between(Some(&old), &new).write(&mut tx).await?;
        self.cluster.changes.commit(tx, hashes.into_iter().map(Change::Key)).await?;
        self.events.publish(Revocation::Key(caller.tenant.id.clone(), id.clone())).await;
        Ok(row.into())
    }
}
