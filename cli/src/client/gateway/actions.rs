//! Prompts the user at the terminal for an action that a call or a run is waiting for: an approval, a question or a
//! login.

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

/// What to do about a pending action when there is no terminal to prompt at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unattended {
    Fail,
    /// Wait until someone else answers it.
    Wait,
}

#[derive(Deserialize)]
struct Action {
    id: String,
    kind: String,
    status: String,
    server: String,
    tool: Option<String>,
    arguments: Option<RawJson>,
    message: Option<String>,
    request: Option<RawJson>,
}

impl Gateway {
    /// Prompts the user to answer an action, and sends the answer. Without a terminal, `unattended` decides what
    /// happens. If that is an error, it includes `resume_hint`, which says how to get the result afterwards.
    pub(crate) async fn handle_action(&self, announced: &RawJson, unattended: Unattended, resume_hint: &str) -> Result {
        // Fetch the action again, because it may have been answered already, for example when a run's earlier events
        // are replayed.
        let id: String = announced.field("id").unwrap_or_default();
        let action: Action = self.get(&["actions", &id])?.read().await?;
        if action.status != "pending" {
            return Ok(());
        }

        // Only the application that has declared a function can run it.
        if !terminal::is_interactive() || action.kind == "tool" {
            if unattended == Unattended::Fail {
                return Err(Exit::Other.because(format_args!("{}; {resume_hint}", action.how_to_answer())));
            }
            terminal::note(format_args!("toolway: {}", action.how_to_answer()));
            return Ok(());
        }

        loop {
            let answer = match action.kind.as_str() {
                "authorization" => match self.login(&action.server).await {
                    Ok(()) => return Ok(()),
                    Err(error) => {
                        terminal::note(format_args!("toolway: {error}"));
                        decline()
                    }
                },
                "approval" => action.ask_approval().await,
                _ => action.ask_question().await,
            };

            let Err(error) = self.post(&["actions", &id], answer)?.bytes().await else { return Ok(()) };
            match error.problem.as_ref().map(|problem| problem.code) {
                Some(Code::InvalidArguments) => terminal::note(format_args!("toolway: {error}")),
                Some(Code::Conflict | Code::Forbidden) => {
                    let more = if error.is(Code::Forbidden) { action.how_to_answer() } else { "going on".into() };
                    terminal::note(format_args!("toolway: {error}; {more}"));
                    return Ok(());
                }
                _ => return Err(error),
            }
        }
    }
}

fn approve() -> RawJson {
    RawJson::of(&json!({"approve": true}))
}

fn decline() -> RawJson {
    RawJson::of(&json!({"approve": false}))
}

impl Action {
    fn subject(&self) -> String {
        summary(&match &self.tool {
            None => self.server.clone(),
            Some(function) if self.server.is_empty() => function.clone(),
            Some(tool) => format!("{}.{tool}", self.server),
        })
    }

    fn how_to_answer(&self) -> String {
        let subject = self.subject();
        let id = &self.id;
        match self.kind.as_str() {
            "approval" => format!("{subject} waits for `toolway actions approve {id}`, or `deny`"),
            "authorization" => format!("{subject} waits for `toolway login {}`", self.server),
            _ => format!("{subject} waits for an answer at POST /v1/actions/{id}"),
        }
    }

    /// Asks the user to approve a call. The arguments are shown in full, because the approval covers all of them.
    async fn ask_approval(&self) -> RawJson {
        let arguments = self.arguments.as_ref().map(|it| terminal::json(it, Layout::Indented)).unwrap_or_default();
        if let Some(message) = &self.message {
            terminal::note(message);
        }
        let question = format!("{} {arguments}\nApprove this call?", self.subject());
        if terminal::confirm(&question).await { approve() } else { decline() }
    }

    /// Asks the user to answer an elicitation. Other requests from the server, such as sampling and roots, are
    /// declined.
    async fn ask_question(&self) -> RawJson {
        let request = self.request.clone().unwrap_or(RawJson::empty_object());
        let method = request.field::<String>("method").unwrap_or_default();
        let params = match request.get("params") {
            Some(params) if method == Feature::Elicitation.method() => params,
            _ => {
                terminal::note(format_args!("toolway: {} has asked for {method}, which is declined", self.subject()));
                return decline();
            }
        };

        let message = params.field::<String>("message");
        let url = params.field::<String>("url");
        terminal::note(format_args!("{} asks: {}", self.subject(), message.unwrap_or_default()));
        let question = url.map_or("Answer it?".into(), |url| format!("  {url}\nWill you open this page?"));
        if !terminal::confirm(&question).await {
            return decline();
        }

        let mut response = vec![("action", RawJson::of("accept"))];
        if let Some(schema) = params.get("requestedSchema") {
            let Some(content) = fill_form(&schema).await else { return decline() };
            response.push(("content", content));
        }
        [("response", response.into_iter().collect())].into_iter().collect()
    }
}
