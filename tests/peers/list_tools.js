// Lists an endpoint's tools with the official TypeScript client, which throws if it finds one of them malformed.
// Usage: node list_tools.js URL TOKEN FILE, where FILE has the names that are expected, as JSON.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { Client } from "sdk-1.32/client/index.js";
import { StreamableHTTPClientTransport } from "sdk-1.32/client/streamableHttp.js";

const [url, token, file] = process.argv.slice(2);
const client = new Client({ name: "official", version: "1.32" });
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

const names = [];
let cursor;
do {
  const page = await client.listTools({ cursor });
  names.push(...page.tools.map(({ name }) => name));
  cursor = page.nextCursor;
} while (cursor);
assert.deepEqual(names.sort(), JSON.parse(readFileSync(file, "utf8")).sort());
await client.close();
console.log("checked");
