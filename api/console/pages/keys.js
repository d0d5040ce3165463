import { path, request } from "../client/api.js";
import { me } from "../client/session.js";
import { refresh } from "../router.js";
import { ask, show } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { badge } from "../ui/feedback.js";
import { fields } from "../ui/fields.js";
import { button, code, copyButton, empty, heading, time } from "../ui/parts.js";
import { text, texts } from "../ui/schemas.js";
import { pagedTable } from "../ui/table.js";

/** @import { Key } from "#api" */

const DAY_MS = 86_400_000;
const SCOPES = {
  call: "use tools",
  run: "start runs",
  approve: "answer approvals",
  manage: "change servers, providers and keys",
};
const LIMITS = {
  days: { type: "integer", title: "Days until it expires" },
  allowed_tools: texts("Allowed tools", "Patterns, such as github.* or !github.delete_*. None means all."),
  allowed_models: texts("Allowed models"),
  allowed_agents: texts("Allowed agents", "Its runs can use only these. Give such a key only the scope run."),
};

function create() {
  const user = text("End user", "Binds the key to one user. Such a key cannot manage.");
  const properties = { name: text("Name", undefined, "backend"), user };
  const named = fields({ properties, required: me.user ? ["user"] : [] }, { user: me.user });
  const limits = fields({ properties: LIMITS });
  const scopes = Object.entries(SCOPES)
    .filter(([scope]) => me.scopes.includes(scope))
    .map(([value, meaning]) => {
      const box = h("input", { type: "checkbox", value, checked: value === "call" || value === "run" });
      return { box, label: h("label", "row", box, h("code", {}, value), h("span", "muted", meaning)) };
    });
  const content = [
    named.element,
    h(
      "fieldset",
      {},
      h("legend", {}, "Scopes"),
      scopes.map((it) => it.label),
    ),
    h("details", {}, h("summary", {}, "Restrictions"), limits.element),
  ];
  ask("Create a key", content, "Create", async () => {
    const { days, ...rest } = limits.read();
    const expires_at = days === undefined ? undefined : new Date(Date.now() + days * DAY_MS).toISOString();
    const chosen = scopes.filter((it) => it.box.checked).map((it) => it.box.value);
    const { secret } = await request("POST", "keys", { ...named.read(), ...rest, expires_at, scopes: chosen });
    await refresh();
    show("Your new key", [
      h("p", {}, "Copy it now. It is not shown again."),
      code(secret),
      h(
        "div",
        "row",
        copyButton("Copy the key", () => secret),
      ),
    ]);
  });
}

/** @param {Key} key */
const revoke = (key) =>
  ask(`Revoke ${key.name ?? key.id}?`, h("p", {}, "Its tokens, streams and runs end with it."), "Revoke", () =>
    request("DELETE", path`keys/${key.id}`).then(refresh),
  );

/** @type {import("../ui/table.js").Columns<Key>} */
const COLUMNS = {
  Name: (it) => (it.name ? h("span", "strong", it.name) : h("span", "mono", it.id)),
  Scopes: (it) =>
    h(
      "span",
      "row",
      it.scopes.map((scope) => badge(scope)),
    ),
  "Limited to": (it) =>
    h(
      "span",
      "mono muted",
      [it.user, it.allowed_tools, it.allowed_models, it.allowed_agents].flat().filter(Boolean).join(", "),
    ),
  Created: (it) => time(it.created_at),
  Expires: (it) => time(it.expires_at) ?? "never",
  Controls: (it) => button("Revoke", () => revoke(it), "quiet danger"),
};

export async function keysPage() {
  const add = () => button("Create a key", create, "primary");
  const lesson =
    "A backend sends a key as its bearer token. Give each program its own, with only the scopes that it needs.";
  return [
    heading("Keys", "What your programs call the gateway with.", add()),
    await pagedTable("keys", COLUMNS, empty("keys", "No keys yet", lesson, add())),
  ];
}
