// Finds a tool at an endpoint with `?tools=search` and calls it, with the official TypeScript client.
// Usage: node search_tools.js URL TOKEN QUERY NAME ARGUMENTS EXPECTED, where the result's text has to contain EXPECTED.
import assert from "node:assert/strict";

import { Client } from "sdk-1.32/client/index.js";
import { StreamableHTTPClientTransport } from "sdk-1.32/client/streamableHttp.js";

const [url, token, query, name, json, expected] = process.argv.slice(2);
const client = new Client({ name: "official", version: "1.32" });
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

assert.equal((await client.listTools()).tools.length, 2);
const found = await client.callTool({ name: "search_tools", arguments: { query } });
const names = found.structuredContent.tools.map((tool) => tool.name);
assert.ok(names.slice(0, 5).includes(name), names.join());
const result = await client.callTool({ name: "call_tool", arguments: { name, arguments: JSON.parse(json) } });
assert.ok(!result.isError && result.content[0].text.includes(expected), JSON.stringify([name, result]));
await client.close();
console.log("checked");
