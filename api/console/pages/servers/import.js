import { request, withQuery } from "../../client/api.js";
import { refresh } from "../../router.js";
import { ask, show } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { badge } from "../../ui/feedback.js";
import { table } from "../../ui/table.js";

/** @import { Imported } from "#api" */

/** @type {import("../../ui/table.js").Columns<Imported>} */
const OUTCOMES = {
  Server: (it) => it.name,
  Outcome: (it) => badge(it.status),
  Note: (it) => it.detail ?? (it.ignored.length > 0 && `Ignored: ${it.ignored.join(", ")}`),
};

export function importServers() {
  const [file, replace] = [h("input", { type: "file" }), h("input", { type: "checkbox" })];
  const text = h("textarea", { class: "code", rows: 6, spellcheck: "false", placeholder: '{"mcpServers": {…}}' });
  const content = [
    h("p", "muted", "Takes the config file of Claude Desktop, Cursor, Cline, VS Code, Windsurf or mcp2cli as it is."),
    h("label", "field", "File", file),
    h("label", "field", "Or its text", text),
    h("label", "row", replace, "Replace servers of the same name"),
  ];
  ask("Import servers", content, "Import", async () => {
    const body = file.files?.[0] ?? new Blob([text.value]);
    const { data } = await request("POST", withQuery("import", { replace: replace.checked ? "true" : "" }), body);
    await refresh();
    show("Import", data.length ? table(OUTCOMES, data) : "The file has no servers.");
  });
}
