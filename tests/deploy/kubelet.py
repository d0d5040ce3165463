"""Starts what a pod template says, as a kubelet would."""

import re

import image
from chart import pod_spec
from containers import Container
from support import fetch, until


class Pod(Container):
    def __init__(self, workload, objects, secrets, family, folder):
        super().__init__(workload["metadata"]["name"], folder)
        self.spec = pod_spec(workload)
        (self.container,) = self.spec["containers"]
        self.ip = self.ipv6 if family == "IPv6" else self.ipv4
        fields = {
            "status.podIP": self.ip,
            "metadata.name": self.name,
            "metadata.namespace": workload["metadata"]["namespace"],
        }
        self.env = environment(self.container["env"], fields, secrets)
        command = self.container.get("command", image.entrypoint()) + self.container["args"]
        self.start(command, self.env, self.spec["securityContext"]["runAsUser"], *self.mounts(objects))

    def mounts(self, objects):
        volumes, files, scratch = {it["name"]: it for it in self.spec.get("volumes", [])}, {}, []
        for mount in self.container.get("volumeMounts", []):
            volume = volumes[mount["name"]]
            if "emptyDir" in volume:
                scratch.append(mount["mountPath"])
                continue
            folder = files[mount["mountPath"]] = self.folder / volume["name"]
            folder.mkdir()
            for name, text in objects["ConfigMap/" + volume["configMap"]["name"]]["data"].items():
                (folder / name).write_text(text)
        return files, scratch

    def address(self, port_name):
        (port,) = (it["containerPort"] for it in self.container["ports"] if it["name"] == port_name)
        return f"[{self.ip}]:{port}" if ":" in self.ip else f"{self.ip}:{port}"

    def get(self, port_name, path):
        return fetch(f"http://{self.address(port_name)}{path}")

    def metrics(self):
        return set(self.get("internal", "/metrics")[1].splitlines())

    def probe(self, kind):
        request = self.container[f"{kind}Probe"]["httpGet"]
        return self.get(request["port"], request["path"])[0]

    def wait_until_ready(self):
        for kind in ("startup", "readiness", "liveness"):
            until(lambda kind=kind: not self.is_running() or self.probe(kind) == 200)
        assert self.is_running()


def environment(entries, fields, secrets):
    env = {}
    for entry in entries:
        name, source = entry["name"], entry.get("valueFrom", {})
        assert name not in env
        if "fieldRef" in source:
            env[name] = fields[source["fieldRef"]["fieldPath"]]
        elif reference := source.get("secretKeyRef"):
            secret = secrets[reference["name"]]
            if reference["key"] in secret or not reference.get("optional"):
                env[name] = secret[reference["key"]]
        else:
            env[name] = re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), entry["value"])
    return env
