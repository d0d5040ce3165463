// A list of tools, resources or prompts that can be searched, beside the one that is chosen.

import { getAll, path, withQuery } from "../client/api.js";
import { plain } from "../client/json.js";
import { mayAny } from "../client/session.js";
import { fill, h } from "./dom.js";
import { worded } from "./feedback.js";
import { count, sentence } from "./format.js";
import { button, disclosure, empty, heading, json, link } from "./parts.js";

/** @import { ServerError } from "#api" */
/** @import { JsonObject } from "../client/json.js" */
/** @import { Visit } from "../router.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {{server: string, name?: string, uri?: string, definition: JsonObject}} Item */

/**
 * @typedef {object} Kind
 * @property {"tools" | "resources" | "prompts"} name
 * @property {string} lead
 * @property {string[]} lists
 * @property {(item: Item, signal: AbortSignal) => Child} use
 */

/** Only this many rows are added to the page at a time, however long the list is. */
const BATCH = 100;
const CATALOG_PAGE = 10_000;

/** @param {Item} item */
const idOf = (item) => item.name ?? item.uri ?? "";

/** @param {ServerError} error */
const serverNotice = ({ server, detail }) =>
  h(
    "div",
    "notice warn",
    worded(detail),
    ". It is left out. ",
    mayAny("manage") && link("Open it", path`servers/${server}`),
  );

/**
 * Returns the entries that contain every word of the query. Those with more of the words in their name come first.
 * @template {{name: string, text: string}} T
 * @param {T[]} entries
 * @param {string} query
 */
function search(entries, query) {
  const words = query.toLowerCase().split(/\s+/);
  const found = entries.filter((entry) => words.every((word) => entry.text.includes(word)));
  const misses = (/** @type {T} */ entry) => words.filter((word) => !entry.name.includes(word)).length;
  return found.sort((a, b) => misses(a) - misses(b));
}

/**
 * The arrow keys move through the search box and the rows.
 * @param {KeyboardEvent} event
 */
function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  const stops = [.../** @type {HTMLElement} */ (event.currentTarget).querySelectorAll("input, button")];
  /** @type {HTMLElement | undefined} */ (stops[stops.indexOf(/** @type {Element} */ (event.target)) + step])?.focus();
  event.preventDefault();
}

/**
 * @param {Kind} kind
 * @param {Visit} visit
 */
export async function catalogPage(kind, { query, signal }) {
  const lists = await Promise.all(kind.lists.map((list) => getAll(list, CATALOG_PAGE)));
  const head = [heading(sentence(kind.name), kind.lead), lists[0].errors.map(serverNotice)];
  const entries = lists
    .flatMap((list) => list.data)
    .map((/** @type {Item} */ item) => {
      const [name, about] = [`${item.server} ${idOf(item)}`.toLowerCase(), plain(item.definition.description)];
      return { item, name, about, text: `${name} ${about} ${plain(item.definition.title)}`.toLowerCase() };
    });
  if (!entries.length) {
    const lesson = `The ${kind.name} of all your servers appear here. None of them lists any.`;
    return [
      ...head,
      empty(
        kind.name,
        `No ${kind.name} yet`,
        lesson,
        mayAny("manage") && link("Add a server", "servers", "button primary"),
      ),
    ];
  }

  const [rows, total, detail] = [
    h("div", "rows"),
    h("small", { role: "status" }),
    h("section", { class: "card stack", "aria-label": "Details" }),
  ];
  let chosen =
    entries.find(({ item }) => item.server === query.get("server") && idOf(item) === query.get("name")) ?? entries[0];
  let leaving = new AbortController();
  const showChosen = () => {
    const { item, about } = chosen;
    leaving.abort();
    leaving = new AbortController();
    const title = h("header", "row", h("h2", "mono", idOf(item)), h("span", "badge", item.server));
    fill(
      detail,
      title,
      about && h("p", "prose muted", about),
      kind.use(item, AbortSignal.any([signal, leaving.signal])),
      disclosure("Definition", () => json(item.definition)),
    );
  };
  /** @param {typeof chosen} entry */
  const row = (entry) => {
    const onclick = (/** @type {MouseEvent} */ event) => {
      rows.querySelector("[aria-current]")?.removeAttribute("aria-current");
      [chosen, element.ariaCurrent] = [entry, "true"];
      history.replaceState(
        null,
        "",
        withQuery(`#/${kind.name}`, { server: entry.item.server, name: idOf(entry.item) }),
      );
      showChosen();
      if (!event.detail)
        /** @type {HTMLElement | null} */ (
          detail.querySelector("form :is(input, select, textarea, .primary)")
        )?.focus();
    };
    const element = h(
      "button",
      { onclick, tabindex: -1, "aria-current": entry === chosen && "true" },
      h("span", "row spread", h("span", "mono", idOf(entry.item)), h("small", {}, entry.item.server)),
      h("small", {}, entry.about.slice(0, 200)),
    );
    return element;
  };
  /** @param {typeof entries} found */
  const append = (found) => {
    const more = button("Show more", () => {
      append(found.slice(BATCH));
      /** @type {HTMLElement} */ (more.nextElementSibling).focus();
      more.remove();
    });
    rows.append(...found.slice(0, BATCH).map(row), ...(found.length > BATCH ? [more] : []));
  };
  const filter = () => {
    const found = search(entries, box.value);
    fill(total, count(found.length, kind.name.slice(0, -1)));
    fill(rows).scrollTop = 0;
    append(found);
  };
  const box = h("input", {
    type: "search",
    placeholder: "Search, or press /",
    "aria-label": `Search ${kind.name}`,
    oninput: filter,
  });
  box.onkeydown = (event) =>
    void (event.key === "Enter" && (event.preventDefault(), rows.querySelector("button")?.click()));
  filter();
  showChosen();
  return [
    ...head,
    h("div", "split", h("div", { class: "card picker", onkeydown: moveFocus }, box, total, rows), detail),
  ];
}
