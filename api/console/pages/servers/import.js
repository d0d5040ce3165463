import { request, withQuery } from "../../client/api.js";
import { refresh } from "../../router.js";
import { ask, show } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { badge } from "../../ui/feedback.js";
import { table } from "../../ui/table.js";

/** @import { Imported } from "#api" */

const ABOUT =
  "Takes the config file of Claude, Cursor, VS Code, Codex, Gemini CLI or another MCP client as it is. " +
  "A server that uses a variable is skipped, so put the value in first.";

/** @type {import("../../ui/table.js").Columns<Imported>} */
const OUTCOMES = {
  Server: (it) => it.name,
  Outcome: (it) => badge(it.status),
  Note: (it) => it.detail ?? (it.ignored.length > 0 && `Ignored: ${it.ignored.join(", ")}`),
};

export function importServers() {
  const [file, replace] = [h("input", { type: "file" }), h("input", { type: "checkbox" })];
  const literal = h("input", { type: "checkbox" });
  const text = h("textarea", { class: "code", rows: 6, spellcheck: "false", placeholder: '{"mcpServers": {…}}' });
  const content = [
    h("p", "muted", ABOUT),
    h("label", "field", "File", file),
    h("label", "field", "Or its text", text),
    h("label", "row", replace, "Replace servers of the same name"),
    h("label", "row", literal, "Keep values that look like $VARIABLE as they are"),
  ];
  ask("Import servers", content, "Import", async () => {
    const body = file.files?.[0] ?? new Blob([text.value]);
    const options = { replace: replace.checked ? "true" : "", literal: literal.checked ? "true" : "" };
    const { data } = await request("POST", withQuery("import", options), body);
    await refresh();
    show("Import", table(OUTCOMES, data));
  });
}
