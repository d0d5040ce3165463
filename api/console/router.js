// Shows the page that the address's fragment names, such as `#/servers/demo` or `#/calls?status=failed`.

import { fill, h } from "./ui/dom.js";
import { errorBox, spinner } from "./ui/feedback.js";

/** @import { Child } from "./ui/dom.js" */

/**
 * @typedef {object} Visit
 * @property {string} section The first segment.
 * @property {string} id The second segment, or an empty string.
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal Fires when the page is left.
 */
/** @typedef {(visit: Visit) => Promise<Child>} Page */

const SPINNER_DELAY_MS = 200;

export const view = h("main");
let leaving = new AbortController();
/** @type {Page} */
let choose;

/** Loads the page again. */
export async function refresh() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const url = new URL(`page:${location.hash.replace(/^#\/?/, "")}`);
  const slow = setTimeout(() => signal.aborted || fill(view, spinner()), SPINNER_DELAY_MS);
  const load = async () => {
    const [section, id = ""] = url.pathname.split("/").map(decodeURIComponent);
    return choose({ section, id, query: url.searchParams, signal });
  };
  const content = await load().catch(errorBox);
  clearTimeout(slow);
  if (signal.aborted) return;
  const title = fill(view, content).querySelector("h1");
  document.title = [title?.textContent, "Toolway"].filter(Boolean).join(" · ");
  /** @type {HTMLElement | null} */ (view.querySelector("[autofocus]") ?? title)?.focus();
}

/** @param {string} route */
export function go(route) {
  history.pushState(null, "", `#/${route}`);
  return refresh();
}

/** @param {Page} page Renders whichever page the address names. */
export function route(page) {
  choose = page;
  onhashchange = () => {
    document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
    refresh();
  };
  return refresh();
}
