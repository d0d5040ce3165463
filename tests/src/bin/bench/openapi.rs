//! What an OpenAPI service costs: a warm call, loading its description, and the effect of a large one on its tenant.

use std::time::Duration;

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    routing::post,
};
use bytes::Bytes;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use toolway_tests::{
    fixture::rest::Rest,
    harness::{Api, Database, Node, Served},
};

use crate::{
    at_most, cpu,
    figures::Spread,
    load::{Target, cpu_ratio, side_by_side},
    median, shipped,
    upstream::{self, TOKEN},
};

const ROUNDS: usize = 7;
/// The small description is loaded more often, so that both measurements span a similar number of CPU clock ticks.
const OPERATIONS_PER_MEASURE: usize = 10_000;
/// That many operations make a description of about 30 MiB.
const LARGE_OPERATIONS: usize = 9000;

pub(crate) async fn measure(database: &Database) -> bool {
    warm_call(database).await & loading(database).await & beside_a_large_one(database).await
}

/// A description whose operations each have parameters, a schema of their own that refers to shared and recursive ones,
/// and an example.
fn description(operations: usize) -> Value {
    let reference = |name: &str| json!({"$ref": format!("#/components/schemas/{name}")});
    let field =
        |number| (format!("field{number}"), json!({"type": "string", "nullable": true, "description": "A field."}));
    let mut schemas = Map::new();
    schemas.insert("Tree".into(), json!({"properties": {"children": {"type": "array", "items": reference("Tree")}}}));
    schemas.insert("Base".into(), json!({"properties": {"id": {"readOnly": true}, "tree": reference("Tree")}}));

    let mut paths = Map::new();
    for number in 0..operations {
        let name = format!("Thing{number}");
        schemas.insert(
            name.clone(),
            json!({"allOf": [reference("Base"), {"properties": (0..10).map(field).collect::<Map<_, _>>()}]}),
        );
        let example: Map<_, _> = (0..30).map(field).collect();
        let operation = json!({
            "operationId": format!("echo{number}"),
            "description": format!("Changes thing {number}."),
            "parameters": [{"name": "id", "in": "path"}, {"name": "page", "in": "query", "schema": {"type": "integer"}}],
            "requestBody": {"content": {"application/json": {"schema": reference(&name)}}},
            "responses": {"200": {"content": {"application/json": {"example": example}}}},
        });
        paths.insert(format!("/things{number}/{{id}}"), json!({"put": operation}));
    }
    json!({"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}})
}

/// The same tool as the MCP server's, with the same token.
async fn warm_call(database: &Database) -> bool {
    let echo = async |headers: HeaderMap, body: Bytes| {
        if headers.get("authorization").is_none_or(|value| !value.as_bytes().ends_with(TOKEN.as_bytes())) {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        ([("content-type", "application/json")], body).into_response()
    };
    let server = Served::start(upstream::routes().merge(Router::new().route("/rest/echo", post(echo)))).await;
    let schema =
        json!({"type": "object", "properties": {"text": {"type": "string", "maxLength": 1000}}, "required": ["text"]});
    let operation = json!({"operationId": "echo0", "requestBody": {"required": true, "content": {"application/json": {"schema": schema}}}});
    let mut rest = shipped::server(&server.url("/rest"));
    rest["openapi"] = json!({"openapi": "3.1.0", "paths": {"/echo": {"post": operation}}});

    let url = database.url();
    let nodes = [Node::start(&url, &[]).await, Node::start(&url, &[]).await];
    let servers = [("mcp", shipped::server(&server.url("/guarded/json"))), ("rest", rest)];
    let tenant = shipped::tenant(&nodes[0], "calls", &servers).await;
    let expected = format!(r#""structuredContent":{}"#, upstream::exchange().0);
    let targets = [
        Target::toolway("MCP server", &nodes[0], tenant.token(), "mcp"),
        Target { expected, ..Target::toolway("OpenAPI service", &nodes[1], tenant.token(), "rest") },
    ];
    let [mcp, rest] = side_by_side(database, targets).await;
    at_most("CPU for a call to an OpenAPI service, as a multiple of that to an MCP server", cpu_ratio(&rest, &mcp), 1.3)
}

async fn loading(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let api = node.tenant("loading").await;
    let ms_to_load = async |operations: usize| {
        let rest = Rest::start(description(operations)).await;
        let times = OPERATIONS_PER_MEASURE / operations;
        let before = cpu(node.pid());
        for _ in 0..times {
            api.add_server("s", rest.settings()).await;
            api.get(&format!("/v1/servers/s/tools/echo{}", operations - 1)).await.ok();
            api.delete("/v1/servers/s").await.expect(204);
        }
        (cpu(node.pid()) - before).as_secs_f64() * 1e3 / times as f64
    };

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([ms_to_load(100).await, ms_to_load(1000).await]);
    }
    let [small, large] = [0, 1].map(|size| median(rounds.iter().map(|round| round[size]).collect()));
    let what = format!("ms CPU to save, load and delete: {small:.1} for 100 operations, {large:.1} for 1,000; ratio");
    at_most(&what, Spread::of(rounds.iter().map(|[small, large]| large / small)), 12.0)
}

/// The median time of a call and of an edit, in milliseconds, of those that fit in until `is_done`.
async fn call_and_edit(api: &Api, is_done: impl Fn(usize) -> bool) -> [f64; 2] {
    let mut times = [Vec::new(), Vec::new()];
    while !is_done(times[0].len()) {
        let started = Instant::now();
        api.patch("/v1/servers/up", json!({"metadata": {"edit": rand::random::<u32>()}})).await.ok();
        let edited = Instant::now();
        // It has to load the tenant's new snapshot.
        api.call("up.echo0", upstream::exchange().0).await.ok();
        times[0].push(edited.elapsed().as_secs_f64() * 1e3);
        times[1].push((edited - started).as_secs_f64() * 1e3);
        sleep(Duration::from_millis(5)).await;
    }
    times.map(median)
}

async fn beside_a_large_one(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let server = Served::start(upstream::routes()).await;
    let (plain, heavy) = (node.tenant("plain").await, node.tenant("heavy").await);
    for api in [&plain, &heavy] {
        api.add_server("up", json!({"url": server.url("/1")})).await;
    }
    let large = json!({"openapi": description(LARGE_OPERATIONS), "url": server.url("")}).to_string();
    println!("The large description has {:.0} MiB", large.len() as f64 / crate::MIB);

    let (mut stored, mut loading, mut seconds) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let alone = call_and_edit(&plain, |count| count == 100).await;
        let ratios = |times: [f64; 2]| [times[0] / alone[0], times[1] / alone[1]];

        // On a thread of its own, so that sending the description does not delay the requests that are timed.
        let (url, token, large) = (node.url.clone(), heavy.token().to_owned(), large.clone());
        let saving = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let api = Api::new(&url).with_token(&token);
            let started = Instant::now();
            runtime.block_on(async {
                api.put("/v1/servers/large", large).await.expect(201);
                api.get("/v1/servers/large/tools/echo0").await.ok();
            });
            started.elapsed().as_secs_f64()
        });
        loading.push(ratios(call_and_edit(&heavy, |_| saving.is_finished()).await));
        seconds.push(saving.join().unwrap());
        stored.push(ratios(call_and_edit(&heavy, |count| count == 100).await));
        heavy.delete("/v1/servers/large").await.expect(204);
    }

    println!("Seconds to save and load it: {}", Spread::of(seconds));
    let mut is_met = true;
    for (when, rounds, target) in [("is stored", stored, 1.3), ("is being saved and loaded", loading, 2.0)] {
        for (place, what) in ["a call", "an edit"].iter().enumerate() {
            let ratios = Spread::of(rounds.iter().map(|round| round[place]));
            is_met &=
                at_most(&format!("Time of {what} while it {when}, as a multiple of another tenant's"), ratios, target);
        }
    }
    is_met
}
