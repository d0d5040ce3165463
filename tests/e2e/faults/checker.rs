//! Compares what clients were told with what the upstreams did, and with what the gateway reports after the faults have
//! ended.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};

use super::{
    client::json_of,
    load::{Followed, History, Outcome, Told, Work, call_with_key},
    nemesis::Fault,
    stage::{Stage, errors_of},
};
use crate::support::*;

const UNFINISHED: &str = "SELECT concat_ws(' ', id, status, attempts) FROM runs WHERE finished_at IS NULL
    UNION ALL SELECT concat_ws(' ', id, status, tool) FROM calls WHERE finished_at IS NULL
    UNION ALL SELECT concat_ws(' ', id, attempts, due_at, last_error) FROM deliveries";

/// A call whose client was told `outcome_unknown` may have been stored after all, and then waits for its approval.
async fn deny_what_was_left_in_doubt(history: &History) {
    for told in history.calls.iter().filter(|told| told.work == Work::Approved && told.outcome == Outcome::Unknown) {
        let waiting = json_of(&told.user.insist("GET", "/v1/actions?status=pending", &Value::Null).await);
        for action in waiting["data"].as_array().unwrap().iter().filter(|it| it["arguments"] == told.request().1) {
            println!("{} was in doubt, and waits for its approval", told.operation);
            told.user.answer(action, false).await;
        }
    }
}

/// The calls, runs and deliveries that do not come to an end.
async fn stuck(stage: &Stage) -> Vec<String> {
    let mut connection = stage.superuser().await;
    let since = Instant::now();
    loop {
        // A delivery that has failed a few times would wait for hours.
        let hurry = "UPDATE deliveries SET due_at = now() WHERE due_at > now() + interval '2 s'";
        sqlx::raw_sql(hurry).execute(&mut connection).await.unwrap();
        let left = sqlx::query_scalar::<_, String>(UNFINISHED).fetch_all(&mut connection).await.unwrap();
        if left.is_empty() || since.elapsed() > 2 * PATIENCE {
            return left.into_iter().map(|row| format!("this has not ended: {row}")).collect();
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Runs every check, and returns the violations.
pub async fn check(stage: &Stage, history: &History, faults: &[Fault]) -> Vec<String> {
    assert!(!history.calls.is_empty() && !history.runs.is_empty(), "there is nothing to check");
    deny_what_was_left_in_doubt(history).await;
    let mut violations = [history.violations.clone(), stuck(stage).await].concat();
    violations.extend(history.calls.iter().filter_map(|told| compare_with_record(stage, told)));
    let lost = stream::iter(&history.calls).map(|told| is_kept(stage, told)).buffered(4);
    violations.extend(lost.collect::<Vec<_>>().await.into_iter().flatten());
    for run in &history.runs {
        violations.extend(check_run(run).await.map(|fault| format!("{}: {fault}", run.name)));
    }
    violations.extend(check_webhooks(stage, history));
    violations.extend(check_log_and_usage(stage, history).await);
    violations.extend(stage.quiet.violations());

    let record = stage.record.lock().unwrap();
    let known = history.calls.iter().map(|told| &told.operation);
    let known: HashSet<_> = known.collect();
    let untold = record.receipts.keys().filter(|operation| !known.contains(operation));
    violations.extend(untold.map(|operation| format!("{operation} ran, and no client has heard of it")));
    violations.extend(record.strays.iter().map(|stray| format!("a result has reached another run, {stray}")));
    let errors = stage.errors.iter().cloned().chain(stage.cluster.nodes().flat_map(errors_of));
    violations.extend(errors.map(|line| format!("a node has logged {line}")));

    // A refresh token is lost only if a node dies between spending it and storing the next.
    let kills = faults.iter().filter(|fault| matches!(fault, Fault::Kill(_))).count();
    if history.lost_logins > kills {
        violations.push(format!("{} logins were lost in {kills} kills", history.lost_logins));
    }
    assert!(stage.authority.ledger().refreshes() > 0, "no token was refreshed");
    assert!(stage.relay.unconfirmed() > 0 || !faults.contains(&Fault::LoseCommitReplies), "no reply was lost");
    let was_greed_refused = history.calls.iter().any(|told| told.was_refused);
    assert!(was_greed_refused || !faults.contains(&Fault::GreedyNeighbour), "the greedy tenant was never refused");
    violations
}

/// Checks that every answered call is in the call log, unless its node was killed, and that usage counts exactly the
/// calls that are stored.
async fn check_log_and_usage(stage: &Stage, history: &History) -> Vec<String> {
    const MISSING: &str = "SELECT unnest($1::text[]) EXCEPT SELECT id FROM plain_calls";
    const MISCOUNTED: &str = "
        SELECT concat_ws(' ', name, 'has', stored, 'calls, and its usage says', counted) FROM (
            SELECT name, (SELECT coalesce(sum(calls), 0) FROM usage WHERE tenant_id = tenants.tenant_id) AS counted,
                   (SELECT count(*) FROM plain_calls WHERE tenant_id = tenants.tenant_id) + (SELECT count(*) FROM calls
                    WHERE tenant_id = tenants.tenant_id AND finished_at IS NOT NULL AND server <> '') AS stored
            FROM tenants) AS totals WHERE stored <> counted OR name = 'large'";
    /// A node can hold a call for this long before it is killed, if the database is away meanwhile.
    const LONGEST_WAIT_FOR_LOG: Duration = Duration::from_secs(20);

    // The client may get its answer just after the kill.
    let may_be_lost = |at: &Instant| {
        stage.api_kills.iter().any(|kill| (*kill - LONGEST_WAIT_FOR_LOG..*kill + Duration::from_secs(1)).contains(at))
    };
    let answered = history.calls.iter().filter_map(|told| told.answered.as_ref());
    let ids: Vec<_> = answered.filter(|(_, at)| !may_be_lost(at)).map(|(id, _)| id.as_str()).collect();

    let mut connection = stage.superuser().await;
    let missing: Vec<String> = sqlx::query_scalar(MISSING).bind(ids).fetch_all(&mut connection).await.unwrap();
    let miscounted: Vec<String> = sqlx::query_scalar(MISCOUNTED).fetch_all(&mut connection).await.unwrap();
    missing.iter().map(|id| format!("{id} was answered, and is not in the call log")).chain(miscounted).collect()
}

/// Checks that a call ran at most once, with its own user's token, and with the outcome that its client was told.
fn compare_with_record(stage: &Stage, told: &Told) -> Option<String> {
    let receipts = stage.record.lock().unwrap().receipts.get(&told.operation).cloned().unwrap_or_default();
    let token = if told.server == "shared" { told.user.tenant } else { &told.user.account };
    let own = format!("{} as {} #", told.operation, token.to_uppercase());
    let fault = match &told.outcome {
        _ if receipts.len() > 1 && told.tool != "safe" => "ran more than once",
        _ if receipts.iter().any(|receipt| !receipt.starts_with(&own)) => "ran under another's token",
        Outcome::Receipt(receipt) if !receipts.contains(receipt) => "got another's result",
        _ if told.was_refused && !receipts.is_empty() => "ran, although it was refused",
        Outcome::NotRun if !receipts.is_empty() => "ran, although its client was told that it did not",
        _ => return None,
    };
    Some(format!("{} {fault}: told {:?}, executed {receipts:?}", told.operation, told.outcome))
}

/// Checks that a call's stored outcome has not changed, and that no other user can read it.
async fn is_kept(stage: &Stage, told: &Told) -> Option<String> {
    let now = match &told.stored {
        Some(id) => {
            let path = format!("/v1/calls/{id}");
            let others = stage.users.iter().filter(|user| user.account != told.user.account);
            let other = others.cycle().nth(told.operation.len()).unwrap();
            if other.insist("GET", &path, &Value::Null).await.status != 404 {
                return Some(format!("{} is shown to {}", told.operation, other.account));
            }
            Outcome::of_call(&told.user.ended(&path).await)
        }
        None if told.work == Work::Keyed && told.outcome != Outcome::Unknown => {
            Outcome::of_reply(&call_with_key(told).await)
        }
        None => return None,
    };
    (now != told.outcome).then(|| format!("{} was {:?}, and is now {now:?}", told.operation, told.outcome))
}

/// Checks that a run's stream had every stored event once, and that the run ended with its own answer, unless the model
/// kept failing.
async fn check_run(Followed { user, name, events }: &Followed) -> Option<String> {
    let run = &events.last().expect("a run has events").data;
    let brief =
        |events: &[Event]| events.iter().map(|it| (it.id, it.name.clone(), it.text.clone())).collect::<Vec<_>>();
    if !events.iter().map(|event| event.id).eq((1..=events.len() as u64).map(Some)) {
        return Some(format!("its stream had a gap or a repeat: {:?}", brief(events)));
    }
    if brief(&user.follow(text(&run["id"])).await) != brief(events) {
        return Some("its stored events are not those that were streamed".into());
    }
    let calls = run["tool_calls"].as_array().unwrap();
    let has_answered = run["output_text"] == format!("Done with {name}.") && calls.len() == 6;
    let blames_model = run["error"]["code"].as_str().is_some_and(|code| code.starts_with("upstream_"));
    (!has_answered && !blames_model).then(|| format!("it has ended as {run}"))
}

/// Checks that a webhook was delivered for each ended run and each approval, and only to its own tenant.
fn check_webhooks(stage: &Stage, history: &History) -> Vec<String> {
    let ends = history.runs.iter().map(|run| (run.user.tenant, text(&run.events[run.events.len() - 1].data["id"])));
    let due: Vec<_> = ends.chain(history.actions.iter().map(|(tenant, id)| (*tenant, id.as_str()))).collect();
    let mut violations = Vec::new();
    for (tenant, receiver) in &stage.receivers {
        let accepted = receiver.accepted();
        let delivered: HashSet<_> = accepted.iter().filter_map(|seen| seen.json["data"]["id"].as_str()).collect();
        let wrong = due.iter().filter(|(owner, id)| delivered.contains(id) != (owner == tenant));
        violations.extend(wrong.map(|(owner, id)| format!("{id} is {owner}'s, and {tenant}'s webhook says otherwise")));
    }
    violations
}
