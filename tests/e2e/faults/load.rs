//! The clients' work, and what they were told about it.

use std::{
    collections::HashSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    client::{User, json_of},
    peers::{self, SERVERS},
    stage::Stage,
};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Plain,
    Keyed,
    Detached,
    Approved,
    Run,
    Refreshed,
}

const WORK: [Work; 6] = [Work::Plain, Work::Keyed, Work::Detached, Work::Approved, Work::Run, Work::Refreshed];

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Receipt(String),
    NotRun,
    Unknown,
}

impl Outcome {
    fn of(result: &Value, problem: &Value) -> Self {
        match result["content"][0]["text"].as_str() {
            Some(receipt) => Self::Receipt(receipt.to_owned()),
            None if problem["dispatched"] == true => Self::Unknown,
            None => Self::NotRun,
        }
    }

    pub fn of_reply(reply: &Reply) -> Self {
        Self::of(&json_of(reply), &json_of(reply))
    }

    pub fn of_call(call: &Value) -> Self {
        Self::of(&call["result"], &call["error"])
    }
}

/// What a client has learnt of one call.
pub struct Told {
    pub user: User,
    pub work: Work,
    pub server: String,
    pub tool: String,
    pub operation: String,
    pub outcome: Outcome,
    /// The id of a call that was shown as stored and ended.
    pub stored: Option<String>,
    /// The id of a plain call that was answered with its result, and when that was.
    pub answered: Option<(String, Instant)>,
    /// Whether the answer was `overloaded`.
    pub was_refused: bool,
}

impl Told {
    pub fn new(user: &User, work: Work, server: &str, tool: &str, operation: String) -> Self {
        Self {
            user: user.clone(),
            work,
            server: server.into(),
            tool: tool.into(),
            operation,
            outcome: Outcome::Unknown,
            stored: None,
            answered: None,
            was_refused: false,
        }
    }

    pub fn request(&self) -> (String, Value) {
        (format!("/v1/servers/{}/tools/{}", self.server, self.tool), json!({"operation": self.operation}))
    }

    fn ended_as(self, call: &Value) -> Self {
        Self { outcome: Outcome::of_call(call), stored: Some(text(&call["id"]).to_owned()), ..self }
    }
}

pub struct Followed {
    pub user: User,
    pub name: String,
    pub events: Vec<Event>,
}

#[derive(Default)]
pub struct History {
    pub calls: Vec<Told>,
    pub runs: Vec<Followed>,
    /// The id of each approval that was asked for, with its tenant.
    pub actions: Vec<(&'static str, String)>,
    pub lost_logins: usize,
    /// Violations that a client noticed itself, without the checker.
    pub violations: Vec<String>,
    /// How much of each kind of work has succeeded.
    successes: [usize; WORK.len()],
    signed_out: HashSet<String>,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |outcome| self.calls.iter().filter(|told| told.outcome == outcome).count();
        let not_run = count(Outcome::NotRun);
        let unknown = count(Outcome::Unknown);
        write!(f, "{} calls, of which {not_run} did not run and {unknown} may have; ", self.calls.len())?;
        write!(f, "{} refused for greed; ", self.calls.iter().filter(|told| told.was_refused).count())?;
        write!(f, "{} runs; {} approvals; {} logins lost; ", self.runs.len(), self.actions.len(), self.lost_logins)?;
        write!(f, "successes: {:?}", WORK.iter().zip(self.successes).collect::<Vec<_>>())
    }
}

pub struct Load {
    history: Arc<Mutex<History>>,
    stop: CancellationToken,
    clients: Vec<AbortOnDropHandle<()>>,
}

impl Load {
    /// Starts two clients for each kind of work.
    pub fn start(stage: &Stage, random: &mut StdRng) -> Self {
        let history = Arc::<Mutex<History>>::default();
        let stop = CancellationToken::new();
        let client = |(number, work): (usize, Work)| {
            let users = stage.users.clone();
            let stop = stop.clone();
            let mut client =
                Client { history: history.clone(), record: stage.record.clone(), random: StdRng::from_rng(random) };
            AbortOnDropHandle::new(tokio::spawn(async move {
                for turn in (0..).take_while(|_| !stop.is_cancelled()) {
                    let user = users.choose(&mut client.random).unwrap();
                    let has_succeeded = client.work(work, user, format!("{work:?}{number}-{turn}")).await;
                    client.history().successes[work as usize] += usize::from(has_succeeded);
                    sleep(Duration::from_millis(client.random.random_range(0..200))).await;
                }
            }))
        };
        let clients = [WORK; 2].into_iter().flatten().enumerate().map(client).collect();
        Self { history, stop, clients }
    }

    /// Waits until each kind of work has succeeded once more.
    pub async fn await_progress(&self) {
        let successes = || self.history.lock().unwrap().successes;
        for (place, before) in successes().into_iter().enumerate() {
            until(&format!("{:?} work succeeds again", WORK[place]), async || {
                assert!(!self.clients.iter().any(|client| client.is_finished()), "a client has given up");
                successes()[place] > before
            })
            .await;
        }
    }

    /// Lets each client finish what it has begun.
    pub async fn finish(self) -> Arc<Mutex<History>> {
        self.stop.cancel();
        join_all(self.clients).await.into_iter().for_each(Result::unwrap);
        self.history
    }
}

struct Client {
    history: Arc<Mutex<History>>,
    record: peers::Shared,
    random: StdRng,
}

impl Client {
    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    /// Does one piece of work, and returns whether it succeeded.
    async fn work(&mut self, work: Work, user: &User, operation: String) -> bool {
        let server = SERVERS.choose(&mut self.random).unwrap();
        let tool = if work == Work::Approved { "guarded" } else { peers::TOOLS[self.random.random_range(0..2)] };
        let told = Told::new(user, work, server, tool, operation);
        let told = match work {
            Work::Run => return self.run(user, told.operation).await,
            Work::Refreshed => return self.call_with_oauth(user).await,
            Work::Plain => call_once(told, user).await,
            Work::Detached => call_once(told, &user.with("Prefer", "respond-async")).await,
            Work::Keyed => Told { outcome: Outcome::of_reply(&call_with_key(&told).await), ..told },
            Work::Approved => self.call_with_approval(told).await,
        };
        let has_succeeded = matches!(told.outcome, Outcome::Receipt(_));
        self.history().calls.push(told);
        has_succeeded
    }

    async fn call_with_approval(&mut self, told: Told) -> Told {
        let reply = call_with_key(&told).await;
        let waiting = json_of(&reply);
        let approves = self.random.random_ratio(3, 4);
        if waiting["code"] != "action_required" {
            return Told { outcome: Outcome::of_reply(&reply), ..told };
        }
        let action = &waiting["actions"][0];
        let has_run = self.record.lock().unwrap().receipts.contains_key(&told.operation);
        self.history().actions.push((told.user.tenant, text(&action["id"]).to_owned()));
        told.user.answer(action, approves).await;
        let call = told.user.ended(&format!("/v1/calls/{}?wait=5", text(&waiting["call_id"]))).await;
        if has_run || (call["status"] == "denied") == approves {
            self.history().violations.push(format!("approved: {approves}, ran before that: {has_run}, and yet {call}"));
        }
        told.ended_as(&call)
    }

    async fn run(&mut self, user: &User, name: String) -> bool {
        let request = json!({"model": "p/m", "input": name, "background": true, "servers": SERVERS,
            "allowed_tools": peers::TOOLS.map(|tool| format!("*.{tool}"))});
        // A 502 says that the run may or may not be stored. The key makes it safe to ask again.
        let settles = |status, _: &Value| !matches!(status, 429 | 502 | 503);
        let run = user.with("Idempotency-Key", &name).repeat("POST", "/v1/runs", &request, settles).await;
        assert!(run.status < 300, "{}", run.text());
        let events = user.follow(text(&json_of(&run)["id"])).await;
        let mut history = self.history();
        let run = events.last().unwrap().data.clone();
        for call in run["tool_calls"].as_array().unwrap() {
            let [server, tool, operation] = [&call["server"], &call["tool"], &call["arguments"]["operation"]].map(text);
            history.calls.push(Told::new(user, Work::Run, server, tool, operation.to_owned()).ended_as(call));
        }
        let actions = events.iter().filter(|event| event.name == "action.required");
        history.actions.extend(actions.map(|event| (user.tenant, text(&event.data["id"]).to_owned())));
        history.runs.push(Followed { user: user.clone(), name, events });
        run["status"] == "completed"
    }

    /// Access tokens last two seconds, and each refresh token is good once.
    async fn call_with_oauth(&mut self, user: &User) -> bool {
        let Some(reply) = user.ask("POST", "/v1/servers/oauth/tools/whoami", &Value::Null).await else { return false };
        if reply.status == 200 && reply.said() != user.account {
            self.history().violations.push(format!("{} has called as {}", user.account, reply.said()));
        }
        if reply.status == 424 && self.history().signed_out.insert(user.account.clone()) {
            self.history().lost_logins += 1;
            while user.sign_in().await.is_none() {
                sleep(Duration::from_millis(200)).await;
            }
            // The other nodes hear of the new login within a second.
            sleep(Duration::from_secs(3)).await;
            self.history().signed_out.remove(&user.account);
        }
        reply.status == 200
    }
}

async fn call_once(told: Told, user: &User) -> Told {
    let (path, arguments) = told.request();
    match user.ask("POST", &path, &arguments).await {
        Some(reply) if reply.status == 202 => {
            let path = format!("{}?wait=5", reply.header("location").unwrap());
            told.ended_as(&user.ended(&path).await)
        }
        Some(reply) => {
            let id = reply.header("toolway-call-id").filter(|_| reply.status == 200);
            Told { outcome: Outcome::of_reply(&reply), answered: id.map(|id| (id.to_owned(), Instant::now())), ..told }
        }
        None => told,
    }
}

/// Repeats the request until it has a result, needs an action, or has failed in a way that may have run the tool.
pub async fn call_with_key(told: &Told) -> Reply {
    let settles = |status, answer: &Value| {
        let is_over = answer["dispatched"] == true && answer["code"] != "in_progress" && status != 503;
        status == 200 || answer["code"] == "action_required" || is_over
    };
    let (path, arguments) = told.request();
    told.user.with("Idempotency-Key", &told.operation).repeat("POST", &path, &arguments, settles).await
}
