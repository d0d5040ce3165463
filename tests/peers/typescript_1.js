// Servers on TypeScript SDK 1.9.0, which speaks 2024-11-05. Usage: node typescript_1.js KIND [PORT]
// With a port it serves HTTP+SSE at /sse, and otherwise stdio.
import { createServer } from "node:http";
import { Server } from "sdk-1.9/server/index.js";
import { SSEServerTransport } from "sdk-1.9/server/sse.js";
import { StdioServerTransport } from "sdk-1.9/server/stdio.js";
import * as types from "sdk-1.9/types.js";

const said = (text) => ({ content: [{ type: "text", text: String(text) }] });
const number = { type: "number" };

function serverWith(capabilities, handlers) {
  const server = new Server({ name: "typescript-1", version: "1" }, { capabilities });
  for (const [request, handler] of Object.entries(handlers)) {
    server.setRequestHandler(types[`${request}RequestSchema`], ({ params }) => handler(params, server));
  }
  return server;
}

async function callShared({ name, arguments: given, _meta }, server) {
  if (name === "add") return said(given.a + given.b);
  if (name === "echo") return said(given.text);
  if (name === "fail") return { ...said("it failed"), isError: true };
  for (const progress of [1, 2, 3]) {
    const params = { progressToken: _meta.progressToken, progress, total: 3 };
    await server.notification({ method: "notifications/progress", params });
  }
  return said("done");
}

function readShared({ uri }) {
  if (uri === "note://pixel") return { contents: [{ uri, mimeType: "image/png", blob: "AAH+/w==" }] };
  if (uri.startsWith("greeting://")) return { contents: [{ uri, text: `Hello, ${new URL(uri).host}!` }] };
  throw new types.McpError(-32002, "no such resource");
}

const kinds = {
  // What every SDK's server offers.
  shared: () =>
    serverWith(
      { tools: {}, resources: {}, prompts: {} },
      {
        ListTools: () => ({
          tools: [
            { name: "add", inputSchema: { type: "object", properties: { a: number, b: number } } },
            ...["echo", "fail", "steps"].map((name) => ({ name, inputSchema: { type: "object" } })),
          ],
        }),
        CallTool: callShared,
        ListResources: () => ({ resources: [{ uri: "note://pixel", name: "pixel" }] }),
        ListResourceTemplates: () => ({ resourceTemplates: [{ uriTemplate: "greeting://{name}", name: "greeting" }] }),
        ReadResource: readShared,
        ListPrompts: () => ({ prompts: [{ name: "review", arguments: [{ name: "code" }] }] }),
        GetPrompt: ({ name, arguments: given }) => {
          if (name !== "review") throw new types.McpError(types.ErrorCode.InvalidParams, "no such prompt");
          return { messages: [{ role: "user", content: { type: "text", text: `Review ${given.code}` } }] };
        },
      },
    ),

  // A first attempt at a server: its schema misspells an operation that its code spells correctly.
  calculator: () =>
    serverWith(
      { tools: {} },
      {
        ListTools: () => {
          const properties = { operation: { enum: ["add", "devide"] }, x: number, y: number };
          return { tools: [{ name: "calculate", inputSchema: { type: "object", properties } }] };
        },
        CallTool: ({ arguments: { operation, x, y } }) => said({ add: x + y, divide: x / y }[operation].toFixed(2)),
      },
    ),

  // One resource and nothing else. It reports a missing one as an internal error.
  resources: () =>
    serverWith(
      { resources: {} },
      {
        ListResources: () => ({ resources: [{ uri: "pupil://card", name: "card" }] }),
        ReadResource: ({ uri }) => {
          if (uri !== "pupil://card") throw new Error("there is no such card");
          return { contents: [{ uri, text: "Number 7" }] };
        },
      },
    ),
};

const [kind, port] = process.argv.slice(2);
if (port === undefined) {
  await kinds[kind]().connect(new StdioServerTransport());
} else {
  const sessions = new Map();
  createServer(async (request, response) => {
    const url = new URL(request.url, "http://localhost");
    const session = sessions.get(url.searchParams.get("sessionId"));
    if (request.method === "GET" && url.pathname === "/sse") {
      const transport = new SSEServerTransport("/message", response);
      sessions.set(transport.sessionId, transport);
      await kinds[kind]().connect(transport);
    } else if (session) {
      await session.handlePostMessage(request, response);
    } else {
      response.writeHead(404).end();
    }
  }).listen(Number(port), "127.0.0.1");
}
