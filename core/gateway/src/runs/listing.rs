//! Asks a run's servers for their tools, and decides whether the run can go on with their answers.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use super::{RunRequest, Runs};
use crate::{
    access::{Caller, Permit, Use},
    base::{Code, Error, Result},
    catalog::{self, Deadlines, Gathered, ServerError, Tool, ToolList},
};

/// How long a run without `servers` waits for each server. A run that names its servers waits for its whole timeout.
const LISTING_DEADLINE: Duration = Duration::from_secs(10);

/// What a run's servers offer its caller now.
#[derive(Default)]
pub(super) struct Listing {
    /// All tools that the caller may use, including those that the run's options exclude or that are not for models.
    tools: Vec<Tool>,
    pub(super) errors: Vec<ServerError>,
    /// The servers that answered.
    answered: Vec<String>,
    /// The server and the name of each tool that the caller may not use.
    withheld: Vec<(String, String)>,
    /// The name and the instructions of each server that has instructions.
    instructions: Vec<(String, String)>,
}

impl Listing {
    pub(super) async fn fetch(runs: &Runs, caller: &Caller, request: &RunRequest) -> Self {
        // In a cluster, the time in which a lost worker's sessions move does not count against a server. The server
        // therefore gets a deadline of its own, which starts once its session has been found.
        let failover_time = runs.sessions.failover_time();
        let (deadline, per_server_deadline) = match &request.servers {
            Some(_) => (request.timeout(), None),
            None if runs.cluster.is_standalone() => (LISTING_DEADLINE, None),
            None => (LISTING_DEADLINE + failover_time, Some(LISTING_DEADLINE)),
        };

        let deadlines = Deadlines { per_server: per_server_deadline, ..Deadlines::within(deadline) };
        let list = |permit: Permit| async move {
            let listing = || runs.catalogs.clone().tool_list(permit.clone(), deadlines);
            Ok(vec![runs.lifecycle.retry_during_outage(listing).await?])
        };
        let Gathered { items: lists, mut errors } =
            runs.catalogs.gather(request.permits(caller), deadline, list).await.without_failed_toolsets();

        // A server that the run names may have been deleted or disabled since the run was accepted.
        for server in request.servers.iter().flatten() {
            if let Err(error) = caller.permit(server, Use::SomeTools) {
                errors.push(ServerError::new(server, &error));
            }
        }

        let mut listing = Self { errors, ..Self::default() };
        for ToolList { server, permitted, withheld, instructions, .. } in lists {
            listing.instructions.extend(instructions.map(|text| (server.clone(), text)));
            listing.tools.extend(permitted);
            listing.withheld.extend(withheld.into_iter().map(|tool| (server.clone(), tool)));
            listing.answered.push(server);
        }
        listing
    }

    /// The tools that the run's model may call.
    pub(super) fn offered(&self, request: &RunRequest) -> Vec<Tool> {
        let is_offered = |tool: &&Tool| request.offers(tool.names()) && tool.is_for_models();
        self.tools.iter().filter(is_offered).cloned().collect()
    }

    /// The server and the name of each listed tool that the run's options exclude.
    pub(super) fn excluded(&self, request: &RunRequest) -> HashSet<(&str, &str)> {
        let excluded = self.tools.iter().filter(|tool| !request.offers(tool.names()));
        excluded.map(|tool| (tool.server.as_str(), tool.name.as_str())).collect()
    }

    /// The instructions of the servers that have a tool among the `offered` ones.
    pub(super) fn instructions(&self, offered: &[Tool]) -> Vec<String> {
        let servers: HashSet<_> = offered.iter().map(|tool| &tool.server).collect();
        let wanted = self.instructions.iter().filter(|(server, _)| servers.contains(server));
        catalog::instruction_paragraphs(wanted.map(|(server, text)| (server.as_str(), text.as_str())))
    }

    /// Each server that answered, with those of its tools that only an MCP App may call.
    pub(super) fn app_only_by_server(&self) -> BTreeMap<String, BTreeSet<String>> {
        let mut by_server: BTreeMap<_, _> =
            self.answered.iter().map(|server| (server.clone(), BTreeSet::new())).collect();
        for tool in self.tools.iter().filter(|tool| !tool.is_for_models()) {
            by_server.entry(tool.server.clone()).or_default().insert(tool.name.clone());
        }
        by_server
    }

    /// Fails if every server has failed, because a model without its tools would make its answer up. The exception is a
    /// missing login: the user has then chosen to go on without the server.
    pub(super) fn ensure_some_server(&self) -> Result<()> {
        if !self.answered.is_empty() || self.errors.iter().any(|error| error.login.is_some()) {
            return Ok(());
        }

        // An outage is reported in preference to a refusal, because trying again may then give the run a server.
        let failures = self.errors.iter().map(|error| Error::new(error.code, &*error.detail));
        let Some(failure) = failures.min_by_key(|failure| !failure.retryable) else { return Ok(()) };
        let code = if failure.retryable { Code::UpstreamUnavailable } else { failure.code };
        Err(Error::new(code, format!("the run can reach none of its servers: {failure}")))
    }

    /// The patterns that match no tool: first those in the run's options, then those of the caller's key or token.
    pub(super) fn unmatched_patterns(&self, caller: &Caller, request: &RunRequest) -> Vec<String> {
        let tools: Vec<_> = self.tools.iter().map(|tool| (tool.server.as_str(), tool.name.as_str())).collect();
        let answered: Vec<_> = self.answered.iter().map(String::as_str).collect();
        let permits = caller.permits_including(Use::SomeTools, |server| request.names(server));
        let servers = permits.iter().map(|permit| &*permit.server().name).filter(|server| request.includes(server));
        let unlisted: Vec<_> = servers.filter(|server| !answered.contains(server)).collect();

        let mut unmatched = Vec::new();
        if let Some(patterns) = &request.allowed_tools {
            unmatched.extend(patterns.unmatched(&tools, &unlisted));
        }
        // A restriction also counts if it matches the source of a toolset's tool.
        let with_sources: Vec<_> = self.tools.iter().flat_map(Tool::names).collect();
        for patterns in request.disabled_tools.iter().chain(&request.require_approval) {
            unmatched.extend(patterns.unmatched_restrictions(&with_sources, &unlisted));
        }

        let withheld = self.withheld.iter().map(|(server, tool)| (server.as_str(), tool.as_str()));
        let all_tools: Vec<_> = tools.iter().copied().chain(withheld).collect();
        unmatched.extend(caller.unmatched_patterns(&all_tools, &answered));
        unmatched
    }
}
