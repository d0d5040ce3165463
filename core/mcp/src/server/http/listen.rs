//! Serves the modern era's `subscriptions/listen`.

use futures_util::{StreamExt, future::join_all, stream};
use serde::{Deserialize, Serialize};

use super::{IncomingRequest, Reply, request::Request, translate};
use crate::{List, Notice, NoticeStream, RawJson, RpcError, message};

pub(super) const MAX_RESOURCES: usize = 100;

/// The notifications that a client asks for. The acknowledgement lists the granted ones in the same form.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SubscriptionFilter {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    tools_list_changed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    prompts_list_changed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resources_list_changed: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resource_subscriptions: Vec<String>,
}

impl SubscriptionFilter {
    fn lists(&self) -> Vec<List> {
        let lists = [
            (List::Tools, self.tools_list_changed),
            (List::Prompts, self.prompts_list_changed),
            (List::Resources, self.resources_list_changed),
        ];
        lists.into_iter().filter_map(|(list, is_wanted)| is_wanted.then_some(list)).collect()
    }
}

/// Opens the stream. A resource that the handler refuses is left out of the acknowledgement. If nothing is left to
/// listen to, the stream ends right after that.
pub(super) async fn open(incoming: &IncomingRequest<'_>, request: &Request) -> Result<Reply, RpcError> {
    let wanted = request
        .params
        .field::<SubscriptionFilter>("notifications")
        .filter(|it| it.resource_subscriptions.len() <= MAX_RESOURCES);
    let mut wanted = wanted.ok_or_else(|| {
        RpcError::invalid_params(format!("`notifications` must be a filter, with up to {MAX_RESOURCES} resources"))
    })?;
    let lists = wanted.lists();
    let mut sources = Vec::<NoticeStream>::new();
    if !lists.is_empty() {
        let is_wanted = move |it: &Notice| std::future::ready(lists.iter().any(|list| list.is_changed_by(&it.method)));
        sources.push(incoming.handler.clone().listen(None).await?.filter(is_wanted).boxed());
    }

    let uris = std::mem::take(&mut wanted.resource_subscriptions);
    let updates = join_all(uris.iter().map(|uri| incoming.handler.clone().listen(Some(uri.clone())))).await;
    for (uri, updates) in uris.into_iter().zip(updates) {
        let Ok(updates) = updates else { continue };
        wanted.resource_subscriptions.push(uri);
        sources.push(updates);
    }

    // End the whole stream when any source ends, so that the client knows to listen again. `None` marks a source's end.
    let marked = sources.into_iter().map(|source| source.map(Some).chain(stream::iter([None])));
    let notices = stream::unfold(stream::select_all(marked), async |mut all| Some((all.next().await??, all)));
    let notices = notices.take_until(incoming.server.0.closed.clone().cancelled_owned());
    let granted = [("notifications", RawJson::of(&wanted))].into_iter().collect();
    let acknowledgement = Notice::new("notifications/subscriptions/acknowledged", granted);
    let id = request.id.clone();
    let end = translate::modern_response(
        &id,
        &request.method,
        Ok(translate::subscribed_as(&RawJson::empty_object(), Some(&id))),
    );
    let write =
        move |it: Notice| message::notification(&it.method, Some(&translate::subscribed_as(&it.params, Some(&id))));
    Ok(Reply::Stream(
        stream::iter([acknowledgement]).chain(notices).map(write).chain(stream::iter([end.message()])).boxed(),
    ))
}
