// An approval, a server's question, a login or a call of the caller's own function, with the controls to answer it.

import { get, path, request } from "../client/api.js";
import { isObject, plain } from "../client/json.js";
import { beginLogin } from "../client/login.js";
import { mayAny, me } from "../client/session.js";
import { form } from "./dialog.js";
import { fill, h } from "./dom.js";
import { badge, region } from "./feedback.js";
import { fields, jsonField } from "./fields.js";
import { button, json, time } from "./parts.js";
import { SECRET } from "./schemas.js";

/** @import { Action, ActionAnswer } from "#api" */
/** @typedef {(answer: ActionAnswer) => Promise<void>} Answer */

/** Fires a `change` event whenever this tab sees an action come or go. */
export const waiting = new EventTarget();

/**
 * @param {Action} action
 * @param {Answer} answer
 */
function approval(action, answer) {
  const call = [action.message && h("p", "prose", action.message), json(action.arguments ?? {})];
  if (!mayAny("approve")) return [...call, h("p", "muted", "It waits for someone with the scope approve.")];
  const reason = h("input", { placeholder: "Reason, if you deny it", "aria-label": "Reason for denying" });
  const deny = () => answer({ approve: false, reason: reason.value || undefined });
  const buttons = [button("Approve", () => answer({ approve: true }), "primary"), button("Deny", deny, "danger")];
  return [...call, h("div", "item", buttons, reason)];
}

/**
 * @param {Action} action
 * @param {Answer} answer
 */
function question(action, answer) {
  const [params, decline] = [action.request?.params, button("Decline", () => answer({ approve: false }))];
  if (action.request?.method !== "elicitation/create" || !isObject(params)) {
    const response = jsonField(undefined, "The MCP result");
    return [json(action.request), form(response.element, "Send", () => answer({ response: response.read() }), decline)];
  }
  const message = h("p", "prose", plain(params.message));
  if (params.mode === "url") {
    const url = plain(params.url);
    const page = /^https?:\/\//.test(url) ? h("a", { href: url, target: "_blank", rel: "noreferrer" }, url) : url;
    return [message, form(h("p", {}, page), "Accept", () => answer({ response: { action: "accept" } }), decline)];
  }
  const content = fields(params.requestedSchema);
  return [
    message,
    form(content.element, "Send", () => answer({ response: { action: "accept", content: content.read() } }), decline),
  ];
}

/**
 * @param {Action} action
 * @param {Answer} answer
 */
function login(action, answer) {
  const skip = button("Go on without it", () => answer({ approve: false }));
  const note = h("p", {}, `The run waits for ${action.user ?? "the tenant"} to have a credential at this server.`);
  if ((action.user ?? null) !== (me.user ?? null)) return [note, h("div", "row", skip)];
  if (action.authorization_url)
    return [
      note,
      h(
        "div",
        "row",
        button("Connect", () => beginLogin(action.server), "primary"),
        skip,
      ),
    ];
  const others = { title: "Or the credential as JSON", description: 'Such as {"headers": {…}} or {"variables": {…}}.' };
  const given = fields({ properties: { token: { ...SECRET, title: "Token" }, others } });
  const store = ({ token, others } = given.read()) =>
    request("PUT", path`servers/${action.server}/credential`, others ?? { token });
  return [note, form(given.element, "Connect", store, skip)];
}

/**
 * @param {Action} action
 * @param {Answer} answer
 */
function functionCall(action, answer) {
  const result = jsonField(undefined, "The function's result");
  const note = h("p", "muted", "The application that started the run is expected to answer this call.");
  const decline = button("Decline", () => answer({ approve: false }));
  const send = () => answer({ result: result.read() });
  return [json(action.arguments ?? {}), note, form(result.element, "Send", send, decline)];
}

const KINDS = {
  approval: ["Approve", approval],
  input: ["Question from", question],
  authorization: ["Sign in to", login],
  tool: ["Result of", functionCall],
};

/** @param {Action} listed */
export function actionCard(listed) {
  const kinds = /** @type {Record<string, [string, typeof approval]>} */ (/** @type {unknown} */ (KINDS));
  const [verb, ask] = kinds[listed.kind] ?? [listed.kind, () => []];
  const subject = h("code", {}, [listed.server, listed.tool].filter(Boolean).join("."));
  const head = h(
    "header",
    "row spread",
    h("h3", {}, `${verb} `, subject),
    h("small", {}, listed.user && `for ${listed.user} · `, "expires ", time(listed.expires_at)),
  );
  /** @type {Answer} */
  const answer = async (body) => {
    fill(
      content,
      h(
        "div",
        { class: "row", role: "status" },
        badge((await request("POST", path`actions/${listed.id}`, body)).status),
      ),
    );
    waiting.dispatchEvent(new Event("change"));
  };
  waiting.dispatchEvent(new Event("change"));
  // A list leaves out long arguments, and nobody should approve what they have not seen.
  const isWhole = listed.kind === "authorization" || (listed.kind === "input" ? listed.request : listed.arguments);
  const content = region(async () => ask(isWhole ? listed : await get(path`actions/${listed.id}`), answer));
  return h("section", { class: "card stack action", "aria-label": `${verb} ${subject.textContent}` }, head, content);
}
