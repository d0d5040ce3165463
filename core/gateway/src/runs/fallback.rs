//! Chooses among a run's models, and checks that a model can serve the run.

use serde_json::{Map, Value};

use super::{RunRequest, Runs, journal::Journal, validation};
use crate::{
    access::Caller,
    base::{Error, Result},
    limits::{Limit, Subject},
    settings::ProviderKind,
};

/// The run's `params` for one of its models. They were written for `request.model`, so another vendor's model gets
/// only those that mean the same everywhere.
pub(super) fn params_for(caller: &Caller, request: &RunRequest, model: &str) -> Option<Map<String, Value>> {
    let params = request.params.as_ref()?;
    let provider = |model: &str| caller.tenant.providers.get(model.split('/').next()?);
    let (own, other) = (provider(&request.model), provider(model)?);
    // Many vendors speak Chat Completions, each with parameters of its own.
    let has_same_api = own.is_some_and(|own| {
        own.name == other.name
            || (own.settings.kind == other.settings.kind && own.settings.kind != ProviderKind::OpenAiChat)
    });
    if has_same_api {
        return Some(params.clone());
    }

    let mut portable = toolway_llm::params::portable(params);
    for name in toolway_llm::params::unsupported(other.settings.kind.adapter(), &portable) {
        portable.shift_remove(&name);
    }
    Some(portable)
}

/// Fails unless the caller may use this model with the run's parameters, and its cost can be counted where it must be.
pub(super) fn ensure_usable(caller: &Caller, request: &RunRequest, model: &str) -> Result<()> {
    let (provider, name) = caller.model(model)?;
    if caller.has_model_restrictions(model) {
        validation::check_params_are_plain(&params_for(caller, request, model).unwrap_or_default())?;
    }

    let limit = match request.max_cost_usd {
        Some(_) => "`max_cost_usd`",
        None if Subject::from(caller).has(Limit::UsdPerMonth) => "the limit `usd_per_month`",
        None => return Ok(()),
    };
    if provider.facts_of(name).price.is_none() {
        let detail = format!("{limit} needs a price for `{model}`; add one to its provider's `models`");
        return Err(Error::invalid(detail));
    }
    Ok(())
}

/// Refuses a run with more tools than its provider takes. Dropping some in silence would leave the model unable to do
/// what its caller expects.
pub(super) fn check_tool_count(caller: &Caller, request: &RunRequest, model: &str, tools: usize) -> Result<()> {
    let (provider, _) = caller.model(model)?;
    let max = provider.max_tools();
    if tools <= max || request.text_mode().is_some() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the run has {tools} tools, and its provider's `max_tools` is {max}; set `tool_search`, or narrow them with \
         `servers` or `allowed_tools`"
    )))
}

/// The models that could serve the run, in the order of its request.
fn usable<'a>(caller: &'a Caller, request: &'a RunRequest, tools: usize) -> impl Iterator<Item = &'a str> {
    request.models().filter(move |model| {
        ensure_usable(caller, request, model).and_then(|()| check_tool_count(caller, request, model, tools)).is_ok()
    })
}

/// The models that the run could still switch to.
pub(super) fn untried<'a>(caller: &'a Caller, request: &'a RunRequest, journal: &Journal) -> Vec<&'a str> {
    if request.fallback_models.is_none() {
        return Vec::new();
    }
    let tools = journal.tools.as_ref().map_or(0, |tools| tools.count());
    let has_tried = |model: &str| model == journal.model(request) || journal.failed_models.iter().any(|it| it == model);
    usable(caller, request, tools).filter(|model| !has_tried(model)).collect()
}

impl Runs {
    /// The model that a run begins with. It is a fallback only if those before it are known to be down.
    pub(super) fn first_model<'a>(&self, caller: &'a Caller, request: &'a RunRequest, tools: usize) -> &'a str {
        if request.fallback_models.is_none() {
            return &request.model;
        }
        usable(caller, request, tools).find(|model| self.outages.admits(caller, model)).unwrap_or(&request.model)
    }

    /// The first of these models that is not known to be down, or else the first of all.
    pub(super) fn best_of<'a>(&self, caller: &Caller, models: &[&'a str]) -> Option<&'a str> {
        models.iter().find(|model| self.outages.admits(caller, model)).or(models.first()).copied()
    }
}
