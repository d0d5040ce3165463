//! Asks a run's servers for their tools, and decides whether the run can go on with what they gave.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::RunRequest;
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Permit, Use},
    catalog::{self, Gathered, ServerError, Tool, ToolList},
};

/// How long a run waits for a server that it did not name. One that it named gets its whole timeout.
const LISTING_DEADLINE: Duration = Duration::from_secs(10);

/// What a run's servers offer its caller now.
#[derive(Default)]
pub(super) struct Listing {
    /// Before the run's own patterns, and with the tools that are not for models.
    pub(super) tools: Vec<Tool>,
    pub(super) errors: Vec<ServerError>,
    /// The servers that answered.
    pub(super) listed: Vec<String>,
    /// The server and the name of each tool that the caller may not use.
    withheld: Vec<(String, String)>,
    /// Each server that has instructions for the model, with them.
    instructions: Vec<(String, String)>,
}

impl Listing {
    pub(super) async fn fetch(gateway: &Arc<Gateway>, caller: &Caller, request: &RunRequest) -> Self {
        // The wait for a lost worker's sessions to move does not count against a server.
        let (deadline, for_the_server) = match &request.servers {
            Some(_) => (request.timeout(), None),
            None if gateway.keeps_to_itself() => (LISTING_DEADLINE, None),
            None => (LISTING_DEADLINE + gateway.failover_time(), Some(LISTING_DEADLINE)),
        };
        let list = |permit: Permit| {
            let gateway = gateway.clone();
            async move {
                let server = permit.server().name.clone();
                let listing = gateway.persist(|| gateway.clone().tool_list(permit.clone(), for_the_server));
                // The task outlives the deadline in order to fill the cache, but must not retry for ever.
                let patience = deadline + gateway.failover_time();
                let list = timeout(patience, listing).await.map_err(|_| catalog::too_slow(&server, patience))??;
                Ok(vec![list])
            }
        };
        let Gathered { items: lists, mut errors } = catalog::gather(request.permits(caller), deadline, list).await;
        // A named server can have been deleted or disabled since the run was accepted.
        let refusal = |server: &String| Some(ServerError::new(server, &caller.permit(server, Use::SomeTools).err()?));
        errors.extend(request.servers.iter().flatten().filter_map(refusal));
        let mut listing = Self { errors, ..Self::default() };
        for ToolList { server, permitted, withheld, instructions } in lists {
            listing.instructions.extend(instructions.map(|text| (server.clone(), text)));
            listing.tools.extend(permitted);
            listing.withheld.extend(withheld.into_iter().map(|tool| (server.clone(), tool)));
            listing.listed.push(server);
        }
        listing
    }

    /// The tools that the run's model gets.
    pub(super) fn offered(&self, request: &RunRequest) -> Vec<Tool> {
        let is_offered =
            |tool: &&Tool| request.offers(&tool.server, &tool.name) && catalog::is_for_models(&tool.definition);
        self.tools.iter().filter(is_offered).cloned().collect()
    }

    /// The instructions of the servers whose tools the model gets.
    pub(super) fn instructions(&self, request: &RunRequest) -> Vec<String> {
        let offered: HashSet<_> = self.offered(request).into_iter().map(|tool| tool.server).collect();
        let wanted = self.instructions.iter().filter(|(server, _)| offered.contains(server));
        catalog::instruction_paragraphs(wanted.map(|(server, text)| (server.as_str(), text.as_str())))
    }

    pub(super) fn app_only(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| !catalog::is_for_models(&tool.definition))
    }

    /// A model without its tools would answer from its imagination. Only a missing login lets the run go on without any
    /// server, because its user has chosen that.
    pub(super) fn ensure_some_server(&self) -> Result<()> {
        let lacks_login = self.errors.iter().any(|error| error.need.is_some());
        let failures = self.errors.iter().map(|error| Error::new(error.code, &*error.detail));
        // An outage is reported before a refusal, since trying again may then give the run a server.
        match failures.min_by_key(|failure| !failure.retryable) {
            Some(failure) if self.listed.is_empty() && !lacks_login => {
                let code = if failure.retryable { Code::UpstreamUnavailable } else { failure.code };
                Err(Error::new(code, format!("the run can reach none of its servers: {failure}")))
            }
            _ => Ok(()),
        }
    }

    /// The patterns in the run's options that name none of these tools, and then those of the caller's key or token.
    pub(super) fn unmatched_patterns(&self, caller: &Caller, request: &RunRequest) -> Vec<String> {
        let tools: Vec<_> = self.tools.iter().map(|tool| (tool.server.as_str(), tool.name.as_str())).collect();
        let permits = caller.permits(Use::SomeTools);
        let servers = permits.iter().map(|permit| &*permit.server().name).filter(|server| request.includes(server));
        let unlisted: Vec<_> = servers.filter(|server| self.listed.iter().all(|listed| listed != server)).collect();
        let allowed = request.allowed_tools.iter().flat_map(|list| list.unmatched(&tools, &unlisted));
        let restricting = request.disabled_tools.iter().chain(&request.require_approval);
        let restricting = restricting.flat_map(|list| list.unmatched_restrictions(&tools, &unlisted));
        let withheld = self.withheld.iter().map(|(server, tool)| (server.as_str(), tool.as_str()));
        let all_tools: Vec<_> = tools.iter().copied().chain(withheld).collect();
        let listed: Vec<_> = self.listed.iter().map(String::as_str).collect();
        allowed.chain(restricting).chain(caller.unmatched_patterns(&all_tools, &listed)).collect()
    }
}
