//! Notifications that belong to no request.

use std::{collections::HashSet, future::ready, time::Duration};

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use toolway_mcp::{List, Notice, Notices, RawJson};

use super::{directory::qualify, front::Guest};
use crate::{
    Frame, Frames, Result,
    access::Use,
    events::{CHANGED, Listen},
};

/// How long opening waits for the servers to be heard, so that a change just after it is not missed.
const OPENING_GRACE: Duration = Duration::from_secs(3);

/// The parts of a [`ServerEvent`](crate::events::ServerEvent) that matter here.
#[derive(Default, Deserialize)]
struct Heard {
    server: String,
    method: Option<String>,
    params: Option<RawJson>,
}

enum News {
    Notice(Notice),
    /// Anything may have changed unheard.
    Gap,
}

fn news(frame: &Frame) -> Option<News> {
    match frame.name.as_str() {
        "notification" => {
            let heard = frame.data.read::<Heard>().ok()?;
            Some(News::Notice(Notice::new(heard.method?, heard.params?)))
        }
        "server.connected" | "lagged" | CHANGED => Some(News::Gap),
        _ => None,
    }
}

/// Waits for each server's first event, which says that it is heard or that it cannot be.
async fn open(mut frames: Frames, mut awaited: HashSet<String>) -> impl stream::Stream<Item = News> {
    let mut early = Vec::new();
    let opening = async {
        while !awaited.is_empty() {
            match frames.next().await? {
                Ok(frame) if awaited.remove(&frame.data.read::<Heard>().unwrap_or_default().server) => {}
                other => early.push(other),
            }
        }
        Some(())
    };
    let _ = timeout(OPENING_GRACE, opening).await;
    stream::iter(early).chain(frames.fuse()).filter_map(|frame| ready(frame.ok().as_ref().and_then(news)))
}

impl Guest {
    pub(super) async fn notices(&self) -> Result<Notices> {
        let Self { gateway, caller, server } = self;
        let frames = gateway.open_listener(caller, server.clone(), Listen::for_client(None)).await?;
        let all = || caller.permits(Use::SomeTools).iter().map(|permit| permit.server().name.to_string()).collect();
        let notices = |news| match news {
            News::Notice(notice) if notice.method == Notice::UPDATED => Vec::new(),
            News::Notice(notice) => vec![notice],
            News::Gap => [List::Tools, List::Resources, List::Prompts].map(List::change).into(),
        };
        let awaited = server.clone().map_or_else(all, |server| [server].into());
        Ok(open(frames, awaited).await.map(notices).flat_map(stream::iter).boxed())
    }

    pub(super) async fn updates(&self, uri: &str) -> Result<Notices> {
        let (server, own) = self.find_resource(uri).await?;
        let (is_qualified, own) = (own != uri, own.into_owned());
        let listen = Listen::for_client(Some(own.clone()));
        let frames = self.gateway.open_listener(&self.caller, Some(server.clone()), listen).await?;
        let news = open(frames, [server.clone()].into()).await;
        let update = move |news| {
            let params = match news {
                News::Notice(notice) => notice.updates(&own).then_some(notice.params)?,
                News::Gap => RawJson::of(&json!({"uri": own})),
            };
            Some(Notice::new(Notice::UPDATED, if is_qualified { qualify(&server, &params) } else { params }))
        };
        Ok(news.map(update).filter_map(ready).boxed())
    }
}
