//! OpenAPI services, from the command line.

use toolway_tests::fixture::rest::Rest;

use super::*;

#[tokio::test]
async fn a_service_is_added_from_a_file_checked_and_called() {
    let app = App::start().await;
    let rest = Rest::start("").await;
    let shell = Shell::at(&app);
    let add = |file| format!("toolway servers add shop --openapi {} --url {}", path_of(file), rest.served.url(""));

    let broken = file_with("openapi: 3.1.0\npaths: [1\ninfo: {}\n");
    shell.run(&add(&broken)).await.ended(2, "line 3");
    let yaml = file_with("\u{feff}openapi: 3.1.0\r\npaths:\r\n  /pets/{id}:\r\n    get: {}\r\n    trace: {}\r\n");
    shell.run(&add(&yaml)).await.ok();
    shell.run("toolway servers check shop").await.ended(0, "Skipped TRACE /pets/{id}");
    shell.run("toolway call shop get_pets_id --id 'a b'").await.shows(&["/pets/a%20b"]);
}
