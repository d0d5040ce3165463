//! What toolsets, rules and redaction add to a call.

use serde_json::{Value, json};
use toolway_tests::harness::{Api, Database, Node, Served};

use crate::{
    at_most, cpu,
    figures::Spread,
    load::{NOISE, Target, cpu_ratio, side_by_side},
    shipped, upstream,
};

/// Every one is evaluated for each call, and none holds.
const CONDITIONS: [&str; 10] = [
    "size(args.text) > 500",
    "args.customer_id != attributes.customer_id",
    "args.text.startsWith('DROP ')",
    "args.text.contains('password')",
    "args.text.matches('^[0-9]+$')",
    "attributes.plan in ['free', 'trial']",
    "user == 'blocked' || tenant == 'blocked'",
    "has(args.amount) && args.amount > 100",
    "has(annotations.destructiveHint) && annotations.destructiveHint",
    "history.exists(c, c.server == 'web')",
];

fn redaction_rule() -> Value {
    json!({"tools": ["*"], "effect": "redact", "detect": ["card_number", "email"], "patterns": ["ACME-[0-9]{8}"]})
}

/// Three nodes are loaded at once. The first has never seen a rule. The second has, but serves a tenant without any.
pub(crate) async fn warm_call(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let servers = [("up", shipped::server(&served.url("/guarded/json")))];
    let start = async || Node::start(&database.url(), &[]).await;
    let nodes = [start().await, start().await, start().await];

    let plain = shipped::tenant(&nodes[0], "plain", &servers).await;
    let neighbour = shipped::tenant(&nodes[1], "neighbour", &servers).await;
    shipped::tenant(&nodes[2], "governed", &servers).await;
    let governed = govern(&nodes[2].operator().with("Toolway-Tenant", "governed")).await;
    governed.at(&nodes[1].url).call("support.echo0", upstream::exchange().0).await.ok();

    let targets = [
        Target::toolway("Plain", &nodes[0], plain.token(), "up"),
        Target::toolway("Beside a tenant with rules", &nodes[1], neighbour.token(), "up"),
        Target::toolway("Governed", &nodes[2], governed.token(), "support"),
    ];
    let [plain, neighbour, governed] = side_by_side(database, targets).await;
    at_most("CPU for a governed call, as a multiple of a plain one's", cpu_ratio(&governed, &plain), 1.5)
        & at_most("The same for a tenant without rules, beside one with", cpu_ratio(&neighbour, &plain), NOISE)
}

/// Adds a toolset with a fixed argument, ten rules with conditions, and redaction. Returns a client for that toolset.
async fn govern(owner: &Api) -> Api {
    let entry = json!({"tool": "up.echo0", "arguments": {"customer_id": {"from": "attributes.customer_id"}}});
    owner.add_server("support", json!({"tools": [entry]})).await;
    for (number, when) in CONDITIONS.iter().enumerate() {
        let effect = if number % 2 == 0 { "deny" } else { "require_approval" };
        let rule = json!({"tools": ["up.echo*"], "when": when, "effect": effect});
        owner.put(&format!("/v1/rules/rule-{number}"), rule).await.expect(201);
    }
    owner.put("/v1/rules/redaction", redaction_rule()).await.expect(201);

    let attributes = json!({"customer_id": "c1", "plan": "team"});
    let key =
        owner.new_key(json!({"scopes": ["call"], "allowed_tools": ["support.*"], "attributes": attributes})).await;
    assert_eq!(key.call("support.echo0", json!({"text": "a@example.com"})).await.said(), "[redacted]");
    key.call("support.echo0", json!({"text": "DROP TABLE"})).await.expect(403);
    key
}

/// Each text is a list that repeats one item: the text's name, the item, and the item once it is redacted.
const TEXTS: [(&str, &str, &str); 3] = [
    ("prose", "The quick brown fox jumps over the lazy dog", "The quick brown fox jumps over the lazy dog"),
    (
        "JSON records",
        r#"{"id": 17, "name": "caf\u00e9", "card": "4111 1111 1111 1111", "email": "ann@example.com", "paid": 12.5}"#,
        r#"{"id": 17, "name": "caf\u00e9", "card": "[redacted]", "email": "[redacted]", "paid": 12.5}"#,
    ),
    ("near misses", "4111 1111 1111 1112 a@b ACME-1234567 %41", "4111 1111 1111 1112 a@b ACME-1234567 %41"),
];

/// The CPU of a call whose result has 10 MiB, beside one whose result has 1 MiB.
pub(crate) async fn redaction(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let plain = node.tenant("plain").await;
    let governed = node.tenant("governed").await;
    governed.put("/v1/rules/redaction", redaction_rule()).await.expect(201);

    let mut is_met = true;
    for (number, (name, item, redacted)) in TEXTS.into_iter().enumerate() {
        let list = |of: &str, mib: usize| format!("[{}]", vec![of; (mib << 20) / (item.len() + 1)].join(","));
        let mut servers = Vec::new();
        for mib in [1, 10] {
            let served = Served::start(upstream::answering(&list(item, mib))).await;
            for tenant in [&plain, &governed] {
                tenant.add_server(&format!("s{number}-{mib}"), json!({"url": served.url("/")})).await;
            }
            servers.push(served);
        }

        // Each measurement reads 100 MiB in all, since Linux counts CPU time in steps of 10 ms.
        let cpu_ms = async |tenant: &Api, mib: usize, expected: &str| {
            let expected = list(expected, mib);
            let calls = 100 / mib;
            let before = cpu(node.pid());
            for _ in 0..calls {
                let reply = tenant.call(&format!("s{number}-{mib}.echo0"), json!({"text": ""})).await;
                assert!(reply.said() == expected, "the result of {name} is wrong");
            }
            (cpu(node.pid()) - before).as_secs_f64() * 1e3 / calls as f64
        };
        let mut rounds = Vec::new();
        for _ in 0..7 {
            let small = cpu_ms(&governed, 1, redacted).await;
            let large = cpu_ms(&governed, 10, redacted).await;
            rounds.push((large / small, large / cpu_ms(&plain, 10, item).await, large / 10.0));
        }
        let (overhead, per_mib) = (Spread::of(rounds.iter().map(|it| it.1)), Spread::of(rounds.iter().map(|it| it.2)));
        println!("{name}: {per_mib:.1} ms of CPU for each MiB, which is {overhead:.1} times that without the rule");
        let growth = Spread::of(rounds.iter().map(|it| it.0));
        is_met &= at_most(&format!("{name}: CPU for 10 MiB, as a multiple of that for 1 MiB"), growth, 12.0);
    }
    is_met
}
