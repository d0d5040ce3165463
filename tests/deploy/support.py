"""Running programs, waiting, and HTTP."""

import contextlib
import json
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
# The environment may name a proxy.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failed(Exception):
    """A program's exit with an error, and what it said."""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


@contextlib.contextmanager
def running(*command, stop=subprocess.Popen.kill, **options):
    """Its output goes to pytest, which shows it when a test fails."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            stop(process)


def until(attempt, seconds=60):
    """The first true result. A failure counts as a false one until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := attempt():
                return result
        except (Failed, OSError):
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() <= deadline + 1, f"not within {seconds} s"
        time.sleep(0.2)


def fetch(url, method="GET", body=None, headers=None):
    """The status and the text."""
    data = None if body is None else json.dumps(body).encode()
    try:
        response = OPENER.open(urllib.request.Request(url, data, headers or {}, method=method), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


class Tenant:
    """A new tenant with the demo server, as its backend sees it."""

    def __init__(self, url, admin_token, name):
        self.url, self.headers = url, {"Authorization": f"Bearer {admin_token}"}
        self.ok("PUT", f"/tenants/{name}", {})
        self.headers["Toolway-Tenant"] = name
        self.headers = {"Authorization": "Bearer " + self.ok("POST", "/keys", {})["secret"]}
        self.ok("PUT", "/servers/demo", {"builtin": "demo"})

    def ok(self, method, path, body=None):
        status, text = fetch(f"{self.url}/v1{path}", method, body, self.headers)
        assert status in (200, 201), text
        return json.loads(text)

    def calculate(self, operation, x, y):
        result = self.ok("POST", "/servers/demo/tools/calculate", {"operation": operation, "x": x, "y": y})
        return result["content"][0]["text"]
