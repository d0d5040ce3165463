import { getAll, path } from "../../client/api.js";
import { h } from "../../ui/dom.js";
import { badge } from "../../ui/feedback.js";
import { count } from "../../ui/format.js";
import { button, empty, heading, link, time } from "../../ui/parts.js";
import { pagedTable } from "../../ui/table.js";
import { importServers } from "./import.js";
import { editServer, placeOf } from "./settings.js";

/** @import { Server, Session } from "#api" */

export async function serversPage() {
  /** @type {Session[]} */
  const sessions = await getAll("sessions").then(
    (all) => all.data,
    () => [],
  );
  const state = (/** @type {Server} */ server) => {
    const open = sessions.filter((it) => it.server === server.name).length;
    return server.disabled ? badge("disabled") : open ? badge("open", count(open, "session")) : badge("idle");
  };
  /** @type {import("../../ui/table.js").Columns<Server>} */
  const columns = {
    Name: (it) =>
      h("span", "row", link(it.name, path`servers/${it.name ?? ""}`, "strong"), it.shared && badge("shared")),
    Place: (it) => h("span", "mono muted", placeOf(it)),
    Credential: (it) => it.auth && `${it.auth.type.replace("_", " ")}${it.auth.per_user ? ", each user's own" : ""}`,
    State: state,
    Changed: (it) => time(it.updated_at),
  };
  const controls = () => [button("Import", importServers), button("Add a server", () => editServer(), "primary")];
  const lesson = "Add one by its URL, or import the config file of Claude Desktop, Cursor or VS Code.";
  return [
    heading("Servers", "The MCP servers that this tenant can reach.", controls()),
    await pagedTable("servers", columns, empty("servers", "No servers yet", lesson, controls())),
  ];
}
