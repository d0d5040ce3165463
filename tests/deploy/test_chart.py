"""What the chart renders, and what it refuses to."""

import json
import os
import re
from ipaddress import ip_network

import image
import pytest
import yaml
from chart import CHART, VARIANTS, pod_spec, render
from support import ROOT, Failed, run

NODES = ["toolway-api", "toolway-worker"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ("image: {repository: ''}", "/image/repository"),
        ("image: {repository: 'toolway:1'}", "/image/repository"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("secret: {name: ''}", "/secret/name"),
        ("replicaCount: 3", "replicaCount"),
        ("worker: {replica: {min: 3}}", "replica"),
        ("api: {replicas: {min: 0}}", "/api/replicas/min"),
        ("api: {replicas: {min: 11}}", "api.replicas.min is greater"),
        ("api: {resources: {limits: {memory: 2GB}}}", "/api/resources/limits/memory"),
        ("worker: {autoscaling: {scaleDownSeconds: 3600}}", "/worker/autoscaling/scaleDownSeconds"),
        ("settings: {TOOLWAY_MASTER_KEY: key}", "TOOLWAY_MASTER_KEY"),
        ("settings: {OTEL_EXPORTER_OTLP_HEADERS: key=secret}", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("settings: {TOOLWAY_MAX_SESSION: 5}", "TOOLWAY_MAX_SESSION"),
        ("settings: {TOOLWAY_DATABASE_CONNECTIONS: 1}", "/settings/TOOLWAY_DATABASE_CONNECTIONS"),
        ("settings: {TOOLWAY_PUBLIC_URL: example.com}", "/settings/TOOLWAY_PUBLIC_URL"),
        ("settings: {TOOLWAY_SHUTDOWN_SECONDS: null}", "TOOLWAY_SHUTDOWN_SECONDS"),
        ("worker: {settings: {TOOLWAY_EGRESS_ALLOW: a.internal}}", "TOOLWAY_EGRESS_ALLOW"),
        ("ipFamily: ipv6", "/ipFamily"),
        ("egressCa: ca.pem", "/egressCa"),
        ("ingress: {enabled: true}", "ingress.host is required"),
        ("networkPolicy: {clients: [{podSelector: {app: backend}}]}", "/networkPolicy/clients/0/podSelector"),
        ("networkPolicy: {postgres: {ports: []}}", "/networkPolicy/postgres/ports"),
        ("networkPolicy: {extraEgress: [{to: []}]}", "/networkPolicy/extraEgress/0/to"),
        ("podMonitor: {enabled: true}", "networkPolicy.scrapers"),
    ],
)
def test_wrong_values_are_refused(changes, complaint):
    with pytest.raises(Failed, match=complaint):
        render(changes=yaml.safe_load(changes))


def test_the_chart_can_set_every_setting_and_no_other():
    known = set(re.findall(r"\[env: (\w+)", run(os.environ["TOOLWAY_BIN"], "serve", "--help")))
    schema = json.loads((CHART / "values.schema.json").read_text())
    worker = render("everything", {"egressCa": "-----BEGIN CERTIFICATE-----"})["Deployment/toolway-worker"]
    offered = {it["name"] for it in pod_spec(worker)["containers"][0]["env"]}
    offered |= {"TOOLWAY_ROLE", *schema["definitions"]["settings"]["properties"]}
    assert {it for it in offered ^ known if not it.startswith(("POD_", "OTEL_"))} == set()


def test_the_chart_has_the_version_of_the_program():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert run(os.environ["TOOLWAY_BIN"], "--version").split()[-1] == version


@pytest.mark.parametrize("variant", VARIANTS)
def test_pods_are_confined_beyond_what_restricted_asks(variant):
    specs = [pod_spec(it) for it in render(variant).values() if it["kind"] in ("Deployment", "Job")]
    assert len(specs) == 3
    for spec in specs:
        assert spec["automountServiceAccountToken"] is False
        assert spec["enableServiceLinks"] is False
        assert spec["securityContext"]["runAsUser"] == image.user()
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"] is True


def test_changed_files_restart_the_nodes():
    variants = [{}, {"templates": "# changed"}, {"egressCa": "-----BEGIN CERTIFICATE-----"}]
    pods = [render(changes=it)["Deployment/toolway-worker"]["spec"]["template"] for it in variants]
    assert len({pod["metadata"]["annotations"]["checksum/files"] for pod in pods}) == 3


def test_a_role_overrides_a_setting_and_the_grace_period_follows():
    objects = render(changes={"api": {"settings": {"TOOLWAY_SHUTDOWN_SECONDS": 0}}})
    periods = [pod_spec(objects[f"Deployment/{it}"])["terminationGracePeriodSeconds"] for it in NODES]
    assert periods == [5 + 0 + 20, 0 + 20 + 20]


def test_replicas_are_either_fixed_or_scaled():
    objects = render("everything")
    assert [objects[f"Deployment/{it}"]["spec"].get("replicas") for it in NODES] == [3, None]
    assert [f"HorizontalPodAutoscaler/{it}" in objects for it in NODES] == [False, True]


@pytest.mark.parametrize(("changes", "resources"), [({}, ["cpu", "memory"]), ({"memoryPercent": None}, ["cpu"])])
def test_workers_scale_on_memory_unless_that_is_turned_off(changes, resources):
    scaler = render(changes={"worker": {"autoscaling": changes}})["HorizontalPodAutoscaler/toolway-worker"]
    assert [it["resource"]["name"] for it in scaler["spec"]["metrics"]] == resources


@pytest.mark.parametrize(
    ("worker", "limit"),
    [
        ({}, 6 << 30),
        ({"scratchSize": "1.5G"}, 1_125_000_000),
        ({"scratchSize": 4_000_000_000}, 3_000_000_000),
        ({"settings": {"TOOLWAY_MAX_CHILDREN_DISK_BYTES": 1 << 30}}, 1 << 30),
    ],
)
def test_children_get_less_disk_than_would_evict_the_pod(worker, limit):
    env = pod_spec(render(changes={"worker": worker})["Deployment/toolway-worker"])["containers"][0]["env"]
    assert {"name": "TOOLWAY_MAX_CHILDREN_DISK_BYTES", "value": str(limit)} in env


def test_the_ingress_leads_only_to_the_public_port_of_api_nodes():
    objects = render("everything")
    (rule,) = objects["Ingress/toolway"]["spec"]["rules"]
    assert [it["backend"]["service"] for it in rule["http"]["paths"]] == [{"name": "toolway", "port": {"name": "http"}}]
    service = objects["Service/toolway"]["spec"]
    assert [(it["name"], it["targetPort"]) for it in service["ports"]] == [("http", "http")]
    assert service["selector"] == objects["Deployment/toolway-api"]["spec"]["selector"]["matchLabels"]


def test_each_port_is_open_to_its_own_callers():
    objects = render("everything")
    api, worker = (
        {rule["ports"][0]["port"]: json.dumps(rule["from"]) for rule in policy["spec"]["ingress"]}
        for policy in (objects[f"NetworkPolicy/{it}"] for it in NODES)
    )
    callers = ["backend", "ingress-nginx", "monitoring", "toolway"]
    assert [it for it in callers if it in api[8080]] == ["backend", "ingress-nginx"]
    assert [it for it in callers if it in api[8081]] == ["monitoring", "toolway"]
    assert worker == {8081: api[8081]}


def test_an_empty_list_of_peers_allows_nobody():
    nobody = {"clients": [], "dns": [], "postgres": {"to": []}, "redis": {"to": []}, "public": False}
    objects = render(changes={"networkPolicy": nobody})
    assert not objects["NetworkPolicy/toolway-migrate"]["spec"]["egress"]
    for name in NODES:
        policy = objects[f"NetworkPolicy/{name}"]["spec"]
        assert [rule["ports"] for rule in policy["ingress"] + policy["egress"]] == [
            [{"protocol": "TCP", "port": 8081}]
        ] * 2


def test_the_policy_closes_every_range_that_the_egress_guard_does():
    source = (ROOT / "core/egress/src/public.rs").read_text()
    guarded = [f"{a}.{b}.{c}.0/{bits}" for a, b, c, bits in re.findall(r" v4\((\d+), (\d+), (\d+), (\d+)\),", source)]
    guarded += [it.replace(", ", ".") for it in re.findall(r"Ipv4Addr::new\(([\d, ]+)\), 32\)", source)]
    guarded += [f"{a}:{b}::/{bits}" for a, b, bits in re.findall(r" v6\(0x(\w+), (?:0x)?(\w+), (\d+)\),", source)]
    rules = render()["NetworkPolicy/toolway-worker"]["spec"]["egress"]
    blocks = [peer["ipBlock"] for rule in rules for peer in rule["to"] if "ipBlock" in peer]
    assert [it["cidr"] for it in blocks] == ["0.0.0.0/0", "2000::/3"]
    assert {ip_network(it) for block in blocks for it in block["except"]} == set(map(ip_network, guarded))
