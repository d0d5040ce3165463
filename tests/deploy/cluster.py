"""A real Kubernetes control plane on loopback. It has no machines, so its pods stay pending."""

import contextlib
import json
import secrets

import yaml
from support import run, running, until

URL = "https://127.0.0.1:6443"
# Only the kind is declared, so a PodMonitor's fields are not checked.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class Cluster(contextlib.ExitStack):
    def start(self, folder):
        self.folder, self.config, self.token = folder, folder / "kubeconfig", secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        server = {"server": URL, "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(yaml.safe_dump(config))
        self.config.chmod(0o600)

        self.launch("etcd --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379")
        self.launch(
            """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.98.0.0/24
            --allow-privileged --cert-dir=. --token-auth-file=tokens.csv --service-account-issuer=https://127.0.0.1:6443
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
        )
        until(lambda: self.kubectl("get", "--raw=/readyz"), 120)
        self.launch(
            """kube-controller-manager --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false
            --controllers=deployment,replicaset,job,serviceaccount"""
        )
        self.kubectl("create", "--filename=-", input=POD_MONITORS)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def launch(self, command):
        self.enter_context(running(*command.split(), cwd=self.folder))

    def kubectl(self, *arguments, **options):
        own = ["--kubeconfig", self.config, "--cache-dir", self.folder / "cache", "--warnings-as-errors"]
        return run("kubectl", *own, *arguments, **options)

    def restricted_namespace(self, name):
        # `enforce` refuses only pods. `warn` also speaks up about the templates of Deployments and Jobs.
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}])
        return name

    def create(self, objects):
        return self.kubectl("create", "--validate=strict", "--filename=-", input=yaml.safe_dump_all(objects))

    def list(self, namespace, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, "--namespace", namespace, "--output=json", *arguments))["items"]

    def helm(self, *arguments):
        return run("env", f"KUBECACHEDIR={self.folder}/cache", "helm", "--kubeconfig", self.config, *arguments)
