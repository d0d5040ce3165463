// A server on TypeScript SDK 2, which speaks both eras. Usage: node typescript_2.js [PORT]
// With a port it serves Streamable HTTP, and otherwise stdio.
import { createServer } from "node:http";
import { McpServer, ResourceTemplate, acceptedContent, createMcpHandler, inputRequired } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";
import { serve } from "./serve.js";

const said = (text) => ({ content: [{ type: "text", text: String(text) }] });

function makeServer() {
  const server = new McpServer({ name: "typescript-2", version: "1" });
  server.registerTool("add", { inputSchema: z.object({ a: z.number(), b: z.number() }) }, ({ a, b }) => said(a + b));
  server.registerTool("echo", { inputSchema: z.object({ text: z.string() }) }, ({ text }) => said(text));
  server.registerTool("fail", {}, () => {
    throw new Error("it failed");
  });
  server.registerTool("steps", {}, async ({ mcpReq }) => {
    for (const progress of [1, 2, 3]) {
      const params = { progressToken: mcpReq._meta.progressToken, progress, total: 3 };
      await mcpReq.notify({ method: "notifications/progress", params });
    }
    return said("done");
  });
  server.registerTool("ask", {}, ({ mcpReq }) => {
    const form = z.object({ name: z.string() });
    const answer = acceptedContent(mcpReq.inputResponses, "who", form);
    const who = inputRequired.elicit({ message: "Who is there?", requestedSchema: form });
    return answer ? said(`Hello, ${answer.name}!`) : inputRequired({ inputRequests: { who } });
  });
  server.registerTool("grow", {}, () => {
    server.registerTool("grown", {}, () => said("here"));
    return said("grown");
  });
  server.registerResource("pixel", "note://pixel", {}, ({ href }) => ({
    contents: [{ uri: href, mimeType: "image/png", blob: "AAH+/w==" }],
  }));
  const greeting = new ResourceTemplate("greeting://{name}", { list: undefined });
  server.registerResource("greeting", greeting, {}, ({ href }, { name }) => ({
    contents: [{ uri: href, text: `Hello, ${name}!` }],
  }));
  server.registerPrompt("review", { argsSchema: z.object({ code: z.string() }) }, ({ code }) => ({
    messages: [{ role: "user", content: { type: "text", text: `Review ${code}` } }],
  }));
  return server;
}

const [port] = process.argv.slice(2);
if (port === undefined) {
  serveStdio(makeServer);
} else {
  const handler = createMcpHandler(makeServer);
  createServer((request, response) => serve(handler, request, response)).listen(Number(port), "127.0.0.1");
}
