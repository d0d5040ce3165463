//! The standard `OTEL_*` variables. Each is honoured, or stops the node with its name.

use toolway_tests::fixture::collector::Collector;

use crate::{startup::refusal, support::*};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// A node that has answered a request or two.
async fn traced(collector: &Collector, settings: &[(&str, &str)]) -> App {
    let endpoint = collector.served.url("");
    App::with(&[&[(ENDPOINT, &*endpoint), ("OTEL_BSP_SCHEDULE_DELAY", "20")], settings].concat()).await
}

async fn first_span(collector: &Collector, settings: &[(&str, &str)]) -> Value {
    let _app = traced(collector, settings).await;
    until("a span is exported", async || !collector.spans().is_empty()).await;
    collector.spans().remove(0)
}

#[tokio::test]
async fn spans_are_compressed_as_the_most_specific_variable_says() {
    let general = "OTEL_EXPORTER_OTLP_COMPRESSION";
    let own = "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION";
    for (settings, expected) in [
        (&[(general, "gzip")][..], Some("gzip")),
        (&[(general, "none"), (own, "GZIP ")], Some("gzip")),
        (&[(general, "gzip"), (own, "none")], None),
    ] {
        let collector = Collector::start().await;
        first_span(&collector, settings).await;
        assert_eq!(collector.header("content-encoding").as_deref(), expected, "{settings:?}");
    }
}

#[tokio::test]
async fn headers_are_decoded_even_beside_an_empty_variable_for_traces() {
    let collector = Collector::start().await;
    let headers = ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YTpi==, x-team = a b,");
    first_span(&collector, &[headers, ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "")]).await;
    assert_eq!(["authorization", "x-team"].map(|name| collector.header(name).unwrap()), ["Basic YTpi==", "a b"]);
}

#[tokio::test]
async fn a_base_that_has_the_path_already_does_not_get_it_twice() {
    let collector = Collector::start().await;
    let span = first_span(&collector, &[(ENDPOINT, &collector.served.url("/v1/traces/"))]).await;
    assert_eq!(span["resource"]["service.name"], "toolway");
}

#[tokio::test]
async fn resource_attributes_are_decoded_over_the_defaults() {
    let attributes = "service.version=2024.7,team=a%2Cb%20c,peer.service.name=other";
    let span = first_span(&Collector::start().await, &[("OTEL_RESOURCE_ATTRIBUTES", attributes)]).await;
    assert_eq!(pick(&span["resource"], "service.name service.version team"), json!(["toolway", "2024.7", "a,b c"]));
}

#[tokio::test]
async fn attributes_keep_to_their_limits() {
    let limits = [("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "2"), ("OTEL_ATTRIBUTE_COUNT_LIMIT", "3")];
    let span = first_span(&Collector::start().await, &limits).await;
    let attributes = span["attributes"].as_object().unwrap();
    let longest = attributes.values().filter_map(Value::as_str).map(str::len).max();
    assert_eq!((attributes.len(), longest), (3, Some(2)), "{span}");
}

#[tokio::test]
async fn a_sampler_is_known_in_any_case() {
    let collector = Collector::start().await;
    let sampler = [("OTEL_TRACES_SAMPLER", "ParentBased_TraceIdRatio"), ("OTEL_TRACES_SAMPLER_ARG", "0 ")];
    let app = traced(&collector, &sampler).await;
    app.with("traceparent", &format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16))).get("/v1/me").await.ok();
    until("the sampled request is exported", async || collector.text().contains("GET /v1/me")).await;
    assert_eq!(collector.spans().len(), 1);
}

#[tokio::test]
async fn a_collector_with_a_private_ca_gets_the_client_certificate() {
    let collector = Collector::start().await;
    let certificate = Certificate::generate_mutual();
    let relay = Relay::start(collector.served.address, Some(&certificate)).await;
    let endpoint = format!("https://{}", relay.address);
    let [client, key] = &certificate.client_files;
    let settings = [
        (ENDPOINT, &*endpoint),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", path_of(&certificate.ca)),
        ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", path_of(client)),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", path_of(key)),
    ];
    assert_eq!(first_span(&collector, &settings).await["kind"], "SERVER");
}

#[tokio::test]
async fn a_variable_with_no_effect_is_logged() {
    let idle = [
        ("OTEL_METRICS_EXPORTER", "otlp"),
        ("OTEL_PROPAGATORS", "tracecontext,b3"),
        ("OTEL_TRACES_SAMPLER_ARG", "0.1"),
    ];
    let app = traced(&Collector::start().await, &idle).await;
    for (name, _) in idle {
        assert!(app.node.log_lines().iter().any(|it| it["level"] == "WARN" && text(&it["message"]).contains(name)));
    }
}

#[tokio::test]
async fn a_value_that_cannot_be_honoured_is_refused_without_being_quoted() {
    let database = Database::migrated().await;
    let (_port, closed) = refusing_port();
    let not_pem = file_with("hunter2");
    let endpoint = format!("http://{closed}");
    for (name, value, cause) in [
        (ENDPOINT, "http://127.0.0.1:4317", "gRPC's port"),
        (ENDPOINT, &format!("http://me:hunter2@{closed}"), "user or password"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "localhost:4318", "not a URL"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", "gzip or none"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2", "item 1 is not of the form key=value"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Basic hunter2==", "item 1 is not a header"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b,key=", "item 2 is not a header"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "\"key=hunter2\"", "quotes"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s", "milliseconds"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", path_of(&not_pem), "no PEM certificate"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "absent.pem", "cannot be read"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", path_of(&not_pem), "together"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "otlp or none"),
        ("OTEL_SDK_DISABLED", "1", "true or false"),
        ("OTEL_TRACES_SAMPLER", "jaeger_remote", "always_on"),
        ("OTEL_TRACES_SAMPLER_ARG", "10%", "from 0 to 1"),
        ("OTEL_TRACES_SAMPLER_ARG", "25", "from 0 to 1"),
        ("OTEL_PROPAGATORS", "b3multi", "tracecontext"),
        ("OTEL_RESOURCE_ATTRIBUTES", "env:prod", "key=value"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0", "from 1"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s", "no unit"),
        ("OTEL_CONFIG_FILE", "otel.yaml", "not supported"),
    ] {
        let settings = [(ENDPOINT, &*endpoint), ("OTEL_TRACES_SAMPLER", "traceidratio"), (name, value)];
        let message = refusal(&database.url(), &settings).await;
        assert!(
            message.contains(name) && message.contains(cause) && !message.contains("hunter2"),
            "{value}: {message}"
        );
    }
}
