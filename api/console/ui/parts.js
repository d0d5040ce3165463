// The pieces that pages are made of.

import { pretty } from "../client/json.js";
import { fill, h } from "./dom.js";
import { report, toast, whileBusy } from "./feedback.js";
import { count, fromNow, number } from "./format.js";
import { icon } from "./icons.js";

/** @import { Child } from "./dom.js" */
/** @import { Icon } from "./icons.js" */

/** Long texts are truncated, because a browser takes seconds to lay out several megabytes. */
const SHOWN_CHARACTERS = 100_000;

/**
 * @param {Child} label
 * @param {() => unknown} work Its failure is reported.
 */
export function button(label, work, kind = "") {
  const element = h("button", { type: "button", class: kind }, label);
  element.onclick = () => whileBusy(element, work).catch(report);
  return element;
}

/**
 * @param {Child} label
 * @param {string} route
 */
export const link = (label, route, kind = "") => h("a", { href: `#/${route}`, class: kind }, label);

/**
 * @param {string} label
 * @param {() => string} text
 */
export const copyButton = (label, text) =>
  button(label, async () => {
    if (!isSecureContext) return void prompt("Copy this:", text());
    await navigator.clipboard.writeText(text());
    toast("Copied");
  });

/**
 * @param {Child} title
 * @param {Child} lead
 * @param {Child[]} controls
 */
export const heading = (title, lead, ...controls) =>
  h(
    "header",
    "heading",
    h("div", {}, h("h1", { tabindex: -1 }, title), h("p", "muted", lead)),
    h("div", "row", ...controls),
  );

/**
 * @param {string} title
 * @param {Child} content
 * @param {Child[]} controls
 */
export const card = (title, content, ...controls) =>
  h(
    "section",
    { class: "card stack", "aria-label": title },
    h("header", "row spread", h("h2", {}, title), h("div", "row", ...controls)),
    content,
  );

/**
 * The placeholder for an empty list.
 * @param {Icon} name
 * @param {string} title
 * @param {string} lesson
 * @param {Child[]} steps
 */
export const empty = (name, title, lesson, ...steps) =>
  h("div", "empty", icon(name), h("h2", {}, title), h("p", "muted", lesson), h("div", "row", ...steps));

/** @param {string | null | undefined} at */
export const time = (at) => at && h("time", { datetime: at, title: new Date(at).toLocaleString() }, fromNow(at));

/** @param {Record<string, Child>} pairs Those without a value are left out. */
export const facts = (pairs) =>
  h(
    "dl",
    "facts",
    Object.entries(pairs).map(([name, it]) => (it || it === 0) && [h("dt", {}, name), h("dd", {}, it)]),
  );

/** @param {string} text */
export function code(text) {
  const block = h("pre", { tabindex: 0 }, text.slice(0, SHOWN_CHARACTERS));
  if (text.length <= SHOWN_CHARACTERS) return block;
  const note = `These are the first ${number(SHOWN_CHARACTERS)} of ${count(text.length, "character")}.`;
  return h(
    "div",
    "stack",
    block,
    h(
      "div",
      "row",
      h("span", "muted", note),
      copyButton("Copy all", () => text),
    ),
  );
}

/** @param {unknown} value */
export const json = (value) => code(pretty(value));

/**
 * A collapsible section, whose content is built when it is first opened.
 * @param {Child} summary
 * @param {() => Child} content
 */
export function disclosure(summary, content) {
  const details = h("details", {}, h("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(h("div", "stack", content())), { once: true });
  return details;
}

/** @param {Record<string, () => Child>} views One view is shown at a time, starting with the first. */
export function switcher(views) {
  const [shown, choices] = [h("div", "stack"), h("div", { class: "choices", role: "group" })];
  const show = (/** @type {string} */ name) => {
    fill(shown, views[name]());
    for (const choice of choices.children) choice.ariaPressed = String(choice.textContent === name);
  };
  fill(
    choices,
    Object.keys(views).map((name) => button(name, () => show(name))),
  );
  show(Object.keys(views)[0]);
  return h("div", "stack", choices, shown);
}
