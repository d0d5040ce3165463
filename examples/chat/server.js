// The backend of docs/guides/chat.md. It serves the page, and gives it a short-lived token for its user.
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";

const { URL: gateway, KEY: key, PORT: port = "3000" } = process.env;
if (!gateway || !key) throw new Error("set URL and KEY");

/** @type {Record<string, [file: string, type: string] | undefined>} */
const FILES = { "/": ["index.html", "text/html"], "/chat.js": ["chat.js", "text/javascript"] };

/** Stands in for your own sign-in. Take the user from your session, and never from what the page says. */
const signedInUser = () => "alice";

async function session() {
  const answer = await fetch(`${gateway}/v1/tokens`, {
    method: "POST",
    headers: { Authorization: `Bearer ${key}` },
    body: JSON.stringify({ user: signedInUser(), allowed_agents: ["helper"] }),
  });
  if (!answer.ok) throw new Error(await answer.text());
  return { gateway, token: (await answer.json()).token };
}

createServer(async (request, response) => {
  const path = request.url?.split("?")[0] ?? "";
  const [file, type] = FILES[path] ?? [];
  try {
    if (path === "/session" && request.method === "POST") response.end(JSON.stringify(await session()));
    else if (file && type) response.setHeader("Content-Type", type).end(await readFile(new URL(file, import.meta.url)));
    else response.writeHead(404).end();
  } catch (error) {
    console.error(error);
    response.writeHead(502).end();
  }
}).listen(Number(port), "127.0.0.1", () => console.log(`Open http://127.0.0.1:${port}`));
