// Lets a handler of TypeScript SDK 2 answer a request of node:http.
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";

export async function serve(handler, request, response, options) {
  const { method, headers } = request;
  const body = method === "POST" ? Readable.toWeb(request) : undefined;
  const asked = new Request(`http://localhost${request.url}`, { method, headers, body, duplex: "half" });
  const answer = await handler.fetch(asked, options);
  response.writeHead(answer.status, Object.fromEntries(answer.headers)).flushHeaders();
  await pipeline(answer.body ?? [], response).catch(() => response.destroy());
}
