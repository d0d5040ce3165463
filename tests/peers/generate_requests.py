"""Tries every operation with valid and invalid requests. TOOLWAY_EFFORT multiplies their number."""

import collections
import json
import os
import sys
import zlib

import hypothesis
import requests
import schemathesis
from schemathesis.specs.openapi import checks

gateway, token, mock, existing = sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
session, statuses, failures = requests.Session(), collections.Counter(), []


def harmless(value, key=""):
    """Whatever could be taken for a URL becomes the mock's, so the gateway dials nothing else."""
    if isinstance(value, dict):
        return {name: harmless(member, name) for name, member in value.items()}
    if isinstance(value, list):
        return [harmless(item, key) for item in value]
    if isinstance(value, str) and (key.lower().endswith("url") or "http" in "".join(value.lower().split())):
        return mock
    return value


def attempt(case):
    case.body = harmless(case.body)
    if "/providers/" in case.path and isinstance(case.body, dict) and not case.body.get("base_url"):
        case.body["base_url"] = mock
    # Most requests go to something that exists, so that they get past the look-up.
    if case.method != "DELETE" and zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4:
        parts = zip(case.path.split("/"), existing[case.path].split("/"))
        case.path_parameters = {part[1:-1]: value for part, value in parts if part.startswith("{")}
    if case.query and case.query.get("wait"):
        case.query["wait"] = 0
    response = case.call(session=session, headers={"Authorization": f"Bearer {token}", "Toolway-Tenant": "acme"})
    statuses[response.status_code] += 1
    assert response.status_code != 500, response.text
    case.validate_response(response, checks=CHECKS)


settings = hypothesis.settings(
    max_examples=8 * int(os.environ.get("TOOLWAY_EFFORT", "1")),
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
    database=None,
    deadline=None,
)
description = session.get(f"{gateway}/openapi.json").json()
# The description gives an event's `data` as its parsed value, and Schemathesis wants it as the text that holds that.
for schema in description["components"]["schemas"].values():
    if {"event", "data"} == set(schema.get("properties", ())):
        text = {"type": "string", "contentMediaType": "application/json", "contentSchema": schema["properties"]["data"]}
        schema["properties"]["data"] = text
loaded = schemathesis.openapi.from_dict(description)
loaded.config.update(base_url=gateway)
operations = [result.ok() for result in loaded.get_all_operations()]
# The stream of events never ends. What deletes or replaces comes last.
operations = [operation for operation in operations if operation.path != "/v1/events"]
operations.sort(key=lambda it: (["get", "post", "patch", "put", "delete"].index(it.method), "/tenants" in it.path))
for operation in operations:
    for mode in schemathesis.GenerationMode:
        test = hypothesis.given(case=operation.as_strategy(generation_mode=mode))(lambda case: attempt(case))
        try:
            hypothesis.seed(int(os.environ.get("TOOLWAY_SEED", "1")))(settings(test))()
        except (hypothesis.errors.Unsatisfiable, schemathesis.core.control.SkipTest):
            assert mode == schemathesis.GenerationMode.NEGATIVE, operation.label
        except (Exception, schemathesis.core.failures.FailureGroup) as failure:  # noqa: BLE001
            failures.append(f"{operation.label}: {failure} {getattr(failure, 'exceptions', '')}")

print(len(operations), "operations:", sorted(statuses.items()), *failures, sep="\n", file=sys.stderr)
assert not failures and statuses[200] > len(operations) and statuses[400] > len(operations)
print("checked")
