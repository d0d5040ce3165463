//! Asks a run's servers for their tools, and decides whether the run can go on with what they gave.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::RunRequest;
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Permit, Use},
    catalog::{self, Gathered, ServerError, Tool},
};

/// How long a run waits for a server that it did not name. One that it named gets its whole timeout.
const LISTING_DEADLINE: Duration = Duration::from_secs(10);

/// What a run's servers offer its caller now.
pub(super) struct Listing {
    /// Before the run's own patterns, and with the tools that are not for models.
    pub(super) tools: Vec<Tool>,
    pub(super) errors: Vec<ServerError>,
    /// The servers that answered.
    pub(super) listed: Vec<String>,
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
                let listing =
                    gateway.persist(|| gateway.clone().permitted_tools_within(permit.clone(), for_the_server));
                // The task outlives the deadline in order to fill the cache, but must not retry for ever.
                let patience = deadline + gateway.failover_time();
                timeout(patience, listing).await.unwrap_or_else(|_| Err(catalog::too_slow(&server, patience)))
            }
        };
        let permits = request.permits(caller);
        let mut listed: Vec<_> = permits.iter().map(|permit| permit.server().name.to_string()).collect();
        let Gathered { items, mut errors } = catalog::gather(permits, deadline, list).await;
        listed.retain(|server| errors.iter().all(|error| error.server != *server));
        // A named server can have been deleted or disabled since the run was accepted.
        let refusal = |server: &String| Some(ServerError::new(server, &caller.permit(server, Use::SomeTools).err()?));
        errors.extend(request.servers.iter().flatten().filter_map(refusal));
        Self { tools: items, errors, listed }
    }

    /// The tools that the run's model gets.
    pub(super) fn offered(&self, request: &RunRequest) -> Vec<Tool> {
        let is_offered =
            |tool: &&Tool| request.offers(&tool.server, &tool.name) && catalog::is_for_models(&tool.definition);
        self.tools.iter().filter(is_offered).cloned().collect()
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

    /// The patterns in the run's options that name none of these tools.
    pub(super) fn unmatched_patterns(&self, caller: &Caller, request: &RunRequest) -> Vec<String> {
        let tools: Vec<_> = self.tools.iter().map(|tool| (tool.server.as_str(), tool.name.as_str())).collect();
        let permits = caller.permits(Use::SomeTools);
        let servers = permits.iter().map(|permit| &*permit.server().name).filter(|server| request.includes(server));
        let unlisted: Vec<_> = servers.filter(|server| self.listed.iter().all(|listed| listed != server)).collect();
        let allowed = request.allowed_tools.iter().flat_map(|list| list.unmatched(&tools, &unlisted));
        let restricting = request.disabled_tools.iter().chain(&request.require_approval);
        allowed.chain(restricting.flat_map(|list| list.unmatched_restrictions(&tools, &unlisted))).collect()
    }
}
