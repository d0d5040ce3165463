"""The Dockerfile's stages."""

import json
import re

from support import DEPLOY


def stages():
    """Each stage's instructions as (keyword, rest), with those that it inherits first."""
    found = {}
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    for keyword, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if keyword == "FROM":
            parent, _, name = rest.split()
            stage = found[name] = list(found.get(parent, []))
        else:
            stage.append((keyword, rest))
    return found


def entrypoint():
    return json.loads(dict(stages()["minimal"])["ENTRYPOINT"])


def user():
    return int(dict(stages()["minimal"])["USER"].split(":")[0])
