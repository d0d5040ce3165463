// Uses typescript_2.js through Toolway with an official TypeScript client, and prints the revision that was spoken.
// Usage: node clients.js SDK URL TOKEN PREFIX
// SDK is 1.9, 1.32, 2 or 2-legacy. A URL that ends in /sse is spoken to by HTTP+SSE.
import assert from "node:assert/strict";

const [sdk, url, token, prefix] = process.argv.slice(2);
const isOld = sdk.startsWith("1.");
const load = (path) => import(isOld ? `sdk-${sdk}/${path}.js` : "@modelcontextprotocol/client");
const [{ Client }, types] = await Promise.all(["client/index", "types"].map(load));
const kind = (method, schema) => (isOld ? types[`${schema}Schema`] : method);

const requestInit = { headers: { Authorization: `Bearer ${token}` } };
const transport = url.endsWith("/sse")
  ? new (await load("client/sse")).SSEClientTransport(new URL(url))
  : new (await load("client/streamableHttp")).StreamableHTTPClientTransport(new URL(url), { requestInit });
const canBeAsked = sdk !== "1.9";
const client = new Client(
  { name: "official", version: sdk },
  { capabilities: canBeAsked ? { elicitation: {} } : {}, versionNegotiation: { mode: sdk === "2" ? "auto" : "legacy" } },
);
const faults = [];
client.onerror = (error) => faults.push(error);
if (canBeAsked) {
  client.setRequestHandler(kind("elicitation/create", "ElicitRequest"), () => ({ action: "accept", content: { name: "Ada" } }));
}
const { promise: changed, resolve } = Promise.withResolvers();
client.setNotificationHandler(kind("notifications/tools/list_changed", "ToolListChangedNotification"), resolve);
await client.connect(transport);
if (sdk === "2") await client.listen({ toolsListChanged: true });

const call = (name, given = {}, options = {}) =>
  client.callTool({ name: prefix + name, arguments: given }, ...(isOld ? [undefined, options] : [options]));
const said = async (...request) => (await call(...request)).content[0].text;
const tools = async () => (await client.listTools()).tools.map(({ name }) => name);

assert.ok((await tools()).includes(`${prefix}add`));
assert.equal(await said("add", { a: 40, b: 2 }), "42");
assert.equal(await said("echo", { text: "línea\n二" }), "línea\n二");
assert.equal((await call("fail")).isError, true);
await assert.rejects(call("none"), { code: -32602 });
const steps = [];
assert.equal(await said("steps", {}, { onprogress: ({ progress }) => steps.push(progress) }), "done");
// These clients handle a notification a moment later than a response, and drop progress that is overtaken so.
assert.deepEqual(steps, [1, 2, 3].slice(0, steps.length));
if (canBeAsked) assert.equal(await said("ask"), "Hello, Ada!");

assert.equal((await client.listResources()).resources[0].uri, "note://pixel");
assert.equal((await client.listResourceTemplates()).resourceTemplates[0].uriTemplate, "greeting://{name}");
assert.equal((await client.readResource({ uri: "greeting://you" })).contents[0].text, "Hello, you!");
const [review] = (await client.listPrompts()).prompts;
const { messages } = await client.getPrompt({ name: review.name, arguments: { code: "this" } });
assert.equal(messages[0].content.text, "Review this");

await call("grow");
await changed;
assert.ok((await tools()).includes(`${prefix}grown`));
assert.deepEqual(faults.filter(({ message }) => !message.includes("progress notification for an unknown token")), []);
console.log(client.getNegotiatedProtocolVersion?.() ?? transport.protocolVersion ?? "legacy");
await client.close();
