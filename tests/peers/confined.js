// A server on TypeScript SDK 2 whose tools try what a sandbox may forbid. Each answers "done" or the error's code.
import { createSocket } from "node:dgram";
import { resolve4 } from "node:dns/promises";
import { once } from "node:events";
import { openSync, readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const attempts = {
  read: (path) => void readFileSync(path),
  write: (path) => writeFileSync(path, "x"),
  tcp: async (port) => void (await once(connect(Number(port), "127.0.0.1"), "connect")),
  udp: async () => void (await once(createSocket("udp4").bind(0, "127.0.0.1"), "listening")),
  unix: async (path) => void (await once(connect(path), "connect")),
  fetch: (url) =>
    fetch(url).then(
      (response) => response.text(),
      (error) => error.cause.code,
    ),
  resolve: async (name) => (await resolve4(name)).join(),
  signal: (pid) => void process.kill(Number(pid), 0),
  allocate: (mib) => void Buffer.alloc(Number(mib) * 2 ** 20),
  fill: (mib) => writeFileSync("big", Buffer.alloc(Number(mib) * 2 ** 20)),
  open: (count) => void Array.from({ length: Number(count) }, () => openSync("/dev/null")),
  describe: () => JSON.stringify({ pid: process.pid, env: process.env }),
};

serveStdio(() => {
  const server = new McpServer({ name: "confined", version: "1" });
  for (const [name, attempt] of Object.entries(attempts)) {
    server.registerTool(name, { inputSchema: z.object({ target: z.string() }) }, async ({ target }) => {
      const text = await (async () => (await attempt(target)) ?? "done")().catch((error) => error.code ?? error.name);
      return { content: [{ type: "text", text }] };
    });
  }
  return server;
});
