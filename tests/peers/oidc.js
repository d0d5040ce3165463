// The real oidc-provider at /oidc, and an MCP server at /mcp that takes only its access tokens.
// Usage: node oidc.js PORT [RESOURCE], where RESOURCE is another server that it gives tokens for.
// Access tokens last 3 seconds, and a refresh token that is used twice revokes its grant.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { McpServer, createMcpHandler } from "@modelcontextprotocol/server";
import { jwtVerify } from "jose";
import Provider, { errors } from "oidc-provider";
import { serve } from "./serve.js";

const port = Number(process.argv[2]);
const [issuer, resource, described] = ["oidc", "mcp", "about"].map((path) => `http://127.0.0.1:${port}/${path}`);
const { privateKey, publicKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  scopes: ["offline_access", "identity"],
  rotateRefreshToken: true,
  features: {
    registration: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo(_, asked) {
        if (![resource, process.argv[3]].includes(asked)) throw new errors.InvalidTarget();
        return { scope: "identity", accessTokenTTL: 3, accessTokenFormat: "jwt" };
      },
    },
  },
});
const authorizationServer = provider.callback();

function makeServer({ authInfo }) {
  const server = new McpServer({ name: "protected", version: "1" });
  server.registerTool("whoami", {}, () => ({ content: [{ type: "text", text: authInfo.sub }], structuredContent: authInfo }));
  return server;
}
const handler = createMcpHandler(makeServer);

createServer(async (request, response) => {
  if (request.url.startsWith("/oidc/")) {
    [request.originalUrl, request.url] = [request.url, request.url.slice("/oidc".length)];
    return authorizationServer(request, response);
  }
  if (request.url === "/about") {
    return response.end(JSON.stringify({ resource, authorization_servers: [issuer], scopes_supported: ["identity"] }));
  }
  if (request.url !== "/mcp") return response.writeHead(404).end();
  const token = request.headers.authorization?.replace("Bearer ", "");
  const verified = await jwtVerify(token, publicKey, { issuer, audience: resource }).catch(() => undefined);
  if (!verified) return response.writeHead(401, { "WWW-Authenticate": `Bearer resource_metadata="${described}"` }).end();
  // The gateway would mask the token in a result, so the test gets it backwards.
  return serve(handler, request, response, { authInfo: { ...verified.payload, token: [...token].reverse().join("") } });
}).listen(port, "127.0.0.1");
