import { get, withQuery } from "../client/api.js";
import { h } from "./dom.js";
import { button } from "./parts.js";

/** @import { Child } from "./dom.js" */

/**
 * Each column's title, and what it shows of an item. The column named `Controls` has no visible title.
 * @template T
 * @typedef {Record<string, (item: T) => Child>} Columns
 */

const PAGE = 50;

/**
 * @template T
 * @param {Columns<T>} columns
 * @param {T[]} items
 */
const rows = (columns, items) =>
  items.map((item) =>
    h(
      "tr",
      {},
      Object.entries(columns).map(([name, cell]) => h("td", name === "Controls" ? "controls" : "", cell(item))),
    ),
  );

/**
 * @template T
 * @param {Columns<T>} columns
 * @param {T[]} items
 */
export function table(columns, items) {
  const title = (/** @type {string} */ name) =>
    h("th", { scope: "col" }, h("span", name === "Controls" ? "unseen" : "", name));
  const head = h("thead", {}, h("tr", {}, Object.keys(columns).map(title)));
  return h("div", "table", h("table", {}, head, h("tbody", {}, rows(columns, items))));
}

/**
 * A table of one of the API's lists, with a button that loads the next page.
 * @template T
 * @param {string} route
 * @param {Columns<T>} columns
 * @param {Child} ifEmpty
 */
export async function pagedTable(route, columns, ifEmpty) {
  let page = await get(withQuery(route, { limit: PAGE }));
  if (!page.data.length && !page.next_cursor) return ifEmpty;
  const element = table(columns, page.data);
  const more = button("Show more", async () => {
    page = await get(withQuery(route, { limit: PAGE, cursor: page.next_cursor }));
    element.querySelector("tbody")?.append(...rows(columns, page.data));
    more.hidden = !page.next_cursor;
  });
  more.hidden = !page.next_cursor;
  return h("div", "stack", element, h("div", "row", more));
}
