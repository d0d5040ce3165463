"""A server on FastMCP whose tools try what a sandbox may forbid. Each answers "done" or the error's code."""

import asyncio
import errno
import json
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from fastmcp import FastMCP


def spin(_):
    while True:
        pass


async def get(url: str) -> str:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(f"GET {address.path} HTTP/1.0\r\n\r\n".encode())
    return (await reader.read()).decode().rpartition("\n")[2]


def fetch(url: str) -> str:
    with ThreadPoolExecutor() as threads:
        return threads.submit(asyncio.run, get(url)).result()


ATTEMPTS = {
    "read": lambda path: Path(path).read_bytes(),
    "write": lambda path: Path(path).write_text("x"),
    "tcp": lambda port: socket.socket().connect(("127.0.0.1", int(port))),
    "udp": lambda _: socket.socket(type=socket.SOCK_DGRAM).bind(("127.0.0.1", 0)),
    "unix": lambda path: socket.socket(socket.AF_UNIX).connect(path),
    "fetch": fetch,
    "signal": lambda pid: os.kill(int(pid), 0),
    "limits": lambda pid: resource.prlimit(int(pid), resource.RLIMIT_NOFILE),
    "allocate": lambda mib: bytearray(int(mib) << 20),
    "fill": lambda mib: Path("big").write_bytes(bytes(int(mib) << 20)),
    "open": lambda count: [open(os.devnull) for _ in range(int(count))],  # noqa: SIM115
    "spin": spin,
    "describe": lambda _: json.dumps({"pid": os.getpid(), "env": dict(os.environ)}),
}
server = FastMCP("confined")


def offer(name, attempt):
    @server.tool(name=name)
    def tool(target: str) -> str:
        try:
            outcome = attempt(target)
        except OSError as error:
            return errno.errorcode[error.errno]
        except MemoryError:
            return "ENOMEM"
        return outcome if isinstance(outcome, str) else "done"


for name, attempt in ATTEMPTS.items():
    offer(name, attempt)
server.run(show_banner=False)
