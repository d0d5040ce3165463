//! The events of a listener, and how they travel between nodes.

use std::future::ready;

use axum::response::Response;
use futures_util::{StreamExt, stream::BoxStream};
use serde::Serialize;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use crate::{
    base::{Frame, Lifecycle},
    catalog::ServerError,
    rpc::{FrameStream, Incoming, Reply},
};

/// An event of `GET /v1/events`.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "event", content = "data")]
#[non_exhaustive]
pub enum ServerEvent {
    /// A server has sent a notification.
    #[serde(rename = "notification")]
    Notification {
        /// The name of the server.
        server: String,
        /// The notification's method, such as `notifications/resources/updated`.
        method: String,
        /// The notification's parameters, as the server sent them.
        #[schema(value_type = Object)]
        params: RawJson,
    },
    /// The stream delivers this server's notifications from now on. Those that the server sent earlier are lost.
    #[serde(rename = "server.connected")]
    Connected {
        /// The name of the server.
        server: String,
    },
    /// The gateway cannot get a server's notifications. It keeps trying.
    #[serde(rename = "server.error")]
    Failed(ServerError),
    /// Notifications were lost because the stream was read too slowly.
    #[serde(rename = "lagged")]
    Lagged {
        /// The name of the server whose notifications were lost.
        server: String,
        /// The number of lost notifications.
        missed: u64,
    },
}

impl ServerEvent {
    /// The server that the event is about.
    pub(crate) fn server(&self) -> &str {
        match self {
            Self::Notification { server, .. } | Self::Connected { server } | Self::Lagged { server, .. } => server,
            Self::Failed(error) => &error.server,
        }
    }

    pub(super) fn server_mut(&mut self) -> &mut String {
        match self {
            Self::Notification { server, .. } | Self::Connected { server } | Self::Lagged { server, .. } => server,
            Self::Failed(error) => &mut error.server,
        }
    }

    /// Reads an event that another node has sent. `None` if this release does not know it.
    fn from_frame(Frame { name, data, .. }: Frame) -> Option<Self> {
        let server = data.field("server")?;
        Some(match name.as_str() {
            "notification" => Self::Notification { server, method: data.field("method")?, params: data.get("params")? },
            "server.connected" => Self::Connected { server },
            "server.error" => Self::Failed(data.read().ok()?),
            "lagged" => Self::Lagged { server, missed: data.field("missed")? },
            _ => return None,
        })
    }
}

/// The events of one session. They become frames only if they go to another node.
pub(crate) struct SessionEvents(pub(super) BoxStream<'static, ServerEvent>);

impl Reply for SessionEvents {
    fn write(self, lifecycle: &Lifecycle) -> Response {
        FrameStream(self.0.map(|event| Frame::of(&event)).boxed()).write(lifecycle)
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let FrameStream(frames) = FrameStream::read(incoming).await?;
        Some(Self(frames.filter_map(|frame| ready(ServerEvent::from_frame(frame))).boxed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Error, json};

    #[test]
    fn every_event_arrives_at_another_node_unchanged() {
        let server = || "files".to_owned();
        let events = [
            ServerEvent::Notification { server: server(), method: "a/b".into(), params: RawJson::empty_object() },
            ServerEvent::Connected { server: server() },
            ServerEvent::Failed(ServerError::new("files", &Error::invalid("no"))),
            ServerEvent::Lagged { server: server(), missed: 3 },
        ];
        for event in events {
            let arrived = ServerEvent::from_frame(Frame::of(&event)).unwrap();
            assert_eq!(json::to_text(&arrived), json::to_text(&event));
        }
    }
}
