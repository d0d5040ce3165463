//! A cluster behind PgBouncer, set up as docs/operations.md says.

use toolway_tests::fixture::model::{Model, call, say};

use super::*;

#[tokio::test]
#[ignore = "needs PgBouncer; run tests/outside.sh"]
async fn tenants_stay_apart_and_runs_work_on_two_connections_pooled_by_transaction() {
    let database = Database::for_cluster().await;
    let port = refusing_port().1.port();
    let url = reqwest::Url::parse(&database.url()).unwrap();
    let name = database.name();
    let user = url.username();
    let password = url.password().unwrap();
    let postgres = database.address().port();
    // PgBouncer refuses to run as root.
    let run_as = if rustix::process::geteuid().is_root() { "user = nobody" } else { "" };
    let config = file_with(&format!(
        "[databases]\n{name} = host=127.0.0.1 port={postgres} user={user} password={password}\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n{run_as}\n\
         pool_mode = transaction\ndefault_pool_size = 2\nignore_startup_parameters = extra_float_digits\n"
    ));
    let _pooler = Program::start_on(port, &["pgbouncer", path_of(&config)]).await;
    let cluster = Cluster::start(&(database.url_at(port) + "&statement-cache-capacity=0"), 1, 2, &[]).await;
    let server = Fixture::start(json!({})).await;
    let model = Model::scripted([call(&[("s__count", "{}")]), say("Done.")]).await;

    let tenant = async |name: &str| {
        let api = cluster.apis[0].tenant(name).await;
        api.add_server("s", json!({"url": server.url()})).await;
        api.put("/v1/providers/p", model.provider()).await.expect(201);
        for count in 1..=5 {
            let run = api.post("/v1/runs", json!({"model": "p/m", "input": name})).await.ok();
            assert_eq!(run["tool_calls"][0]["result"]["content"][0]["text"], count.to_string(), "{run}");
        }
        let requests = api.column("/v1/runs", "request").await;
        assert_eq!(requests.iter().map(|request| text(&request["input"])).collect::<Vec<_>>(), [name; 5]);
    };
    join_all(["a", "b", "c", "d"].map(tenant)).await;
    assert!(cluster.nodes().all(|node| !node.log().contains("ERROR")));
}
