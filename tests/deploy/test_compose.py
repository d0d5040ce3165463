"""The Compose file, as Compose reads it and with its commands really started."""

import contextlib
import json
import os
import re
import shutil

import image
import pytest
import stores
from containers import Container
from support import DEPLOY, Failed, Tenant, fetch, run, until

SECRETS = {
    "POSTGRES_PASSWORD": "a1" * 24,
    "REDIS_PASSWORD": "b2" * 24,
    "TOOLWAY_ADMIN_TOKEN": "c3" * 24,
    "TOOLWAY_MASTER_KEY": "d+/4" * 10 + "AAA=",
}


def services(folder, variables):
    """It reads a copy, so that a developer's own .env plays no part."""
    for name in ("compose.yaml", "templates.toml"):
        shutil.copy(DEPLOY / name, folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    text = run("docker-compose", "config", "--format=json", cwd=folder, env={"PATH": os.environ["PATH"]})
    return json.loads(text.replace("$$", "$"))["services"]


def start(name, service, folder):
    command = (service.get("entrypoint") or image.entrypoint()) + service["command"]
    files = {it["target"]: it["source"] for it in service.get("volumes", [])}
    scratch = [it.split(":")[0] for it in service.get("tmpfs", [])]
    return Container(name, folder).start(command, service["environment"], image.user(), files, scratch)


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(tmp_path, name):
    with pytest.raises(Failed, match=f"{name} is missing a value: put the output of `openssl rand"):
        services(tmp_path, SECRETS | {name: ""})


def test_only_the_api_is_published_and_only_on_loopback(tmp_path):
    found = services(tmp_path, SECRETS | {"PUBLISHED_PORT": 9000})
    ports = [
        (name, it["host_ip"], it["published"], it["target"]) for name in found for it in found[name].get("ports", [])
    ]
    assert ports == [("api", "127.0.0.1", "9000", 8080)]
    assert found["worker"]["environment"]["TOOLWAY_PUBLIC_URL"] == "http://127.0.0.1:9000"


def test_the_services_start_serve_and_stop(tmp_path):
    found = services(tmp_path, SECRETS | {"TOOLWAY_MAX_SESSIONS": 77})
    postgres, redis = found["postgres"]["environment"], found["redis"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(stores.postgres(postgres["POSTGRES_USER"], postgres["POSTGRES_PASSWORD"]))
        stack.enter_context(stores.redis(redis["command"], tmp_path))
        redis_check = ["sh", "-c", redis["healthcheck"]["test"][1]]
        run(*redis_check, env=os.environ | redis["environment"])
        with pytest.raises(Failed):
            run(*redis_check)
        assert stack.enter_context(start("migrate", found["migrate"], tmp_path)).succeeds_within(60)

        roles = ["api"] + ["worker"] * found["worker"]["deploy"]["replicas"]
        nodes = {stack.enter_context(start(f"{it}-{n}", found[it], tmp_path)): found[it] for n, it in enumerate(roles)}
        for node, service in nodes.items():
            check = service["healthcheck"]["test"][1:]
            until(lambda node=node, check=check: node.run_on_its_network(*check) == "", 30)

        api = next(iter(nodes))
        expected = {"toolway_workers 2", "toolway_redis_up 1", "toolway_sessions_max 77"}
        until(lambda: expected <= set(fetch(f"http://{api.ipv4}:8081/metrics")[1].splitlines()), 30)
        tenant = Tenant(
            f"http://{api.ipv4}:{found['api']['ports'][0]['target']}", SECRETS["TOOLWAY_ADMIN_TOKEN"], "acme"
        )
        assert "42" in tenant.calculate("multiply", 6, 7)

        for node, service in nodes.items():
            node.terminate()
            assert node.succeeds_within(int(re.fullmatch(r"(\d+)s", service["stop_grace_period"])[1]))
