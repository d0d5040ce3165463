//! The tenants around the two that do the work: a quiet one that must not notice the others, a greedy one, and large
//! ones that are deleted.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use sqlx::{Connection, PgConnection};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    client::{User, json_of},
    load::{Outcome, Told, Work},
};
use crate::support::*;

/// The nodes' `TOOLWAY_MAX_REQUESTS`, which the greedy can reach without much load.
pub const MAX_REQUESTS: usize = 160;
const GREEDY_CALLERS: usize = 24;

/// A user who makes one call at a time, to a server that never misbehaves.
pub struct QuietUser {
    state: Arc<QuietState>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct QuietState {
    /// Whether all the faults of the moment are other tenants', so that every call has to succeed.
    is_undisturbed: AtomicBool,
    calls: AtomicUsize,
    successes_in_a_row: AtomicUsize,
    violations: Mutex<Vec<String>>,
}

impl QuietUser {
    pub fn start(user: User) -> Self {
        let state = Arc::<QuietState>::default();
        let shared = state.clone();
        let task = tokio::spawn(async move {
            for turn in 0.. {
                let keyed = user.with("Idempotency-Key", &turn.to_string());
                shared.call(if turn % 2 == 0 { &user } else { &keyed }).await;
                sleep(Duration::from_millis(100)).await;
            }
        });
        Self { state, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits until earlier faults have worn off. From then on, any failure is a violation.
    pub async fn expect_no_disturbance(&self) {
        self.state.successes_in_a_row.store(0, SeqCst);
        until("the quiet tenant is served", async || self.state.successes_in_a_row.load(SeqCst) >= 10).await;
        self.state.is_undisturbed.store(true, SeqCst);
    }

    /// From now on a call may fail, but never for lack of room.
    pub fn expect_outages(&self) {
        self.state.is_undisturbed.store(false, SeqCst);
    }

    pub fn calls(&self) -> usize {
        self.state.calls.load(SeqCst)
    }

    pub fn violations(&self) -> Vec<String> {
        self.state.violations.lock().unwrap().clone()
    }
}

impl QuietState {
    async fn call(&self, user: &User) {
        let was_undisturbed = self.is_undisturbed.load(SeqCst);
        let reply = user.ask("POST", "/v1/servers/own/tools/echo", &Value::Null).await;
        self.calls.fetch_add(1, SeqCst);
        if reply.as_ref().is_some_and(|reply| reply.status == 200) {
            self.successes_in_a_row.fetch_add(1, SeqCst);
            return;
        }

        self.successes_in_a_row.store(0, SeqCst);
        let is_refused =
            reply.as_ref().is_some_and(|reply| reply.status == 429 || json_of(reply)["code"] == "overloaded");
        if is_refused || (was_undisturbed && self.is_undisturbed.load(SeqCst)) {
            let answer = reply.map_or("no answer".into(), |reply| reply.text());
            self.violations.lock().unwrap().push(format!("the quiet tenant was refused: {answer}"));
        }
    }
}

/// A tenant that holds all the streams it can and floods the nodes with keyed calls, beside a user of the quiet tenant
/// who also holds all the streams they can.
pub struct Greed {
    stop: CancellationToken,
    callers: Vec<AbortOnDropHandle<Vec<Told>>>,
    _streams: Vec<reqwest::Response>,
}

impl Greed {
    pub async fn begin(tenant: &User, user_of_quiet_tenant: &User) -> Self {
        let stop = CancellationToken::new();
        let callers =
            (0..GREEDY_CALLERS).map(|_| AbortOnDropHandle::new(tokio::spawn(flood(tenant.clone(), stop.clone()))));
        let callers = callers.collect();

        let doors = tenant.doors.read().unwrap().clone();
        let at_each_door = doors.iter().map(async |door| {
            let mut streams = open_streams(&tenant.api.at(door)).await;
            streams.extend(open_streams(&user_of_quiet_tenant.api.at(door)).await);
            streams
        });
        Self { stop, callers, _streams: join_all(at_each_door).await.into_iter().flatten().collect() }
    }

    /// Returns what the greedy tenant was told about its calls.
    pub async fn end(self) -> Vec<Told> {
        self.stop.cancel();
        join_all(self.callers).await.into_iter().flat_map(Result::unwrap).collect()
    }
}

/// Opens streams until one is refused, or is not answered because the node is down.
async fn open_streams(api: &Api) -> Vec<reqwest::Response> {
    let mut streams = Vec::new();
    while let Ok(Ok(response)) =
        timeout(Duration::from_secs(2), api.request("GET", "/v1/events?server=idle").send()).await
        && response.status() == 200
    {
        streams.push(response);
    }
    streams
}

async fn flood(user: User, stop: CancellationToken) -> Vec<Told> {
    let mut calls = Vec::new();
    while !stop.is_cancelled() {
        let operation = format!("Greedy{:016x}", rand::random::<u64>());
        let mut told = Told::new(&user, Work::Plain, "modern", "write", operation);
        let (path, arguments) = told.request();
        if let Some(reply) = user.with("Idempotency-Key", &told.operation).ask("POST", &path, &arguments).await {
            told.outcome = Outcome::of_reply(&reply);
            told.was_refused = json_of(&reply)["code"] == "overloaded";
        }
        calls.push(told);
        sleep(Duration::from_millis(100)).await;
    }
    calls
}

/// Makes a tenant with a long call log, and deletes it. It repeats each step that another fault breaks off.
pub async fn delete_large_tenant(operator: User, superuser_url: Arc<Mutex<String>>) {
    const FILL_LOG: &str = "
        INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
        SELECT tenant_id, first_call_id(now()) || number, '', 's', 't', 'succeeded', now(), now()
        FROM tenants, generate_series(1, 50000) AS number WHERE name = 'large'";
    let created = operator.insist("PUT", "/v1/tenants/large", &json!({})).await;
    assert!(created.status < 300, "{}", created.text());

    let fill_log =
        |url: String| async move { sqlx::raw_sql(FILL_LOG).execute(&mut PgConnection::connect(&url).await?).await };
    loop {
        let url = superuser_url.lock().unwrap().clone();
        match fill_log(url).await {
            Ok(_) => break,
            Err(sqlx::Error::Database(error)) if !error.code().unwrap().starts_with("57") => panic!("{error}"),
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }

    let deleted = operator.insist("DELETE", "/v1/tenants/large", &Value::Null).await;
    assert!(matches!(deleted.status, 204 | 404), "{}", deleted.text());
}
