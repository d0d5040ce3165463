//! Finds what is wrong with a toolset, by comparing it with its sources' lists.

use std::{sync::Arc, time::Duration};

use super::{
    declared::DeclaredArguments,
    listing::{Contents, Deadlines, repeated_name},
};
use crate::{
    access::{Caller, Permit},
    base::{Code, Error, Result, glob},
    catalog::{Catalogs, Check, Stage, Tool, check::unmatched_patterns},
    settings::{Server, Toolset, ToolsetEntry},
};

const CHECK_DEADLINE: Duration = Duration::from_secs(60);
/// How long saving a toolset waits for its sources. One that is later is not compared.
const SAVE_DEADLINE: Duration = Duration::from_secs(3);
/// The most problems that a check describes.
const MAX_PROBLEMS: usize = 20;

impl Catalogs {
    pub(in crate::catalog) async fn check_toolset(self: &Arc<Self>, permit: Permit) -> Result<Check> {
        let contents = self.clone().contents(permit.clone(), Deadlines::within(CHECK_DEADLINE)).await?;
        let (missing, problems) = permit.toolset().map(|toolset| contents.compare_with(toolset)).unwrap_or_default();
        let failures: Vec<_> = contents.errors.iter().map(|error| error.detail.clone()).collect();

        let stage = |name: &str, problems: &[String]| Stage {
            name: name.to_owned(),
            status: if problems.is_empty() { "ok" } else { "failed" }.to_owned(),
            detail: (!problems.is_empty()).then(|| problems[..problems.len().min(MAX_PROBLEMS)].join("; ")),
        };
        let stages = vec![stage("sources", &failures), stage("listing", &problems)];
        let detail = stages.iter().filter_map(|stage| stage.detail.clone()).reduce(|a, b| format!("{a}; {b}"));
        let error = contents.errors.first().map_or_else(|| Error::new(Code::NotFound, ""), |error| error.to_error());

        let names: Vec<_> = contents.tools.iter().map(|(_, tool)| tool.name.as_str()).collect();
        let at_sources: Vec<_> = contents.tools.iter().flat_map(|(_, tool)| tool.names().skip(1)).collect();
        Ok(Check {
            ok: detail.is_none(),
            error: detail.map(|detail| error.with_detail(detail).into()),
            stages,
            instructions: permit.server().settings.instructions.clone(),
            tools: Some(names.len()),
            unmatched_patterns: [missing, unmatched_patterns(&permit, &names, &at_sources)].concat(),
            ..Check::default()
        })
    }

    /// Refuses a toolset that is about to be saved, if two of its entries offer the same name now.
    pub(crate) async fn ensure_distinct_names(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        toolset: Server,
    ) -> Result<()> {
        let entries = toolset.tools.as_deref().unwrap_or_default();
        // What a shared toolset is made of depends on the tenant.
        if entries.len() < 2 || !entries.iter().any(ToolsetEntry::is_wildcard) || caller.tenant.id.is_shared() {
            return Ok(());
        }

        let permit = caller.permit_to_save(name.parse()?, toolset)?;
        match self.clone().contents(permit, Deadlines::within(SAVE_DEADLINE)).await?.repeated.first() {
            Some(name) => Err(Error::invalid(repeated_name(name))),
            None => Ok(()),
        }
    }
}

impl Contents {
    /// The entries that match no tool, and a sentence for each problem.
    fn compare_with(&self, toolset: Toolset) -> (Vec<String>, Vec<String>) {
        let (mut missing, mut problems) = (Vec::new(), Vec::new());
        for entry in toolset.0 {
            let Some(listed) = self.sources.get(entry.server()) else {
                let is_gone = self.errors.iter().any(|it| it.server == entry.server() && it.code == Code::NotFound);
                missing.extend(is_gone.then(|| entry.tool.clone()));
                continue;
            };

            let tools: Vec<&Tool> = listed.iter().filter(|tool| glob(entry.pattern(), &tool.name)).collect();
            if tools.is_empty() {
                missing.push(entry.tool.clone());
                problems.push(format!("there is no tool `{}`, or it is disabled or differs from its pin", entry.tool));
            } else if !entry.arguments.is_empty() {
                // With a misspelt name, the argument that was meant to be fixed is left to the caller.
                let declared: Vec<_> = tools.iter().map(|tool| DeclaredArguments::of(&tool.definition)).collect();
                let is_taken = |name: &str| declared.iter().any(|it| it.has(name));
                let unknown =
                    entry.arguments.keys().filter(|name| !is_taken(name) && declared.iter().any(|it| it.lacks(name)));
                problems.extend(unknown.map(|name| format!("`{}` has no argument `{name}`", entry.tool)));
            }
        }
        problems.extend(self.repeated.iter().map(|name| repeated_name(name)));
        (missing, problems)
    }
}
