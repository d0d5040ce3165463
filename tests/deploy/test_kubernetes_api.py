"""The Kubernetes API server as an OpenAPI service, from the descriptions that it serves itself."""

import base64
import json
import os
import secrets

import pytest
import stores
from cluster import URL
from containers import HOST
from support import Tenant, fetch, run, running, until

GATEWAY = "http://127.0.0.1:8080"


@pytest.fixture(scope="module")
def tenant(cluster):
    env = {
        "DATABASE_URL": f"postgres://toolway:password@{HOST}/toolway",
        "TOOLWAY_ADMIN_TOKEN": secrets.token_hex(24),
        "TOOLWAY_MASTER_KEY": base64.b64encode(secrets.token_bytes(32)).decode(),
        "TOOLWAY_LISTEN": "127.0.0.1:8080",
        "TOOLWAY_EGRESS_ALLOW": "127.0.0.1",
        "TOOLWAY_EGRESS_CA": str(cluster.folder / "apiserver.crt"),
    }
    with stores.postgres("toolway", "password"):
        run(os.environ["TOOLWAY_BIN"], "migrate", env=env)
        with running(os.environ["TOOLWAY_BIN"], "serve", env=env):
            until(lambda: fetch(f"{GATEWAY}/openapi.json")[0] == 200)
            yield Tenant(GATEWAY, env["TOOLWAY_ADMIN_TOKEN"], "acme")


@pytest.mark.parametrize(("name", "path"), [("swagger", "/openapi/v2"), ("core", "/openapi/v3/api/v1")])
def test_a_config_map_is_created_read_patched_and_deleted(cluster, tenant, name, path):
    assert tenant.ok(
        "PUT", f"/servers/{name}", {"openapi": URL + path, "auth": {"type": "bearer", "token": cluster.token}}
    )
    report = tenant.ok("POST", f"/servers/{name}/check")
    assert report["ok"] and report["tools"] > 200 and report["skipped"] == [], report

    def call(verb, **arguments):
        return tenant.ok(
            "POST", f"/servers/{name}/tools/{verb}CoreV1NamespacedConfigMap", {"namespace": "default", **arguments}
        )

    data = {"greeting": "grüß dich\n"}
    created = call("create", apiVersion="v1", kind="ConfigMap", metadata={"name": name}, data=data)
    assert created["_meta"]["toolway/response"]["status"] == 201, created
    assert json.loads(cluster.kubectl("get", "configmap", name, "--output=json"))["data"] == data
    assert call("read", name=name)["structuredContent"]["data"] == data

    assert call("patch", name=name, metadata={"labels": {"a": "b"}})["structuredContent"]["data"] == data
    (listed,) = call("list", labelSelector="a in (b,c)")["structuredContent"]["items"]
    assert listed["metadata"]["name"] == name

    assert call("delete", name=name)["structuredContent"]["status"] == "Success"
    gone = call("read", name=name)
    assert gone["isError"] and gone["structuredContent"]["body"]["reason"] == "NotFound"
