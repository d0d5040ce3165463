//! The operations that manage a tenant's rules, and that try one on stored calls. `policy` applies them.
//!
//! A rule is compiled before it is saved, so a stored rule always compiles.

mod trial;

use std::sync::Arc;

use serde_json::Value;

pub use self::trial::RuleTrial;
use crate::{
    access::Caller,
    base::{Code, EditOptions, Error, Name, Page, Paging, Result, Saved},
    calls::Calls,
    catalog::Catalogs,
    definitions::Definitions,
    policy::{CompiledRule, MAX_COMPILED_BYTES},
    settings::{Definition, Rule},
    store::Db,
};

/// The rules of all tenants.
pub struct Rules {
    db: Arc<Db>,
    definitions: Arc<Definitions>,
    catalogs: Arc<Catalogs>,
    calls: Arc<Calls>,
}

impl Rules {
    pub(crate) fn new(
        db: Arc<Db>,
        definitions: Arc<Definitions>,
        catalogs: Arc<Catalogs>,
        calls: Arc<Calls>,
    ) -> Arc<Self> {
        Arc::new(Self { db, definitions, catalogs, calls })
    }

    /// Creates or replaces a rule. If `rule` is `None`, an existing rule stays as it is.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or the rule is not valid.
    pub async fn put(
        &self,
        caller: &Caller,
        name: &str,
        rule: Option<Rule>,
        options: &EditOptions,
    ) -> Result<Saved<Rule>> {
        let edit = |old: Option<&Rule>| match (rule.clone(), old) {
            (Some(new), Some(old)) => Ok(new.with_secrets_of(old)),
            (Some(new), None) => Ok(new),
            (None, Some(old)) => Ok(old.clone()),
            (None, None) => Err(Error::invalid("a new rule needs a body with its `tools` and its `effect`")),
        };
        self.save(caller, name, options, edit).await
    }

    /// Changes a rule by a JSON merge patch.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, it has no such rule, or the result is not valid.
    pub async fn patch(&self, caller: &Caller, name: &str, patch: &Value, options: &EditOptions) -> Result<Rule> {
        let edit = |old: Option<&Rule>| old.ok_or_else(|| not_owned(caller, name))?.patched(patch);
        Ok(self.save(caller, name, options, edit).await?.value)
    }

    /// Compiling is too slow to do under the tenant's lock. So a preview is compiled first.
    async fn save(
        &self,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        edit: impl Fn(Option<&Rule>) -> Result<Rule>,
    ) -> Result<Saved<Rule>> {
        caller.require_whole_tenant("rules")?;
        let name: Name = name.parse()?;
        let is_shared = caller.tenant.id.is_shared();

        let draft = self.definitions.preview(caller, &name, options, |old| edit(old)?.checked(caller.into())).await?;
        let compiled = CompiledRule::new(name.clone(), is_shared, draft).await?;
        ensure_room(caller, &compiled)?;

        let mut generates_secret = false;
        let edit_as_compiled = |old: Option<&Rule>| {
            let rule = edit(old)?;
            generates_secret = rule.secret.is_none();
            if (&rule.when, &rule.patterns) != (&compiled.settings.when, &compiled.settings.patterns) {
                return Err(Error::new(Code::Conflict, "the rule was changed at the same time; try again"));
            }
            rule.checked(caller.into())
        };
        let Saved { value: stored, created } = self.definitions.save(caller, &name, options, edit_as_compiled).await?;

        let rule = Rule { created_at: Some(stored.created_at), updated_at: Some(stored.updated_at), ..stored.settings };
        let secret = rule.secret.clone().filter(|_| generates_secret && !options.dry_run);
        Ok(Saved { value: Rule { secret, ..rule.shown(&name, is_shared, caller.into()) }, created })
    }

    /// Returns one rule, without its secrets. If both the tenant and the operator have one, it is the tenant's.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or there is no such rule.
    pub fn get(&self, caller: &Caller, name: &str) -> Result<Rule> {
        caller.require_whole_tenant("rules")?;
        Ok(find(caller, name)?.shown(caller.into()))
    }

    /// Lists by name the rules that bind the tenant, which include the operator's.
    ///
    /// # Errors
    /// The caller lacks `manage`, or sees only part of its tenant.
    pub fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Rule>> {
        caller.require_whole_tenant("rules")?;
        // The mark keeps two rules of the same name apart, and sorts before every character of a name.
        let key = |rule: &Rule| format!("{}{}", rule.name, if rule.shared { "!" } else { "" });
        let shown = caller.tenant.policy.rules().iter().map(|rule| rule.shown(caller.into()));
        let mut rules: Vec<_> = shown.filter(|rule| paging.admits(&key(rule))).collect();
        rules.sort_by_cached_key(key);
        paging.page(rules, key)
    }

    /// Deletes a rule.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or it has no such rule.
    pub async fn delete(&self, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require_whole_tenant("rules")?;
        let tx = self.db.begin(caller).await?;
        let deleted = self.definitions.delete::<Rule>(tx, caller, name, options, None).await;
        deleted.map_err(|error| if error.code == Code::NotFound { not_owned(caller, name) } else { error })
    }
}

fn find<'a>(caller: &'a Caller, name: &str) -> Result<&'a Arc<CompiledRule>> {
    let rule = caller.tenant.policy.rules().iter().find(|rule| rule.name.as_str() == name);
    rule.ok_or_else(|| Error::not_found(Rule::KIND, name))
}

/// The error for changing a rule that the tenant does not have.
fn not_owned(caller: &Caller, name: &str) -> Error {
    match find(caller, name) {
        Ok(rule) if rule.is_shared && !caller.tenant.id.is_shared() => {
            Error::forbidden(format!("the rule `{name}` is shared, and only the operator changes it"))
        }
        _ => Error::not_found(Rule::KIND, name),
    }
}

fn ensure_room(caller: &Caller, new: &CompiledRule) -> Result<()> {
    let others = caller.tenant.policy.rules().iter().filter(|it| it.is_shared == new.is_shared && it.name != new.name);
    if others.map(|rule| rule.bytes()).sum::<usize>() + new.bytes() <= MAX_COMPILED_BYTES {
        return Ok(());
    }
    let detail = format!(
        "a tenant's compiled rules may take {} MiB; use fewer or smaller regular expressions",
        MAX_COMPILED_BYTES >> 20
    );
    Err(Error::new(Code::QuotaExceeded, detail))
}
