// One server: whether it works, its credential, its sessions and its pin.

import { get, getAll, path, request, withQuery } from "../../client/api.js";
import { plain } from "../../client/json.js";
import { go } from "../../router.js";
import { ask } from "../../ui/dialog.js";
import { fill, h } from "../../ui/dom.js";
import { badge, errorBox, region, spinner, worded } from "../../ui/feedback.js";
import { sentence, spaced } from "../../ui/format.js";
import { button, card, code, facts, heading, time } from "../../ui/parts.js";
import { table } from "../../ui/table.js";
import { credentialCard } from "./credential.js";
import { pinCard } from "./pin.js";
import { editServer, placeOf } from "./settings.js";

/** @import { Check, Server, Session } from "#api" */

/** @type {Record<string, string>} */
const STAGES = { dns: "DNS", tls: "TLS", auth: "Credential" };

/** @type {import("../../ui/table.js").Columns<Session>} */
const SESSIONS = {
  For: (it) => [it.user ?? "the tenant", it.session].filter(Boolean).join(" · "),
  State: (it) => badge(it.status),
  Worker: (it) => h("span", "mono muted", it.worker),
  Opened: (it) => time(it.created_at),
  "In flight": (it) => it.in_flight,
};

/** @param {Check} check */
const diagnosis = (check) => [
  h(
    "ol",
    "stages",
    check.stages.map(({ name, status }) =>
      h("li", status, STAGES[name] ?? sentence(name), h("span", "unseen", `: ${status}`)),
    ),
  ),
  check.error && h("div", "notice bad", worded(check.error.detail)),
  facts({
    Server: check.server_info && `${plain(check.server_info.name)} ${plain(check.server_info.version)}`,
    Protocol: check.protocol_version,
    Transport: check.transport && spaced(check.transport),
    Tools: check.tools,
    Skipped: check.skipped?.length || undefined,
  }),
  ...(check.skipped ?? []).slice(0, 20).map((it) => h("p", "muted", `Skipped ${it.operation}: ${it.reason}.`)),
  check.stderr && code(check.stderr),
];

/** @param {string} server */
const sessionsOf = (server) =>
  region(async (reload) => {
    const route = withQuery("sessions", { server });
    const { data } = await getAll(route);
    if (!data.length) return h("p", "muted", "None is open. One opens on first use, and closes when it is idle.");
    return [
      table(SESSIONS, data),
      h(
        "div",
        "row",
        button("Disconnect all", () => request("DELETE", route).then(reload)),
      ),
    ];
  });

/** @param {import("../../router.js").Visit} visit */
export async function serverPage({ id }) {
  const route = path`servers/${id}`;
  /** @type {Server} */
  const server = await get(route);
  const [health, sessions] = [h("div", "stack"), h("div")];
  const check = async () => {
    fill(health, spinner());
    fill(health, await request("POST", `${route}/check`).then(diagnosis, errorBox));
    fill(sessions, sessionsOf(id));
  };
  const warning = h("p", {}, "Its credentials, sessions and pin go with it.");
  const remove = () =>
    ask(`Delete ${id}?`, warning, "Delete", () => request("DELETE", route).then(() => go("servers")));
  check();
  return [
    heading(
      [id, server.disabled && badge("disabled"), server.shared && badge("shared")],
      h("span", "mono", placeOf(server)),
      !server.shared && [button("Edit", () => editServer(server)), button("Delete", remove, "danger")],
    ),
    card("Health", health, button("Check again", check)),
    await credentialCard(server, check),
    !server.tools && card("Live sessions", sessions),
    !server.disabled && pinCard(id),
  ];
}
