"""The Helm chart's objects."""

from pathlib import Path

import yaml
from support import DEPLOY, run

CHART = DEPLOY / "helm/toolway"
VARIANTS = ["least", "everything"]


def values(variant):
    return Path(__file__).parent / f"values/{variant}.yaml"


def render(variant="least", changes=None, release="toolway", namespace="default"):
    """The objects, hooks included, by "Kind/name"."""
    arguments = ["--namespace", namespace, "--values", values(variant), "--values", "-"]
    text = run("helm", "template", release, CHART, *arguments, input=yaml.safe_dump(changes or {}))
    return {f"{it['kind']}/{it['metadata']['name']}": it for it in yaml.safe_load_all(text) if it}


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]
