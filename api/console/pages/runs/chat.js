// Conversations with a model that has the tenant's tools.

import { get, getAll, path, request, withQuery } from "../../client/api.js";
import { mayAny } from "../../client/session.js";
import { form } from "../../ui/dialog.js";
import { fill, h, newId } from "../../ui/dom.js";
import { badge, region } from "../../ui/feedback.js";
import { textArea } from "../../ui/fields.js";
import { button, empty, heading, link, time } from "../../ui/parts.js";
import { exchange, inputOf } from "./exchange.js";

/** @import { Run } from "#api" */

const RECENT_RUNS = 50;
const EARLIER_RUNS = 10;

/**
 * The recent conversations, each titled with the input of its oldest run among the recent ones.
 * @param {string} current
 */
const conversations = (current) =>
  region(async () => {
    /** @type {Run[]} */
    const runs = (await get(`runs?limit=${RECENT_RUNS}`)).data;
    const rows = [...Map.groupBy(runs, (run) => run.conversation)].map(([id, own]) => {
      const state = own[0].status !== "completed" && badge(own[0].status);
      const title = h("span", {}, inputOf(own[own.length - 1]).slice(0, 200));
      const row = link([title, h("small", "row", time(own[0].created_at), own[0].user, state)], path`runs/${id}`);
      return Object.assign(row, { ariaCurrent: id === current ? "true" : null });
    });
    return rows.length
      ? h("nav", { class: "rows", "aria-label": "Conversations" }, rows)
      : h("small", {}, "Conversations appear here.");
  });

/**
 * An input that suggests the providers' models, but accepts any model name.
 * @param {string} value
 */
function modelBox(value) {
  const choices = h("datalist", { id: newId() });
  const box = h("input", {
    list: choices.id,
    value,
    required: true,
    placeholder: "provider/model",
    "aria-label": "Model",
  });
  const suggest = (/** @type {import("#api").ModelList} */ { data }) => {
    fill(
      choices,
      data.map((model) => h("option", { value: model.id })),
    );
    box.value ||= data[0]?.id ?? "";
  };
  get("models").then(suggest, () => {});
  return { box, choices };
}

/** @param {import("../../router.js").Visit} visit */
export async function runsPage({ id, signal }) {
  const head = heading(
    "Runs",
    "A model calls your tools until it has an answer.",
    link("New conversation", "runs", "button"),
  );
  if (!id && mayAny("manage") && !(await getAll("providers")).data.length) {
    const lesson = "A run needs a model. Add OpenAI, Anthropic or any server that speaks their APIs.";
    return [head, empty("runs", "No model yet", lesson, link("Add a provider", "providers", "button primary"))];
  }
  const older = (/** @type {string} */ cursor) =>
    get(withQuery("runs", { conversation: id, limit: EARLIER_RUNS, cursor }));
  let page = id ? await older("") : { data: [] };
  /** @type {Run | undefined} */
  // Fetch the run itself, because a list leaves out a long request, which says whether calls need approval.
  let last = page.data[0] && (await get(path`runs/${page.data[0].id}`));
  const side = h("div", "card picker");
  const list = () => fill(side, conversations(last?.conversation ?? ""));
  const show = (/** @type {Run[]} */ runs) =>
    runs.toReversed().map((run) => exchange(run, signal, () => run.finished_at || list()));
  const earlier = button(
    "Show earlier messages",
    async () => {
      earlier.after(...show((page = await older(page.next_cursor)).data));
      earlier.hidden = !page.next_cursor;
    },
    "quiet",
  );
  earlier.hidden = !page.next_cursor;
  const hint =
    !last &&
    empty(
      "runs",
      "Ask for something",
      "The model gets every tool that you can call. Each answer comes with its rounds, calls, times and tokens.",
    );
  const thread = h("div", "stack", earlier, hint, show(page.data));

  const [input, model] = [textArea(""), modelBox(last?.request?.model ?? localStorage.getItem("toolway.model") ?? "")];
  Object.assign(input, { required: true, autofocus: true, ariaLabel: "Message", placeholder: "Message" });
  const asksFirst = h("input", { type: "checkbox", checked: last?.request?.auto_execute === false });
  const send = async () => {
    const body = {
      model: model.box.value.trim(),
      input: input.value,
      previous_run: last?.id,
      auto_execute: !asksFirst.checked,
    };
    const run = /** @type {Run} */ (last = await request("POST", "runs", { ...body, background: true }));
    localStorage.setItem("toolway.model", body.model);
    if (signal.aborted) return;
    history.replaceState(null, "", path`#/runs/${run.conversation}`);
    input.value = input.value.replace(body.input, "");
    if (hint) hint.remove();
    thread.append(...show([run]));
    list();
  };
  list();
  const composer = form(
    input,
    "Send",
    send,
    model.box,
    model.choices,
    h("label", "row", asksFirst, "Ask before each call"),
  );
  return [head, h("div", "split", side, h("div", "card chat", h("div", "thread", thread), composer))];
}
