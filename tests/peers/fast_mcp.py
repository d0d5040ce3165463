"""A server on FastMCP, which speaks both eras.

Usage: fast_mcp.py [http|sse PORT]. Without arguments it serves stdio.
"""

import sys

from fastmcp import Context, FastMCP

server = FastMCP("fastmcp")


@server.tool
def add(a: float, b: float) -> float:
    return a + b


@server.tool
def echo(text: str) -> str:
    return text


@server.tool
def fail() -> str:
    raise ValueError("it failed")


@server.tool
async def steps(context: Context) -> str:
    for step in (1, 2, 3):
        await context.report_progress(step, 3)
    return "done"


@server.resource("note://pixel", mime_type="image/png")
def pixel() -> bytes:
    return bytes([0, 1, 254, 255])


@server.resource("greeting://{name}")
def greeting(name: str) -> str:
    return f"Hello, {name}!"


@server.prompt
def review(code: str) -> str:
    return f"Review {code}"


if len(sys.argv) == 1:
    server.run(show_banner=False)
else:
    transport, port = sys.argv[1:]
    server.run(transport, show_banner=False, host="127.0.0.1", port=int(port), log_level="error")
