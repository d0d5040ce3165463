//! Lists are narrowed by their query, before they are cut into pages.

use toolway_tests::fixture::model::{Model, say};

use crate::support::*;

const NONE: [&str; 0] = [];

#[tokio::test]
async fn tenants_and_their_records() {
    let app = App::start().await;
    let operator = app.node.operator();
    for tenant in [&app.api, &app.node.tenant("rival").await] {
        tenant.add_server("demo", json!({"builtin": "demo"})).await;
        tenant.call("demo.now", "").await.ok();
    }
    for (name, disabled) in [("b", true), ("c", false), ("d", true), ("e", true)] {
        let settings = json!({"disabled": disabled, "metadata": {"disabled": !disabled, "nul": "\0"}});
        operator.put(&format!("/v1/tenants/{name}"), settings).await.expect(201);
    }
    assert_eq!(operator.column("/v1/tenants?disabled=false", "name").await, ["acme", "c", "rival"]);
    let first = operator.get("/v1/tenants?disabled=true&limit=2").await.ok();
    assert_eq!([&first["data"][0]["name"], &first["data"][1]["name"]], ["b", "d"]);
    let rest = format!("/v1/tenants?disabled=true&cursor={}", text(&first["next_cursor"]));
    assert_eq!(operator.column(&rest, "name").await, ["e"]);

    for list in ["/v1/audit?action=server.created&", "/v1/usage?"] {
        assert_eq!(operator.column(&format!("{list}tenant=rival"), "tenant").await, ["rival"]);
        assert_eq!(operator.column(&format!("{list}tenant=nobody"), "tenant").await, NONE);
        assert_eq!(app.column(&format!("{list}tenant=acme"), "tenant").await, ["acme"]);
        assert_eq!(app.column(&format!("{list}tenant=rival"), "tenant").await, NONE);
    }
}

#[tokio::test]
async fn servers_and_what_they_offer() {
    let app = App::start().await;
    let results = json!({
        "resources/list": {"resources": [{"uri": "a://b", "name": "b"}]},
        "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "a://{b}", "name": "b"}]},
        "prompts/list": {"prompts": [{"name": "p"}]},
    });
    let _a = app.fixture("a", json!({"results": results}), json!({})).await;
    let _b = app.fixture("b", json!({"results": results}), json!({})).await;
    app.add_server("off", json!({"builtin": "demo", "disabled": true})).await;
    app.node.operator().put("/v1/shared/servers/common", json!({"builtin": "demo"})).await.expect(201);
    assert_eq!(app.column("/v1/servers?disabled=true&limit=1", "name").await, ["off"]);
    assert_eq!(app.column("/v1/servers?shared=true", "name").await, ["common"]);
    assert_eq!(app.column("/v1/servers?disabled=false&shared=false", "name").await, ["a", "b"]);
    assert_eq!(app.node.operator().column("/v1/shared/servers?disabled=true", "name").await, NONE);
    app.get("/v1/servers?disabled=yes").await.problem(400, "invalid_request", "disabled");

    for list in ["tools", "resources", "resource-templates", "prompts"] {
        let narrowed = app.get(&format!("/v1/{list}?server=b")).await.ok();
        assert_eq!(narrowed["data"][0]["server"], "b", "{list}");
        assert_eq!(narrowed, app.get(&format!("/v1/servers/b/{list}")).await.ok());
        app.get(&format!("/v1/{list}?server=none")).await.problem(404, "not_found", "none");
    }
    assert_eq!(app.column("/v1/tools?server=b&q=echo&limit=1", "alias").await, ["b__echo"]);
}

#[tokio::test]
async fn runs() {
    let app = App::start().await;
    let model = Model::scripted([say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let start = async |model| app.post("/v1/runs", json!({"model": model, "input": "Go\0"})).await.ok();
    let old = start("p/m").await;
    let new = start("p/m-2").await;
    let time = text(&new["created_at"]);
    for (query, run) in [
        ("model=p/m".into(), &old),
        ("model=p/m-2".into(), &new),
        (format!("until={time}"), &old),
        (format!("since={time}"), &new),
    ] {
        assert_eq!(app.column(&format!("/v1/runs?{query}"), "id").await, [text(&run["id"])], "{query}");
    }
}

#[tokio::test]
async fn an_empty_cursor_is_the_first_page_and_one_from_elsewhere_is_refused() {
    let app = App::start().await;
    let _peers = crate::isolation::populate(&app, &["alice"]).await;
    let of_another_list = format!("ten_{}", "0".repeat(32));
    for list in ["calls", "actions", "runs", "keys", "credentials", "webhooks", "audit", "sessions"] {
        assert!(!app.column(&format!("/v1/{list}?cursor="), "id").await.is_empty(), "{list}");
        for cursor in ["abc", "x", &of_another_list] {
            app.get(&format!("/v1/{list}?cursor={cursor}")).await.problem(400, "invalid_request", "`cursor`");
        }
    }
    for list in ["servers", "providers", "tools", "usage"] {
        assert_ne!(app.get(&format!("/v1/{list}?cursor=")).await.ok()["data"][0], Value::Null, "{list}");
    }
}

#[tokio::test]
async fn a_time_in_the_wrong_form_is_refused_with_the_right_one() {
    let app = App::start().await;
    app.get("/v1/calls?since=2027-01-31").await.problem(400, "invalid_request", "2027-01-31T12:00:00Z");
    app.get("/v1/usage?until=2027-01-31T12:00:00Z").await.problem(400, "invalid_request", "usage as 2027-01-31");
}
