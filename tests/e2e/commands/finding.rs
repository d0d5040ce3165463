//! How client commands find the gateway.

use super::*;

#[tokio::test]
async fn with_no_variables_they_use_the_dev_instance_for_as_long_as_it_runs() {
    let database = Database::create().await;
    let shell = Shell::new();
    let mut dev = shell.with("DATABASE_URL", &database.url()).on_terminal("toolway dev --listen 127.0.0.1:0");
    dev.sees("Ctrl-C").await;
    assert_eq!(shell.run("toolway call demo calculate --operation multiply --x 6 --y 7").await.said(), "42");
    shell.run("toolway tenants").await.shows(&["default"]);
    shell.run("toolway servers").await.shows(&["demo"]);
    dev.interrupt();
    dev.ends(0).await;
    shell.run("toolway tools").await.ended(5, "start `toolway dev`");
}

#[tokio::test]
async fn a_wrong_url_or_key_is_named() {
    let app = App::start().await;
    let other = Fixture::start(json!({})).await;
    let (_held, refusing) = refusing_port();
    for (name, value, code, cause) in [
        ("TOOLWAY_URL", format!("{}/", app.node.url), 0, ""),
        ("TOOLWAY_URL", app.node.url.replace("http://", ""), 5, "TOOLWAY_URL is not a URL"),
        ("TOOLWAY_URL", format!("http://{refusing}"), 3, "refused"),
        ("TOOLWAY_URL", other.url(), 3, "not as a gateway does"),
        ("TOOLWAY_KEY", format!("{}\r\n", app.token()), 0, ""),
        ("TOOLWAY_KEY", String::new(), 5, "TOOLWAY_KEY is not set"),
        ("TOOLWAY_KEY", "tw_wrong".into(), 5, "check TOOLWAY_KEY"),
    ] {
        Shell::at(&app).with(name, &value).run("toolway tools").await.ended(code, cause);
    }
}
