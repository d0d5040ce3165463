//! `toolway run`: starts a run on the gateway, and follows its events until it ends.

mod transcript;

use std::time::Duration;

use clap::Args;
use serde_json::json;
use tokio::time::{Instant, sleep};
use toolway_egress::Events;
use toolway_gateway::{Code, Failure};
use toolway_mcp::RawJson;

use self::transcript::{ModelText, Transcript};
use super::{
    error::{Error, Exit, Result, unless_interrupted},
    gateway::{ActingFlags, Gateway, Unattended, connection_error, parse_json},
    input,
    terminal::{self, Layout},
};

const RUN_ID: &str = "toolway-run-id";
/// How long to keep trying to resume a broken stream. It is long enough for a gateway to restart.
const RESUME_TIMEOUT: Duration = Duration::from_secs(60);
const RESUME_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(crate) struct Run {
    /// The prompt, or - for stdin
    #[arg(required_unless_present = "attach")]
    prompt: Option<String>,
    /// The provider's name and its model, such as openai/gpt-6-sol [default: the agent's, or else TOOLWAY_MODEL]
    #[arg(long, short, required_unless_present_any = ["attach", "agent", "previous_run", "default_model"])]
    model: Option<String>,
    #[arg(long, env = "TOOLWAY_MODEL", hide = true)]
    default_model: Option<String>,
    /// Take the model and the other options from this stored agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instructions: Option<String>,
    /// Give the model this server's tools; may be repeated [default: all]
    #[arg(long = "server", value_name = "NAME")]
    servers: Vec<String>,
    /// Give the model only the tools that match, such as 'files.read_*'; may be repeated
    #[arg(long = "allow-tool", value_name = "PATTERN")]
    allowed_tools: Vec<String>,
    /// Hide the tools that match from the model; may be repeated
    #[arg(long = "disable-tool", value_name = "PATTERN")]
    disabled_tools: Vec<String>,
    /// Ask for approval before calling the tools that match, or all tools with '*'; may be repeated
    #[arg(long, value_name = "PATTERN")]
    require_approval: Vec<String>,
    /// The maximum number of model turns that may call tools [default: 10]
    #[arg(long, value_name = "N")]
    max_rounds: Option<u32>,
    /// Continue the conversation of this earlier run
    #[arg(long = "continue", value_name = "RUN")]
    previous_run: Option<String>,
    /// Any other fields of POST /v1/runs: a JSON object, @FILE, or - for stdin
    #[arg(long, value_name = "JSON")]
    settings: Option<String>,
    /// Follow an existing run instead of starting one
    #[arg(long, value_name = "RUN", conflicts_with = "prompt")]
    attach: Option<String>,
    /// If there is no terminal to prompt at, wait for someone else to approve a call instead of failing
    #[arg(long)]
    wait: bool,
    /// Print the finished run as JSON instead of streaming its text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    acting: ActingFlags,
}

impl Run {
    pub(super) async fn run(self) -> Result {
        let gateway = Gateway::find(&self.acting)?;
        let (events, id) = match &self.attach {
            Some(id) => (gateway.get(&["runs", id, "events"])?.stream(RUN_ID).await?.0, Some(id.clone())),
            None => gateway.post(&["runs"], self.request()?)?.stream(RUN_ID).await?,
        };
        let id = id.ok_or_else(|| Exit::Connection.because("the gateway has not named the run"))?;

        let transcript = Transcript::new(if self.json { ModelText::Hidden } else { ModelText::Shown });
        let unattended = if self.wait { Unattended::Wait } else { Unattended::Fail };
        let mut follower = Follower { gateway: &gateway, id: &id, unattended, transcript, last_event_id: 0 };
        let outcome = unless_interrupted(follower.follow(events)).await;
        follower.transcript.end_line()?;

        match outcome {
            Ok(run) => self.report_outcome(&id, &run),
            Err(error) if error.exit == Exit::Interrupted => Err(error.adding(gateway.cancel("runs", &id).await)),
            Err(error) => Err(error),
        }
    }

    fn request(&self) -> Result<RawJson> {
        let default_model = if self.agent.is_some() { None } else { self.default_model.as_ref() };
        let flags = json!({
            "model": self.model.as_ref().or(default_model),
            "agent": self.agent,
            "input": self.prompt.clone().map(input::argument_or_stdin).transpose()?,
            "instructions": self.instructions,
            "servers": self.servers,
            "allowed_tools": self.allowed_tools,
            "disabled_tools": self.disabled_tools,
            "require_approval": self.require_approval,
            "max_rounds": self.max_rounds,
            "previous_run": self.previous_run,
        });
        input::body(flags, self.settings.as_deref())
    }

    fn report_outcome(&self, id: &str, run: &RawJson) -> Result {
        if self.json {
            terminal::print_json(run, Layout::Line)?;
        } else if terminal::is_interactive() {
            let tokens = run.get("usage").and_then(|usage| usage.field::<u64>("total_tokens")).unwrap_or_default();
            terminal::note(format_args!("({tokens} tokens; go on with --continue {id})"));
        }

        match (run.field::<String>("stop_reason").as_deref(), run.field::<Failure>("error")) {
            (Some("answered"), _) => Ok(()),
            (Some("max_rounds"), _) => {
                terminal::note("toolway: the model has used all of its rounds; --max-rounds gives it more");
                Ok(())
            }
            (Some(reason), _) => Err(Exit::Other.because(format_args!("the run has stopped early: {reason}"))),
            (None, Some(failure)) => Err(failure.into()),
            (None, None) => Err(Exit::Other.because("the run was cancelled")),
        }
    }
}

struct Follower<'a> {
    gateway: &'a Gateway,
    id: &'a str,
    unattended: Unattended,
    transcript: Transcript,
    /// The id of the last stored event that was received. A resumed stream starts after it.
    last_event_id: u64,
}

impl Follower<'_> {
    /// Shows events until the run ends, and returns the finished run. A run outlives its connection and its node, so a
    /// broken stream is resumed.
    async fn follow(&mut self, mut events: Events) -> Result<RawJson> {
        let resume_hint = format!("`toolway run --attach {}` follows the run again", self.id);
        loop {
            let event = match self.transcript.with_spinner(events.next()).await {
                Err(error @ toolway_egress::Error::TooLarge(_)) => return Err(connection_error(error)),
                event => event.ok().flatten(),
            };
            let Some(event) = event else {
                events = self.resume().await.map_err(|error| error.adding(&resume_hint))?;
                continue;
            };

            let Some(name) = event.name else { continue };
            let data: RawJson = parse_json(event.data.as_bytes())?;
            match name.as_str() {
                "run.completed" | "run.failed" | "run.cancelled" => return Ok(data),
                "error" => match Error::from(parse_json::<Failure>(data.as_bytes())?) {
                    error if error.is(Code::Unavailable) => {}
                    error => return Err(error),
                },
                "action.required" => {
                    self.transcript.end_line()?;
                    self.gateway.handle_action(&data, self.unattended, &resume_hint).await?;
                }
                _ => self.transcript.show(&name, &data)?,
            }
            self.last_event_id = event.id.and_then(|id| id.parse().ok()).unwrap_or(self.last_event_id);
        }
    }

    async fn resume(&mut self) -> Result<Events> {
        self.transcript.note("toolway: the connection has broken; resuming")?;
        let started = Instant::now();
        loop {
            sleep(RESUME_PAUSE).await;
            match self.gateway.get(&["runs", self.id, "events"])?.after_event(self.last_event_id).stream(RUN_ID).await {
                Err(error) if error.exit == Exit::Connection && started.elapsed() < RESUME_TIMEOUT => {}
                outcome => return outcome.map(|(events, _)| events),
            }
        }
    }
}
