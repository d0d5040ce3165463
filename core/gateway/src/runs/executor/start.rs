//! A run's first step, which decides the tools that its model is offered.

use toolway_mcp::RawJson;

use super::{Executor, Exit};
use crate::{
    limits::parsed_size,
    runs::{RunEvent, conversation::PreviousRun, fallback, journal::Entry, listing::Listing, loading, tools::Toolbox},
};

impl Executor {
    /// Records either the run's start, or the logins that the run has to wait for before it tries again.
    pub(super) async fn start(&mut self) -> Result<(), Exit> {
        let fetch = async {
            let caller = self.current_caller().await?;
            let listing = Listing::fetch(&self.writer.runs, &caller, &self.request).await;
            Ok((caller, listing))
        };
        let (caller, listing) = self.unless_interrupted(Box::pin(fetch)).await?;

        let tools = match self.previous.as_ref().and_then(|previous| previous.reusable_tools(&self.request)) {
            Some(previous_tools) => previous_tools.still_offered(&caller, &self.request, &listing),
            None => Toolbox::new(&self.request, &listing).map_err(Exit::Failed)?,
        };
        fallback::check_tool_count(&caller, &self.request, &self.request.model, tools.count()).map_err(Exit::Failed)?;

        // A run waits for logins only to servers that it has named, and asks for them only once.
        if self.request.servers.is_some() && self.writer.journal.start_logins.is_empty() {
            for error in &listing.errors {
                if let Some(login) = &error.login {
                    self.writer.record_login(&error.server, login);
                }
            }
            if self.writer.journal.is_waiting() {
                return Ok(());
            }
        }

        if let Err(error) = listing.ensure_some_server() {
            self.writer.journal.summary.server_errors = listing.errors;
            return Err(Exit::Failed(error));
        }

        let unmatched_patterns = listing.unmatched_patterns(&caller, &self.request);
        let server_errors = listing.errors;
        let event = RunEvent::Started {
            id: self.writer.claim.id.clone(),
            tools: tools.specs.len(),
            server_errors: server_errors.clone(),
            unmatched_patterns: unmatched_patterns.clone(),
        };
        let model = self.writer.runs.first_model(&caller, &self.request, tools.count()).to_owned();
        let tools_of = self.previous.as_ref().and_then(|previous| previous.holder_of(&tools));
        let has_same_prefix =
            |previous: PreviousRun| tools_of.is_some() && previous.has_same_prompt_prefix(&self.request, &model);
        let forgets_reasoning = self.previous.take().is_some_and(|previous| !has_same_prefix(previous));

        // The memory for the previous run's tools has been counted, and is free now for the same ones.
        if tools_of.is_some() {
            let entry = Entry::Started { tools: None, tools_of, server_errors, forgets_reasoning, unmatched_patterns };
            self.writer.record(entry, &event);
            self.writer.journal.set_tools(tools);
        } else {
            let room = &mut self.writer.room;
            let bytes = parsed_size(&RawJson::of(&tools));
            loading::ensure_fits(room, room.kept() + bytes).map_err(Exit::Failed)?;
            room.ensure_spare(bytes).map_err(|_| Exit::NoRoom)?;
            let entry =
                Entry::Started { tools: Some(tools), tools_of, server_errors, forgets_reasoning, unmatched_patterns };
            self.writer.record(entry, &event);
        }

        if model != self.request.model {
            let reason = format!("`{}` has been down for an earlier run", self.request.model);
            let event = RunEvent::ModelSwitched { from: self.request.model.clone(), to: model.clone(), reason };
            self.writer.record(Entry::ModelSwitched { model, failed: None }, &event);
        }
        Ok(())
    }
}
