"""The chart's pods, started in Helm's order on a new database."""

import base64
import contextlib
import secrets

import stores
from chart import render
from kubelet import Pod
from support import Tenant


class Release(contextlib.ExitStack):
    def start(self, variant, folder, family, changes=None, more_secrets=None):
        self.objects = render(variant, changes)
        self.admin_token = secrets.token_hex(24)
        secret = {
            "DATABASE_URL": "postgres://toolway:password@postgres/toolway",
            "TOOLWAY_ADMIN_TOKEN": self.admin_token,
            "TOOLWAY_MASTER_KEY": base64.b64encode(secrets.token_bytes(32)).decode(),
            **(more_secrets or {}),
        }

        def pod(name):
            return self.enter_context(Pod(self.objects[name], self.objects, {"toolway": secret}, family, folder))

        self.enter_context(stores.postgres("toolway", "password"))
        self.migration = pod("Job/toolway-migrate")
        assert self.migration.succeeds_within(60)
        self.api, self.worker = pod("Deployment/toolway-api"), pod("Deployment/toolway-worker")
        self.worker.wait_until_ready()
        self.api.wait_until_ready()

    def tenant(self, name):
        (port,) = self.objects["Service/toolway"]["spec"]["ports"]
        return Tenant("http://" + self.api.address(port["targetPort"]), self.admin_token, name)
