// Signs in to an MCP endpoint as an IDE does, with the official TypeScript client. Usage: node sign_in.js URL
// It prints the page to open, reads the query that the browser came back with, and prints the tools.
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";

const redirectUrl = "http://localhost/connected";
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
  redirectToAuthorization: (page) => console.log(page.href),
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => kept[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => void (kept[name] = value);
}

const transport = () => new StreamableHTTPClientTransport(new URL(process.argv[2]), { authProvider });
const [client, first] = [new Client({ name: "ide", version: "1" }), transport()];
await client.connect(first).catch((error) => {
  if (!(error instanceof UnauthorizedError)) throw error;
});
for await (const query of createInterface({ input: process.stdin })) await first.finishAuth(new URLSearchParams(query));
await client.connect(transport());
console.log((await client.listTools()).tools.map(({ name }) => name).join(" "));
await client.close();
