"""A stand-in for a container engine: a read-only root, and a user, processes and a network of its own."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

from support import run, running

BRIDGE = "br0"
# The tests' own end of the bridge, where Postgres and the like listen.
HOST = "10.99.0.1"
HOST_NAMES = "postgres redis vendor"
NUMBERS = itertools.count(2)


def make_network():
    interfaces = [it["ifname"] for it in json.loads(run("ip", "-json", "link", "show", "up")) if it]
    assert interfaces == ["lo"], "run tests/deploy.sh, which gives these tests a network of their own"
    run("ip", "link", "add", "name", BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "-batch", "-", input=addressing(BRIDGE, 1))


def addressing(device, number):
    return (
        f"address add 10.99.0.{number}/24 dev {device}\n"
        f"address add fd99::{number}/64 dev {device} nodad\n"
        f"link set {device} up\n"
    )


class Container(contextlib.ExitStack):
    def __init__(self, name, folder):
        super().__init__()
        self.number = next(NUMBERS)
        self.name, self.ipv4, self.ipv6 = name, f"10.99.0.{self.number}", f"fd99::{self.number}"
        self.folder = folder / name
        self.folder.mkdir()

    def start(self, command, env, user, files, scratch):
        """`files` maps paths inside to this machine's, and only the folders in `scratch` can be written."""
        hosts = self.folder / "hosts"
        hosts.write_text(f"127.0.0.1 localhost\n{HOST} {HOST_NAMES}\n{self.ipv4} {self.name}\n")
        programs = {"/opt/bin/toolway": os.environ["TOOLWAY_BIN"], "/opt/bin/tini": shutil.which("tini")}
        options = ["--unshare-all", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--clearenv"]
        options += ["--uid", user, "--gid", user, "--hostname", self.name, "--proc", "/proc", "--dev", "/dev"]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/ssl/certs"):
            options += ["--ro-bind-try", path, path]
        for inside, outside in {"/etc/hosts": hosts, **programs, **files}.items():
            options += ["--ro-bind", outside, inside]
        for path in scratch:
            options += ["--tmpfs", path]
        for name, value in {"PATH": "/opt/bin:/usr/bin:/bin", **env}.items():
            options += ["--setenv", name, value]

        # bwrap tells the process's id through one pipe, and holds it back until the other closes.
        (info, tell), (wait, go) = os.pipe(), os.pipe()
        options += ["--remount-ro", "/", "--chdir", "/", "--info-fd", tell, "--block-fd", wait]
        # It refuses to start with the capabilities that `unshare --keep-caps` leaves.
        bwrap = ["setpriv", "--ambient-caps=-all", "bwrap", *map(str, options), "--", *command]
        self.process = self.enter_context(running(*bwrap, pass_fds=(tell, wait)))
        os.close(tell)
        os.close(wait)
        with open(info) as told, open(go, "w"):
            self.pid = json.load(told)["child-pid"]
            link = f"veth{self.number}"
            run(
                "ip",
                "link",
                "add",
                link,
                "up",
                "master",
                BRIDGE,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                str(self.pid),
            )
            self.run_on_its_network("ip", "-batch", "-", input=addressing("eth0", self.number))
        return self

    def run_on_its_network(self, *command, **options):
        return run("nsenter", "--net", "--target", str(self.pid), *command, **options)

    def is_running(self):
        return self.process.poll() is None

    def terminate(self):
        assert self.is_running()
        os.kill(self.pid, signal.SIGTERM)

    def succeeds_within(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds) == 0
        return False
