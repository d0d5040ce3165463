//! The guard against server-side request forgery: permits public addresses, and what the allowlist adds to them.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll},
    vec,
};

use futures_util::future::BoxFuture;
use hyper_util::client::legacy::connect::dns::Name;
use tower_service::Service;

use crate::{Allowlist, Error, public::is_public};

#[derive(Clone)]
pub(crate) struct Guard {
    allowlist: Arc<Allowlist>,
}

impl Guard {
    pub(crate) fn new(allowlist: Allowlist) -> Self {
        Self { allowlist: Arc::new(allowlist) }
    }

    pub(crate) fn permits_address(&self, address: IpAddr) -> bool {
        is_public(address) || self.allowlist.has_address(address)
    }

    /// Whether the allowlist has this name, which permits every address that the name resolves to.
    pub(crate) fn permits_name(&self, name: &str) -> bool {
        self.allowlist.has_name(name)
    }

    /// Resolves a name, and keeps the permitted addresses. Fails if there is none.
    pub(crate) async fn resolve(&self, name: &str) -> Result<Vec<SocketAddr>, Error> {
        let mut addresses = resolve_unchecked(name).await?;
        addresses.retain(|address| self.permits_name(name) || self.permits_address(address.ip()));
        if addresses.is_empty() { Err(Error::Denied(name.to_owned())) } else { Ok(addresses) }
    }
}

/// All addresses of a name, whether or not they are permitted.
pub(crate) async fn resolve_unchecked(name: &str) -> Result<Vec<SocketAddr>, Error> {
    Ok(tokio::net::lookup_host((name, 0)).await.map_err(|_| Error::Dns(name.to_owned()))?.collect())
}

/// Makes the guard a connector's DNS resolver. The addresses that are checked are then the ones that are connected to,
/// with no second look-up that could answer differently (DNS rebinding).
impl Service<Name> for Guard {
    type Response = vec::IntoIter<SocketAddr>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let guard = self.clone();
        Box::pin(async move { guard.resolve(name.as_str()).await.map(Vec::into_iter) })
    }
}
