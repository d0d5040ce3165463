//! Fetches a session's list in a task, so that a slow server's list still reaches the cache after its caller has given
//! up. There is one such task for each session and kind of list, however many callers have asked.

use std::sync::Arc;

use tokio::sync::watch;
use toolway_egress::WeakMap;
use toolway_mcp::List;

use super::Catalogs;
use crate::{
    base::{Age, Error, Result, SessionId},
    sessions::SessionGuard,
};

/// The fetches that are under way. Each is `None` until it has ended.
pub(super) type Prefetches = WeakMap<(SessionId, List), watch::Receiver<Option<Result<()>>>>;

impl Catalogs {
    /// Resolves when the cache has an unexpired list. The task does not keep the session from being evicted.
    pub(super) async fn prefetch(self: &Arc<Self>, session: &SessionGuard, list: List) -> Result<()> {
        if session.server.settings.is_openapi() {
            // A description is always loaded in a task.
            return self.tools(session, Age::Unexpired).await.map(drop);
        }
        let is_cached = match list {
            List::Tools => self.tool_lists.has_unexpired(session, list),
            _ => self.other_lists.has_unexpired(session, list),
        };
        if is_cached {
            return Ok(());
        }

        let mut new_sender = None;
        let is_under_way = |outcome: &watch::Receiver<Option<_>>| outcome.borrow().is_none();
        let outcome = self.prefetches.reuse_or_replace(&(session.id.clone(), list), is_under_way, || {
            new_sender.insert(watch::Sender::new(None)).subscribe()
        });
        if let Some(sender) = new_sender {
            let (catalogs, session, registration) = (self.clone(), session.weak(), outcome.clone());
            tokio::spawn(async move {
                let fetched = match list {
                    List::Tools => catalogs.tools(&session, Age::Unexpired).await.map(drop),
                    _ => catalogs.items(&session, list, Age::Unexpired).await.map(drop),
                };
                sender.send_replace(Some(fetched));
                drop(registration);
            });
        }

        let mut outcome = watch::Receiver::clone(&outcome);
        let ended = outcome.wait_for(Option::is_some).await.map_err(Error::internal)?;
        ended.clone().unwrap_or(Ok(()))
    }
}
