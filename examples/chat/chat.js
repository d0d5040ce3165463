// The page of docs/guides/chat.md. It talks to the gateway itself, with a token from its backend.
const connect = /** @type {HTMLButtonElement} */ (document.querySelector("#connect"));
const input = /** @type {HTMLInputElement} */ (document.querySelector("input"));
/** @type {string | undefined} */
let conversation;
/** @type {Promise<unknown>} */
let answered = Promise.resolve();

/** @param {unknown} text It stays text, whatever a model or a server has put in it. */
function line(text) {
  const paragraph = Object.assign(document.createElement("p"), { textContent: String(text) });
  document.querySelector("[role=log]")?.append(paragraph);
  return paragraph;
}

/** Tokens last 15 minutes, so each step asks for a new one. */
async function session() {
  const answer = await fetch("/session", { method: "POST" });
  if (!answer.ok) throw new Error("the backend has no token to give; see its log");
  const { gateway, token } = await answer.json();
  /** @type {(path: string, body?: object, accept?: string) => Promise<Response>} */
  const call = async (path, body, accept = "application/json") => {
    const headers = { Authorization: `Bearer ${token}`, Accept: accept };
    const response = await fetch(`${gateway}/v1${path}`, {
      method: body ? "POST" : "GET",
      headers,
      body: JSON.stringify(body),
    });
    if (!response.ok) throw new Error((await response.json()).detail);
    return response;
  };
  return call;
}

/** @param {Response} response */
async function* events(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; (chunk = (await reader.read()).value) !== undefined;) {
    const blocks = (rest + chunk).split("\n\n");
    rest = blocks.pop() ?? "";
    for (const block of blocks) {
      const [, event, data] = /event: ([^\n]*)\ndata: ([^\n]*)/.exec(block) ?? [];
      if (event) yield { event, data: JSON.parse(data) };
    }
  }
}

/** @param {string} text */
async function ask(text) {
  const call = await session();
  let turn = line(`You: ${text}`);
  const run = { agent: "helper", input: text, conversation };
  for await (const { event, data } of events(await call("/runs", run, "text/event-stream"))) {
    if (event === "round.started") turn = line("");
    if (event === "text.delta") turn.append(data.text);
    if (["text.snapshot", "message.completed", "message.discarded"].includes(event)) turn.textContent = data.text ?? "";
    if (event === "tool_call.started") line(`Calling ${data.tool}…`);
    if (event === "run.completed" || event === "run.failed") conversation = data.conversation;
    if (event === "run.failed" || event === "error") line((data.error ?? data).detail);
  }
}

async function beginLogin() {
  const call = await session();
  const answer = await call("/servers/tracker/authorize", { return_url: `${location.origin}/` });
  location.assign((await answer.json()).authorization_url);
}

/** Completes the login that the page may have come back from, and offers one if the user has none. */
async function start() {
  const [call, query] = [await session(), new URLSearchParams(location.search)];
  history.replaceState(null, "", "/");
  if (query.has("error")) line(query.get("error_description") ?? query.get("error"));
  if (query.has("code")) await call("/servers/tracker/authorize/complete", { code: query.get("code") }).catch(line);
  const { data } = await (await call("/credentials?server=tracker")).json();
  connect.hidden = data[0]?.state === "connected";
  if (connect.hidden) line("Your tracker is connected.");
}

connect.onclick = () => beginLogin().catch(line);
input.form?.addEventListener("submit", (event) => {
  event.preventDefault();
  // A conversation takes one run at a time.
  const text = input.value;
  answered = answered.then(() => ask(text)).catch(line);
  input.value = "";
});
start().catch(line);
