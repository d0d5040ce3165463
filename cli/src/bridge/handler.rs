//! Forwards the clients' requests to the child process, with their arguments and results unchanged.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{
    sync::broadcast::{Receiver, error::RecvError},
    time::sleep,
};
use toolway_mcp::{
    Arguments, Description, Error, Handler, List, Notice, NoticeStream, Peer, RawJson, RpcError, Subscription,
};

use super::child::{Child, Process};

const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Relay(pub(super) Arc<Child>);

fn rpc_error(error: Error) -> RpcError {
    error.rpc().cloned().unwrap_or_else(|| {
        let warning = if error.dispatched() { "; the request may have run" } else { "" };
        RpcError::new(RpcError::INTERNAL, format!("{error}{warning}"))
    })
}

impl Relay {
    async fn running(&self) -> Result<Arc<Process>, RpcError> {
        let down = |reason| RpcError::new(RpcError::INTERNAL, format!("the server is not running: {reason}"));
        self.0.running().await.map_err(down)
    }

    async fn subscribe(&self, uri: &str) -> Result<(Arc<Process>, Subscription), RpcError> {
        let running = self.running().await?;
        running.client.subscribe(uri).await.map(|subscription| (running, subscription)).map_err(rpc_error)
    }

    /// Streams the updates of one resource. When the child restarts, this subscribes again and reports an update,
    /// because the resource may have changed in between. Missed notifications are reported as an update too.
    async fn updates(&self, uri: &str) -> Result<NoticeStream, RpcError> {
        let notices = self.0.notices.subscribe();
        let (process, subscription) = self.subscribe(uri).await?;
        let watch = ResourceWatch { relay: self.clone(), uri: uri.to_owned(), notices, process, subscription };
        let next = async |mut watch: ResourceWatch| Some((watch.next_update().await, watch));
        Ok(stream::unfold(watch, next).boxed())
    }

    /// Streams the notifications that belong to no single request or subscription. A client that falls behind is told
    /// that all lists have changed.
    fn notices(&self) -> NoticeStream {
        let next = async |mut notices: Receiver<Notice>| {
            let received = match notices.recv().await {
                Ok(notice) if notice.is_routed_to_request || notice.method == Notice::UPDATED => Vec::new(),
                Ok(notice) => vec![notice],
                Err(RecvError::Lagged(_)) => [List::Tools, List::Resources, List::Prompts].map(List::change).into(),
                Err(RecvError::Closed) => return None,
            };
            Some((stream::iter(received), notices))
        };
        stream::unfold(self.0.notices.subscribe(), next).flatten().boxed()
    }
}

/// One client's subscription to a resource.
struct ResourceWatch {
    relay: Relay,
    uri: String,
    notices: Receiver<Notice>,
    process: Arc<Process>,
    /// The guard that keeps `process` subscribed.
    subscription: Subscription,
}

impl ResourceWatch {
    async fn next_update(&mut self) -> Notice {
        loop {
            let received = tokio::select! {
                received = self.notices.recv() => Some(received),
                () = self.process.client.closed() => None,
            };
            match received {
                Some(Ok(notice)) if notice.updates(&self.uri) => return notice,
                Some(Ok(_)) => {}
                Some(Err(_)) => break,
                None => match self.relay.subscribe(&self.uri).await {
                    Ok((process, subscription)) => {
                        self.process = process;
                        self.subscription = subscription;
                        break;
                    }
                    Err(_) => sleep(RESUBSCRIBE_PAUSE).await,
                },
            }
        }

        // Notifications were missed or the child has restarted, so the resource may have changed.
        Notice::new(Notice::UPDATED, RawJson::of(&json!({"uri": self.uri})))
    }
}

impl Handler for Relay {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::relaying(self.running().await?.client.info(), "bridge"))
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let running = self.running().await?;
        let tool = match params.field::<String>("name") {
            Some(name) if method == "tools/call" => self.0.tool(&running, &name).await,
            _ => None,
        };
        let Some(tool) = tool else {
            return running.client.request(method, &params, peer.call_options()).await.map_err(rpc_error);
        };

        let arguments = Arguments::of(params.get("arguments"));
        let arguments = arguments.map_err(|error| RpcError::invalid_params(error.to_string()))?;
        if let Some(mirrored) = peer.mirrored() {
            mirrored.verify(tool.definition(), &arguments)?;
        }
        running.client.call_tool(&tool, &arguments, peer.call_options()).await.map_err(rpc_error)
    }

    async fn listen(&self, resource: Option<&str>) -> Result<NoticeStream, RpcError> {
        match resource {
            Some(uri) => self.updates(uri).await,
            None => Ok(self.notices()),
        }
    }
}
