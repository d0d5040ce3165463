// An OAuth login at a server, which leaves the console and comes back to it.

import { Problem, path, request, withQuery } from "./api.js";
import { recall, remember } from "./session.js";

/** @param {string} server */
export async function beginLogin(server) {
  const nonce = crypto.getRandomValues(new BigUint64Array(2)).join("");
  const return_url = withQuery(location.origin + location.pathname, { nonce });
  const { authorization_url } = await request("POST", path`servers/${server}/authorize`, { return_url });
  remember("login", JSON.stringify({ nonce, server, page: location.hash }));
  location.assign(authorization_url);
}

/**
 * Completes the login that has just redirected back to the console, if this tab began it.
 * @returns {Promise<string | undefined>} The server.
 */
export async function completeLogin() {
  const [answer, begun] = [new URLSearchParams(location.search), JSON.parse(recall("login") || "{}")];
  if (!answer.has("nonce")) return;
  remember("login", "");
  history.replaceState(null, "", location.pathname + (begun.page ?? ""));
  const refuse = (/** @type {string} */ detail) => new Problem({ code: "login_failed", detail, retryable: false });
  if (answer.get("nonce") !== begun.nonce) throw refuse("this login was not begun in this tab, so it is ignored");
  if (answer.has("error"))
    throw refuse(`the login has failed: ${answer.get("error_description") ?? answer.get("error")}`);
  await request("POST", path`servers/${begun.server}/authorize/complete`, { code: answer.get("code") });
  return begun.server;
}
