// How the console reports work that is under way, has ended or has failed.

import { Problem } from "../client/api.js";
import { fill, h } from "./dom.js";
import { sentence, spaced } from "./format.js";

/** @import { Failure } from "#api" */
/** @import { Child } from "./dom.js" */

const TOAST_MS = { good: 4000, bad: 12_000 };
const TONES = {
  good: "ok succeeded completed connected approved answered imported open active added",
  bad: "failed denied outcome_unknown removed",
  warn: "requires_action expired changed skipped",
  busy: "pending queued running connecting",
};

export const toasts = h("div", { class: "toasts", role: "status" });

/**
 * @param {string} text
 * @param {"good" | "bad"} tone
 */
export function toast(text, tone = "good") {
  const note = toasts.appendChild(h("div", `toast ${tone}`, text));
  setTimeout(() => note.remove(), TOAST_MS[tone]);
}

/** @param {unknown} error */
const describe = (error) => sentence(error instanceof Error ? error.message : String(error));

/** @param {unknown} error */
const isAbort = (error) => error instanceof DOMException && error.name === "AbortError";

/** @param {unknown} error */
export const report = (error) => void (isAbort(error) || toast(describe(error), "bad"));

/**
 * Formats a message from the gateway, showing the names between backticks as code.
 * @param {string} detail
 */
export const worded = (detail) =>
  sentence(detail)
    .split(/`([^`]+)`/)
    .map((part, place) => (place % 2 ? h("code", {}, part) : part));

/** @param {Failure & {request_id?: string}} failure */
export const failureBox = ({ code, detail, errors, request_id }) =>
  h(
    "div",
    { class: "notice bad", role: "alert" },
    h("p", {}, worded(detail)),
    errors?.map((it) => h("p", {}, h("code", {}, it.pointer || "/"), " ", it.detail)),
    h("small", {}, [code, request_id].filter(Boolean).join(" · ")),
  );

/** @param {unknown} error */
export function errorBox(error) {
  if (error instanceof Problem) return failureBox(error.failure);
  return isAbort(error) ? null : h("div", { class: "notice bad", role: "alert" }, describe(error));
}

/** @param {string} status */
export function badge(status, text = spaced(status)) {
  const [tone] = Object.entries(TONES).find(([, words]) => words.split(" ").includes(status)) ?? [""];
  return h("span", `badge ${tone}`, text);
}

export const spinner = () => h("span", { class: "spinner", role: "img", "aria-label": "Loading" });

/**
 * A part of a page that loads by itself. `load` gets a function that reloads it.
 * @param {(reload: () => Promise<void>) => Promise<Child>} load
 */
export function region(load) {
  const element = h("div", "stack", spinner());
  const reload = async () => void fill(element, await load(reload).catch(errorBox));
  reload();
  return element;
}

/**
 * Marks a button as busy during its work. It is not disabled, which would take the keyboard's focus away.
 * @param {HTMLElement} control
 * @param {() => unknown} work
 */
export async function whileBusy(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await work();
  } finally {
    control.ariaBusy = null;
  }
}
