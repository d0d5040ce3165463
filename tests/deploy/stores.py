"""Real Postgres and Redis, at the tests' end of the containers' network."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

from containers import HOST
from support import run, running, until

NOBODY = 65534


def postgres_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    assert initdb, "these tests need Postgres's programs"
    return Path(os.environ.get("TOOLWAY_POSTGRES_BIN") or Path(initdb).resolve().parent)


@contextlib.contextmanager
def postgres(user, password):
    """As the official image makes it: one superuser, with a database of the same name."""
    programs = postgres_programs()
    # Postgres refuses to run as root, and nobody else may enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
            options["user"] = NOBODY
        Path(folder, "password").write_text(password)
        settings = ["--no-sync", "--encoding=UTF8", "--auth-local=trust", "--auth-host=scram-sha-256"]
        run(programs / "initdb", "data", f"--username={user}", "--pwfile=password", *settings, **options)
        with open(f"{folder}/data/pg_hba.conf", "a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        server = [programs / "postgres", "-D", "data", "-F", "-h", HOST, "-k", folder]
        with running(*server, stop=lambda it: it.send_signal(signal.SIGQUIT), **options):
            until(lambda: run(programs / "createdb", "--echo", "--host", folder, "--username", user, user))
            yield


@contextlib.contextmanager
def redis(command, folder):
    with running(*command, "--bind", HOST, "127.0.0.1", cwd=folder):
        until(lambda: run("redis-cli", "ping"))
        yield
