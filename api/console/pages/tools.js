import { path } from "../client/api.js";
import { curl } from "../client/curl.js";
import { plain } from "../client/json.js";
import { events } from "../client/stream.js";
import { actionCard } from "../ui/action.js";
import { catalogPage } from "../ui/catalog.js";
import { resultView } from "../ui/content.js";
import { form } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { badge } from "../ui/feedback.js";
import { fields, jsonField } from "../ui/fields.js";
import { duration } from "../ui/format.js";
import { button, copyButton, switcher } from "../ui/parts.js";

/** @import { Item } from "../ui/catalog.js" */

const LOG_LINES = 200;

/**
 * Makes a call, and shows in `outcome` what becomes of it.
 * @param {string} route
 * @param {unknown} body
 * @param {HTMLElement} outcome
 * @param {AbortSignal} leaving
 */
async function call(route, body, outcome, leaving) {
  const [started, stop] = [performance.now(), new AbortController()];
  const [progress, log, waiting] = [h("span", "muted"), h("pre", { tabindex: 0 }), h("div", "stack")];
  const cancel = () => (stop.abort(), fill(outcome, h("div", "row", badge("cancelled"))));
  const status = h("div", "row", badge("running"), progress, button("Cancel", cancel, "quiet"));
  fill(outcome, status, waiting, log);
  try {
    for await (const { event, data } of events("POST", route, {
      body,
      signal: AbortSignal.any([leaving, stop.signal]),
    })) {
      if (event === "progress")
        fill(progress, plain(data.progress), data.total && ` of ${plain(data.total)}`, " ", plain(data.message));
      if (event === "log") log.append(`${plain(data.level)}: ${plain(data.data).slice(0, 2000)}\n`);
      if (log.childNodes.length > LOG_LINES) log.firstChild?.remove();
      if (event === "action.required") {
        // The call is now stored, so it continues even if this stream closes.
        fill(status, badge("requires_action"), progress);
        waiting.append(actionCard(data));
      }
      if (event !== "result") continue;
      const summary = h(
        "div",
        "row",
        badge(data.isError ? "failed" : "succeeded"),
        h("small", {}, duration(performance.now() - started)),
      );
      return void fill(outcome, summary, resultView(data), log);
    }
    throw new Error("the connection ended before the result, so the tool may or may not have run");
  } catch (error) {
    if (!stop.signal.aborted) fill(outcome, log);
    throw error;
  }
}

/**
 * @param {Item} tool
 * @param {AbortSignal} signal
 */
function use({ server, name = "", definition }, signal) {
  const [route, outcome] = [
    path`servers/${server}/tools/${name}`,
    h("div", { class: "stack", role: "region", "aria-label": "Result" }),
  ];
  /** @type {import("../ui/fields.js").Field | undefined} */
  let editor;
  const read = () => editor?.read() ?? {};
  const inputs = switcher({
    Form: () => (editor = fields(definition.inputSchema, editor?.read())).element,
    JSON: () => (editor = jsonField(read(), "Arguments")).element,
  });
  return [
    form(
      inputs,
      "Call",
      () => call(route, read(), outcome, signal),
      copyButton("Copy as curl", () => curl(route, read())),
    ),
    outcome,
  ];
}

/** @type {import("../router.js").Page} */
export const toolsPage = (visit) =>
  catalogPage(
    { name: "tools", lead: "Try a tool as your backend or a model would call it.", lists: ["tools"], use },
    visit,
  );
