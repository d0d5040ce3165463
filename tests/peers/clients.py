"""Uses typescript_2.js through Toolway with the official Python client, and prints the revision that was spoken.

Usage: clients.py SDK URL TOKEN PREFIX
SDK is 1, 2 or 2-legacy, and must be the one that is installed. A URL that ends in /sse is spoken to by HTTP+SSE.
"""

import asyncio
import sys
from contextlib import AsyncExitStack

import mcp
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

sdk, url, token, prefix = sys.argv[1:]
changed = asyncio.Event()


async def answer(_context, _question):
    return mcp.types.ElicitResult(action="accept", content={"name": "Ada"})


async def hear(message):
    assert not isinstance(message, Exception), message
    if getattr(message, "root", message).method == "notifications/tools/list_changed":
        changed.set()


async def connect(stack):
    http = __import__("httpx" if sdk == "1" else "httpx2").AsyncClient(headers={"Authorization": f"Bearer {token}"})
    transport = sse_client(url) if url.endswith("/sse") else streamable_http_client(url, http_client=http)
    callbacks = {"elicitation_callback": answer, "message_handler": hear}
    if sdk == "1":
        reader, writer, *_ = await stack.enter_async_context(transport)
        client = await stack.enter_async_context(mcp.ClientSession(reader, writer, **callbacks))
        return client, (await client.initialize()).protocolVersion
    client = await stack.enter_async_context(
        mcp.Client(transport, mode="auto" if sdk == "2" else "legacy", **callbacks)
    )
    return client, client.protocol_version


async def main():
    async with AsyncExitStack() as stack:
        client, revision = await connect(stack)
        changes = await stack.enter_async_context(client.listen(tools_list_changed=True)) if sdk == "2" else None

        async def said(name, arguments=None, **options):
            return (await client.call_tool(prefix + name, arguments, **options)).content[0].text

        async def tools():
            return [tool.name for tool in (await client.list_tools()).tools]

        steps = []

        async def step(progress, *_):
            steps.append(progress)

        assert f"{prefix}add" in await tools()
        assert await said("add", {"a": 40, "b": 2}) == "42"
        assert await said("echo", {"text": "línea\n二"}) == "línea\n二"
        assert (await client.call_tool(f"{prefix}fail")).model_dump(by_alias=True)["isError"]
        [refusal] = await asyncio.gather(said("none"), return_exceptions=True)
        assert refusal.error.code == -32602, refusal
        assert (await said("steps", progress_callback=step), steps) == ("done", [1, 2, 3])
        assert await said("ask") == "Hello, Ada!"

        assert str((await client.list_resources()).resources[0].uri) == "note://pixel"
        assert (await client.read_resource("greeting://you")).contents[0].text == "Hello, you!"
        [review] = (await client.list_prompts()).prompts
        assert (await client.get_prompt(review.name, {"code": "this"})).messages[0].content.text == "Review this"

        await said("grow")
        await (anext(changes) if changes else changed.wait())
        assert f"{prefix}grown" in await tools()
    print(revision)


asyncio.run(main())
