"""Lists all that an endpoint has with the official Python client, calls each tool, and prints the lists' lengths.

Usage: use_everything.py SDK URL TOKEN
SDK is 1, 2 or 2-legacy, and must be the one that is installed.
"""

import asyncio
import sys
from contextlib import AsyncExitStack

import mcp
from mcp.client.streamable_http import streamable_http_client

sdk, url, token, *_ = sys.argv[1:]


async def connect(stack):
    http = __import__("httpx" if sdk == "1" else "httpx2").AsyncClient(headers={"Authorization": f"Bearer {token}"})
    transport = streamable_http_client(url, http_client=http)
    if sdk != "1":
        return await stack.enter_async_context(mcp.Client(transport, mode="auto" if sdk == "2" else "legacy"))
    reader, writer, *_ = await stack.enter_async_context(transport)
    client = await stack.enter_async_context(mcp.ClientSession(reader, writer))
    await client.initialize()
    return client


async def main():
    async with AsyncExitStack() as stack:
        client = await connect(stack)
        tools = (await client.list_tools()).tools
        resources = (await client.list_resources()).resources
        templates = (await client.list_resource_templates()).model_dump(by_alias=True)["resourceTemplates"]
        prompts = (await client.list_prompts()).prompts
        for tool in tools:
            await client.call_tool(tool.name, {})
        await client.read_resource(resources[0].uri)
        await client.get_prompt(prompts[0].name)
    print(*map(len, [tools, resources, templates, prompts]))


asyncio.run(main())
