//! Puts what a call or a run waits for to the person at the terminal: an approval, a question or a login.

use serde::Deserialize;
use serde_json::json;
use toolway_gateway::Code;
use toolway_mcp::{Feature, RawJson};

use super::Gateway;
use crate::client::{
    error::{Exit, Result},
    terminal::{self, Layout, summary},
    tools::fill_form,
};

#[derive(Deserialize)]
struct Action {
    id: String,
    kind: String,
    status: String,
    server: String,
    tool: Option<String>,
    arguments: Option<RawJson>,
    request: Option<RawJson>,
}

impl Gateway {
    /// With nobody at the terminal it fails, unless it `waits`. `later` tells how to get the outcome then.
    pub(crate) async fn attend(&self, announced: &RawJson, waits: bool, later: &str) -> Result {
        // It may have been settled since, as in a run's earlier events.
        let id: String = announced.field("id").unwrap_or_default();
        let action: Action = self.get(&["actions", &id])?.read().await?;
        if action.status != "pending" {
            return Ok(());
        }
        if !terminal::is_attended() {
            if !waits {
                return Err(Exit::Other.because(format_args!("{}; {later}", action.how_to_settle())));
            }
            terminal::note(format_args!("toolway: {}", action.how_to_settle()));
            return Ok(());
        }
        loop {
            let answer = match action.kind.as_str() {
                "authorization" => match self.login(&action.server).await {
                    Ok(()) => return Ok(()),
                    Err(error) => {
                        terminal::note(format_args!("toolway: {error}"));
                        verdict(false)
                    }
                },
                "approval" => action.ask_approval().await,
                _ => action.ask_question().await,
            };
            let Err(error) = self.post(&["actions", &id], answer)?.bytes().await else { return Ok(()) };
            match error.problem.as_ref().map(|problem| problem.code) {
                Some(Code::InvalidArguments) => terminal::note(format_args!("toolway: {error}")),
                Some(Code::Conflict | Code::Forbidden) => {
                    let more = if error.is(Code::Forbidden) { action.how_to_settle() } else { "going on".into() };
                    terminal::note(format_args!("toolway: {error}; {more}"));
                    return Ok(());
                }
                _ => return Err(error),
            }
        }
    }
}

fn verdict(approve: bool) -> RawJson {
    RawJson::of(&json!({"approve": approve}))
}

impl Action {
    fn subject(&self) -> String {
        summary(&self.tool.as_ref().map_or_else(|| self.server.clone(), |tool| format!("{}.{tool}", self.server)))
    }

    fn how_to_settle(&self) -> String {
        let (subject, id) = (self.subject(), &self.id);
        match self.kind.as_str() {
            "approval" => format!("{subject} waits for `toolway actions approve {id}`, or `deny`"),
            "authorization" => format!("{subject} waits for `toolway login {}`", self.server),
            _ => format!("{subject} waits for an answer at POST /v1/actions/{id}"),
        }
    }

    /// The arguments are shown whole, since all of them are approved.
    async fn ask_approval(&self) -> RawJson {
        let arguments = self.arguments.as_ref().map(|it| terminal::json(it, Layout::Indented)).unwrap_or_default();
        verdict(terminal::confirm(&format!("{} {arguments}\nApprove this call?", self.subject())).await)
    }

    /// A person can answer an elicitation. Sampling and roots are declined.
    async fn ask_question(&self) -> RawJson {
        let request = self.request.clone().unwrap_or(RawJson::empty_object());
        let (method, params) = (request.field::<String>("method").unwrap_or_default(), request.get("params"));
        let Some(params) = params.filter(|_| method == Feature::Elicitation.method()) else {
            terminal::note(format_args!("toolway: {} has asked for {method}, which is declined", self.subject()));
            return verdict(false);
        };
        let [message, url] = ["message", "url"].map(|key| params.field::<String>(key));
        terminal::note(format_args!("{} asks: {}", self.subject(), message.unwrap_or_default()));
        let question = url.map_or("Answer it?".into(), |url| format!("  {url}\nWill you open this page?"));
        if !terminal::confirm(&question).await {
            return verdict(false);
        }
        let mut response = vec![("action", RawJson::of("accept"))];
        if let Some(schema) = params.get("requestedSchema") {
            let Some(content) = fill_form(&schema).await else { return verdict(false) };
            response.push(("content", content));
        }
        [("response", response.into_iter().collect())].into_iter().collect()
    }
}
