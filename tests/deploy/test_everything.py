"""The program, started with every option of the chart on IPv6, and what Prometheus then sees of it."""

import json
import re
from urllib.parse import urlencode

import pytest
import stores
import vendor
import yaml
from release import Release
from support import DEPLOY, fetch, run, running, until


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    ca = run(
        "openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-keyout", folder / "ca.key", "-subj", "/CN=CA"
    )
    secrets = {
        "DIRECT_URL": "postgres://toolway:password@postgres:5432/toolway",
        "REDIS_URL": "redis://:password@redis",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=secret",
    }
    with Release() as release:
        release.exports = release.enter_context(vendor.serving())
        release.enter_context(stores.redis(["redis-server", "--save", "", "--requirepass", "password"], folder))
        release.start("everything", folder, "IPv6", {"egressCa": ca}, secrets)
        yield release
        for pod in (release.api, release.worker):
            pod.terminate()
            assert pod.succeeds_within(pod.spec["terminationGracePeriodSeconds"])


@pytest.fixture(scope="module")
def observed(release):
    """A histogram is exposed only once it has been observed, so this does one of everything."""
    tenant = release.tenant("busy")
    assert "42" in tenant.calculate("multiply", 6, 7)
    assert tenant.ok("POST", "/servers/demo/tools/calculate", {"operation": "divide", "x": 1, "y": 0})["isError"]
    tenant.ok("PUT", "/providers/vendor", {"kind": "openai_chat", "base_url": vendor.URL, "api_key": "secret"})
    assert tenant.ok("POST", "/runs", {"model": "vendor/any", "input": "Hello"})["status"] == "completed"


@pytest.fixture(scope="module")
def query(release, observed, tmp_path_factory):
    """Asks a real Prometheus, which scrapes the pods as the PodMonitor says."""
    folder, monitor = tmp_path_factory.mktemp("prometheus"), release.objects["PodMonitor/toolway"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    targets = [pod.address(endpoint["port"]) for pod in (release.api, release.worker)]
    job = {
        "job_name": release.objects["Deployment/toolway-api"]["spec"]["template"]["metadata"]["labels"][
            monitor["jobLabel"]
        ],
        "metrics_path": endpoint["path"],
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets, "labels": {"namespace": "default"}}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))

    def query(expression):
        status, text = fetch("http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, text
        return json.loads(text)["data"]["result"]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    with running("prometheus", *options, cwd=folder):
        until(lambda: fetch("http://127.0.0.1:9090/-/ready")[0] == 200)
        # A rate needs two samples.
        until(lambda: len(query("sum_over_time(up[1m]) >= 2")) == len(targets))
        yield query


def test_the_migration_gets_only_its_own_url(release):
    assert release.migration.env == {"DATABASE_URL": "postgres://toolway:password@postgres:5432/toolway"}


def test_settings_reach_their_roles(release):
    assert {"toolway_sessions_max 100", "toolway_requests_max 5000"} <= release.api.metrics()
    assert {"toolway_sessions_max 500", "toolway_requests_max 5000"} <= release.worker.metrics()
    until(lambda: "toolway_redis_up 1" in release.api.metrics() & release.worker.metrics())
    assert "https://toolway.example.com/" in release.api.get("http", "/oauth/client-metadata.json")[1]


def test_a_templates_child_runs_on_the_worker_and_can_use_its_scratch_folder(release):
    tenant = release.tenant("children")
    tenant.ok("PUT", "/servers/report", {"template": "report"})
    assert "user 65532 on toolway-worker" in json.dumps(tenant.ok("POST", "/servers/report/check"))


def test_traces_name_their_pod(release, observed):
    for pod in (release.api, release.worker):
        keys = until(lambda pod=pod: {key for key, body in release.exports if pod.name.encode() in body}, 30)
        assert keys == {"secret"}


def test_promtool_accepts_the_metrics(release, observed):
    for pod in (release.api, release.worker):
        status, text = pod.get("internal", "/metrics")
        assert status == 200 and "toolway_build_info" in text
        assert run("promtool", "check", "metrics", input=text) == ""


def test_every_panel_has_data_with_the_labels_of_its_legend(query):
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    targets = [target for panel in panels if panel["type"] != "row" for target in panel["targets"]]
    assert targets
    for target in targets:
        found = query(target["expr"].replace("$namespace", "default").replace("$__rate_interval", "1m"))
        assert found, target["expr"]
        # Prometheus drops a label that is empty, as error_type is on success.
        named = set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - {"error_type"}
        assert named <= found[0]["metric"].keys(), target["expr"]


def test_alerts_name_only_exposed_metrics_and_labels_and_are_quiet(query):
    (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"(\w+){(.*?)}", rule["expr"])
        assert selectors
        for metric, matchers in selectors:
            present = ", ".join(f'{label}!=""' for label in re.findall(r'(\w+)[=!~]+"', matchers))
            assert query(f"{metric}{{{present}}}"), f"{metric}{{{matchers}}}"
        # One scrape may find the only connection busy.
        until(lambda rule=rule: query(rule["expr"]) == [], 10)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    tests = yaml.safe_load((DEPLOY / "../tests/deploy/alerts.yaml").read_text())["tests"]
    cases = {(it["alertname"], "exp_alerts" in it) for test in tests for it in test["alert_rule_test"]}
    assert cases == {(rule["alert"], fires) for rule in group["rules"] for fires in (True, False)}
