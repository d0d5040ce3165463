//! Asks several servers for a list at the same time.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use tokio::{sync::Semaphore, time::timeout};

use super::{Catalog, ServerError};
use crate::{
    access::Permit,
    base::{Code, Error, Page, Paging, Result},
};

/// How many servers are asked at once. It is less than the number of sessions that one user may have.
const MAX_CONCURRENT: usize = 64;

/// The items of the servers that have answered, and the errors of the others.
pub(crate) struct Gathered<T> {
    pub(crate) items: Vec<T>,
    pub(crate) errors: Vec<ServerError>,
}

impl<T> Gathered<T> {
    pub(super) fn into_page<U>(self, paging: &Paging, convert: fn(T) -> U) -> Result<Catalog<U>> {
        let Page { data, next_cursor } = paging.slice(self.items.into_iter().map(convert))?;
        Ok(Catalog { data, next_cursor, errors: self.errors })
    }
}

/// Runs `list` for each permit's server. Each runs in a task of its own, which goes on after the deadline and so still
/// fills the cache.
pub(crate) async fn gather<T, F>(permits: Vec<Permit>, deadline: Duration, list: impl Fn(Permit) -> F) -> Gathered<T>
where
    T: Send + 'static,
    F: Future<Output = Result<Vec<T>>> + Send + 'static,
{
    let slots = Arc::new(Semaphore::new(MAX_CONCURRENT));
    let start = |permit: &Permit| {
        let slots = slots.clone();
        let listing = list(permit.clone());
        let task = tokio::spawn(async move {
            let _slot = slots.acquire().await;
            listing.await
        });
        timeout(deadline, task.map(|joined| joined.map_err(Error::internal)?))
    };
    let lists = join_all(permits.iter().map(start).collect::<Vec<_>>()).await;

    let mut gathered = Gathered { items: Vec::new(), errors: Vec::new() };
    for (permit, listed) in permits.iter().zip(lists) {
        let server = &permit.server().name;
        match listed.unwrap_or_else(|_| Err(too_slow(server, deadline))) {
            Ok(items) => gathered.items.extend(items),
            Err(error) => gathered.errors.push(ServerError::new(server, &error)),
        }
    }
    gathered
}

pub(crate) fn too_slow(server: &str, deadline: Duration) -> Error {
    Error::new(Code::Timeout, format!("server `{server}`: it did not answer within {deadline:?}"))
}
