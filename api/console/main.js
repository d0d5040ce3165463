// Signs in, and opens the console.

import { Problem, get } from "./client/api.js";
import { completeLogin } from "./client/login.js";
import { me, recall, remember, signIn } from "./client/session.js";
import { signInPage } from "./pages/sign-in.js";
import { openShell } from "./shell.js";
import { fill } from "./ui/dom.js";
import { report, toast } from "./ui/feedback.js";

/**
 * Signs in with the token in the link that `toolway dev` prints. This works only on localhost, because elsewhere an
 * attacker's link could sign the reader in to the attacker's account.
 */
function takeLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  if (["localhost", "127.0.0.1", "[::1]", "0.0.0.0"].includes(location.hostname)) signIn(token);
}

/** Finds out who the token belongs to. An operator who has chosen no tenant acts for the first one. */
async function identify() {
  const forget = (/** @type {unknown} */ error) => {
    if ((!recall("tenant") && !recall("user")) || (error instanceof Problem && error.failure.retryable)) throw error;
    report(error);
    remember(recall("user") ? "user" : "tenant", "");
    return identify().then(() => me);
  };
  Object.assign(me, await get("me").catch(forget));
  const first = me.operator && !me.tenant && (await get("tenants?limit=1")).data[0];
  if (!first) return;
  remember("tenant", first.name);
  await identify();
}

async function enter() {
  await identify();
  await completeLogin().then((server) => server && toast(`Connected to ${server}`), report);
  await openShell();
}

document.documentElement.dataset.theme = localStorage.getItem("toolway.theme") ?? "";
addEventListener("hashchange", () => location.hash.startsWith("#token=") && location.reload());
takeLink();
const askForToken = (/** @type {unknown} */ error) =>
  fill(document.body, signInPage(enter, error)).querySelector("input")?.focus();
if (recall("token")) enter().catch(askForToken);
else askForToken(undefined);
