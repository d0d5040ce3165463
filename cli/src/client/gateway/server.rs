//! Lists and calls the tools of one server through the gateway.

use toolway_gateway::{Code, Failure};
use toolway_mcp::{Arguments, RawJson};

use super::{Gateway, Unattended, connection_error, parse_json};
use crate::client::{
    error::{Error, Exit, Result, unless_interrupted},
    terminal::{self, Spinner},
    tools::{ToolSource, progress_label},
};

pub(crate) struct GatewayServer<'a> {
    gateway: &'a Gateway,
    name: &'a str,
    unattended: Unattended,
}

impl<'a> GatewayServer<'a> {
    pub(crate) fn new(gateway: &'a Gateway, name: &'a str, unattended: Unattended) -> Self {
        Self { gateway, name, unattended }
    }

    /// Sends a call, and handles its events until the result arrives. If the call starts to wait for an action, it can
    /// outlive this connection, and its id is stored in `durable_id` so that it can be cancelled.
    async fn stream_call(&self, tool: &str, arguments: &Arguments, durable_id: &mut Option<String>) -> Result<RawJson> {
        let mut spinner = Spinner::new(&format!("Calling {tool}"));
        let request = self.gateway.post(&["servers", self.name, "tools", tool], arguments.as_json().clone())?;
        let (mut events, id) = request.stream("toolway-call-id").await?;
        let may_have_run = |error: Error| {
            error.adding(format_args!("{} may have run all the same", id.as_deref().unwrap_or("the call")))
        };

        while let Some(event) = spinner.during(events.next()).await.map_err(connection_error).map_err(may_have_run)? {
            let data = event.data.as_bytes();
            match event.name.as_deref().unwrap_or_default() {
                "result" => return parse_json(data),
                "error" => return Err(parse_json::<Failure>(data)?.into()),
                "progress" => spinner.set_label(&progress_label(tool, &parse_json(data)?)),
                "session.reset" => terminal::note("toolway: the server has lost the state of earlier calls"),
                "action.required" => {
                    let action: RawJson = parse_json(data)?;
                    *durable_id = action.field("call_id");
                    let resume_hint =
                        format!("GET /v1/calls/{} then has the result", durable_id.as_deref().unwrap_or_default());
                    self.gateway.handle_action(&action, self.unattended, &resume_hint).await?;
                }
                _ => {}
            }
        }
        Err(may_have_run(Exit::Connection.because("the gateway's stream has ended without a result")))
    }
}

impl ToolSource for GatewayServer<'_> {
    fn origin(&self) -> String {
        format!("{}, at the gateway {}", self.name, self.gateway.origin())
    }

    async fn tools(&mut self) -> Result<Vec<RawJson>> {
        let list = async || self.gateway.list(&["servers", self.name, "tools"], &[]).await;
        Ok(self.gateway.with_login(self.name, list).await?.data.iter().filter_map(|it| it.get("definition")).collect())
    }

    async fn tool(&mut self, name: &str) -> Result<Option<RawJson>> {
        let get = async || self.gateway.get(&["servers", self.name, "tools", name])?.read::<RawJson>().await;
        match self.gateway.with_login(self.name, get).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            found => Ok(found?.get("definition")),
        }
    }

    async fn call(&mut self, tool: &str, arguments: &Arguments) -> Result<RawJson> {
        let mut durable_id = None;
        let call =
            self.gateway.with_login(self.name, async || self.stream_call(tool, arguments, &mut durable_id).await);
        let error = match unless_interrupted(call).await {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };

        let is_server_error = |it: &Failure| it.upstream.is_some() && it.dispatched == Some(true);
        Err(match durable_id {
            // Only a durable call has to be cancelled explicitly. The gateway cancels any other when the connection
            // closes.
            Some(id) if error.exit == Exit::Interrupted => error.adding(self.gateway.cancel("calls", &id).await),
            _ if error.problem.as_deref().is_some_and(is_server_error) => Error { exit: Exit::Tool, ..error },
            _ => error,
        })
    }
}
