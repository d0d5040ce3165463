//! Decides which addresses may be dialled.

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
pub(crate) struct Guard(pub(crate) Arc<Allowlist>);

impl Guard {
    pub(crate) fn permits(&self, address: IpAddr) -> bool {
        is_public(address) || self.0.has_address(address)
    }

    /// The addresses of a name that may be dialled. There is at least one.
    pub(crate) async fn resolve(&self, name: &str) -> Result<Vec<SocketAddr>, Error> {
        let mut addresses = resolve(name).await?;
        addresses.retain(|address| self.0.has_name(name) || self.permits(address.ip()));
        if addresses.is_empty() { Err(Error::Denied(name.to_owned())) } else { Ok(addresses) }
    }
}

pub(crate) async fn resolve(name: &str) -> Result<Vec<SocketAddr>, Error> {
    Ok(tokio::net::lookup_host((name, 0)).await.map_err(|_| Error::Dns(name.to_owned()))?.collect())
}

/// As a connector's resolver it gives permitted addresses only, so no second look-up can change what is dialled.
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
