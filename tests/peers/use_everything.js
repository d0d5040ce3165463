// Lists all that an endpoint has with an official TypeScript client, calls each tool, and prints the lists' lengths.
// Usage: node use_everything.js SDK URL TOKEN
// SDK is 1.32, 2 or 2-legacy.
const [sdk, url, token] = process.argv.slice(2);
const load = (path) => import(sdk === "1.32" ? `sdk-1.32/${path}.js` : "@modelcontextprotocol/client");
const [{ Client }, { StreamableHTTPClientTransport }] = await Promise.all(["client/index", "client/streamableHttp"].map(load));

const client = new Client({ name: "official", version: sdk }, { versionNegotiation: { mode: sdk === "2" ? "auto" : "legacy" } });
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

const { tools } = await client.listTools();
const { resources } = await client.listResources();
const { resourceTemplates } = await client.listResourceTemplates();
const { prompts } = await client.listPrompts();
for (const { name } of tools) await client.callTool({ name, arguments: {} });
await client.readResource({ uri: resources[0].uri });
await client.getPrompt({ name: prompts[0].name });
console.log([tools, resources, resourceTemplates, prompts].map(({ length }) => length).join(" "));
await client.close();
