import { get, path, request, withQuery } from "../client/api.js";
import { refresh } from "../router.js";
import { resultView } from "../ui/content.js";
import { ask, show } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { badge, failureBox, region } from "../ui/feedback.js";
import { duration, elapsed, sentence, spaced } from "../ui/format.js";
import { button, empty, facts, heading, json, link, time } from "../ui/parts.js";
import { pagedTable } from "../ui/table.js";

/** @import { Call } from "#api" */

const STATUSES = [
  "succeeded",
  "failed",
  "outcome_unknown",
  "denied",
  "cancelled",
  "requires_action",
  "running",
  "pending",
];
const PERIODS = { 1: "The last hour", 24: "The last day", 168: "The last week" };

/** @param {Call} call */
const took = (call) => call.finished_at && duration(elapsed(call) ?? 0);

/** @param {Call} call */
export function showCall(call) {
  const { id } = call;
  const title = `${call.server}.${call.tool}`;
  const content = h(
    "div",
    "stack",
    facts({
      Status: badge(call.status),
      Id: h("code", {}, id),
      User: call.user,
      Started: new Date(call.created_at).toLocaleString(),
      Took: took(call),
    }),
    call.arguments
      ? [h("h3", {}, "Arguments"), json(call.arguments)]
      : h("p", "muted", "Only a durable call keeps its arguments and result."),
    call.result && [h("h3", {}, "Result"), resultView(call.result)],
    call.error && failureBox(call.error),
  );
  if (call.finished_at) show(title, content);
  else ask(title, content, "Stop this call", () => request("POST", path`calls/${id}/cancel`).then(refresh));
}

/** @type {import("../ui/table.js").Columns<Call>} */
const COLUMNS = {
  Tool: (it) => button(`${it.server}.${it.tool}`, () => get(path`calls/${it.id}`).then(showCall), "link mono"),
  Status: (it) => h("span", "row", badge(it.status), it.status === "failed" && h("small", {}, it.error?.code)),
  User: (it) => it.user,
  Started: (it) => time(it.created_at),
  Took: took,
};

/** @param {import("../router.js").Visit} visit */
export async function callsPage({ query }) {
  const box = (/** @type {string} */ name) =>
    h("input", {
      name,
      type: "search",
      value: query.get(name),
      placeholder: sentence(name),
      "aria-label": sentence(name),
    });
  /** @type {(name: string, label: string, any: string, choices: [string, string][]) => HTMLElement} */
  const select = (name, label, any, choices) =>
    h(
      "select",
      { name, "aria-label": label },
      h("option", {}, any),
      choices.map(([value, text]) => h("option", { value, selected: value === query.get(name) }, text)),
    );
  const list = h("div");
  const load = () => {
    const given = /** @type {Record<string, string>} */ (Object.fromEntries(new FormData(filters)));
    for (const it of filters.querySelectorAll("select")) if (!it.selectedIndex) delete given[it.name];
    history.replaceState(null, "", withQuery("#/calls", given));
    const { hours, ...rest } = given;
    const since = hours && new Date(Date.now() - Number(hours) * 3_600_000).toISOString();
    const nothing = Object.values(given).some(Boolean)
      ? empty("calls", "No call matches", "A server, a tool and a user are matched by their whole names.")
      : empty(
          "calls",
          "No calls yet",
          "Every tool call is logged here, whether it came by REST, by MCP or from a run.",
          link("Try a tool", "tools", "button primary"),
        );
    fill(
      list,
      region(() => pagedTable(withQuery("calls", { ...rest, since }), COLUMNS, nothing)),
    );
  };
  const filters = h(
    "form",
    { class: "filters", onchange: load, onsubmit: (event) => (event.preventDefault(), load()) },
    ["server", "tool", "user"].map(box),
    select(
      "status",
      "Status",
      "Any status",
      STATUSES.map((it) => [it, sentence(spaced(it))]),
    ),
    select("hours", "Period", "Any time", Object.entries(PERIODS)),
    h("button", {}, "Refresh"),
  );
  load();
  return [heading("Calls", "The log of tool calls, the newest first."), filters, list];
}
