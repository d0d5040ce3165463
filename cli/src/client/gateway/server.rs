//! One of the gateway's servers, as a source of tools.

use toolway_gateway::{Code, Failure};
use toolway_mcp::{Arguments, RawJson};

use super::{Gateway, broken, read};
use crate::client::{
    error::{Error, Exit, Result, unless_interrupted},
    terminal::{self, Spinner},
    tools::{Source, progress_label},
};

pub(crate) struct Server<'a> {
    gateway: &'a Gateway,
    name: &'a str,
    /// Whether to wait for someone else to answer an action.
    waits: bool,
}

impl<'a> Server<'a> {
    pub(crate) fn new(gateway: &'a Gateway, name: &'a str, waits: bool) -> Self {
        Self { gateway, name, waits }
    }

    /// `durable` gets the call's id once it outlives this connection.
    async fn follow(&self, tool: &str, arguments: &Arguments, durable: &mut Option<String>) -> Result<RawJson> {
        let mut spinner = Spinner::new(&format!("Calling {tool}"));
        let request = self.gateway.post(&["servers", self.name, "tools", tool], arguments.as_json().clone())?;
        let (mut events, id) = request.stream("toolway-call-id").await?;
        let unknown = |error: Error| {
            error.adding(format_args!("{} may have run all the same", id.as_deref().unwrap_or("the call")))
        };
        while let Some(event) = spinner.during(events.next()).await.map_err(broken).map_err(unknown)? {
            let data = event.data.as_bytes();
            match event.name.as_deref().unwrap_or_default() {
                "result" => return read(data),
                "error" => return Err(read::<Failure>(data)?.into()),
                "progress" => spinner.relabel(&progress_label(tool, &read(data)?)),
                "session.reset" => terminal::note("toolway: the server has lost the state of earlier calls"),
                "action.required" => {
                    let action: RawJson = read(data)?;
                    *durable = action.field("call_id");
                    let later = format!("GET /v1/calls/{} then has the result", durable.as_deref().unwrap_or_default());
                    self.gateway.attend(&action, self.waits, &later).await?;
                }
                _ => {}
            }
        }
        Err(unknown(Exit::Connection.because("the gateway's stream has ended without a result")))
    }
}

impl Source for Server<'_> {
    fn origin(&self) -> String {
        format!("{}, at the gateway {}", self.name, self.gateway.origin())
    }

    async fn tools(&mut self) -> Result<Vec<RawJson>> {
        let list = async || self.gateway.list(&["servers", self.name, "tools"], &[]).await;
        Ok(self.gateway.signed_in(self.name, list).await?.data.iter().filter_map(|it| it.get("definition")).collect())
    }

    async fn tool(&mut self, name: &str) -> Result<Option<RawJson>> {
        let get = async || self.gateway.get(&["servers", self.name, "tools", name])?.read::<RawJson>().await;
        match self.gateway.signed_in(self.name, get).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            found => Ok(found?.get("definition")),
        }
    }

    async fn call(&mut self, tool: &str, arguments: &Arguments) -> Result<RawJson> {
        let mut durable = None;
        let call = self.gateway.signed_in(self.name, async || self.follow(tool, arguments, &mut durable).await);
        let error = match unless_interrupted(call).await {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let has_refused = |it: &Failure| it.upstream.is_some() && it.dispatched == Some(true);
        Err(match durable {
            // Any other call is cancelled by the end of its connection.
            Some(id) if error.exit == Exit::Interrupted => error.adding(self.gateway.cancel("calls", &id).await),
            _ if error.problem.as_deref().is_some_and(has_refused) => Error { exit: Exit::Tool, ..error },
            _ => error,
        })
    }
}
