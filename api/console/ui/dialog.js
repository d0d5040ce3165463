// Modal dialogs, and the forms that they and the pages submit.

import { fill, h, newId } from "./dom.js";
import { errorBox, whileBusy } from "./feedback.js";
import { button } from "./parts.js";

/** @import { Child } from "./dom.js" */

/**
 * Builds a form. If `submit` fails, the form shows the error and keeps what was typed.
 * @param {Child} fields
 * @param {string} verb
 * @param {() => unknown} submit
 * @param {Child[]} others More buttons.
 */
export function form(fields, verb, submit, ...others) {
  const [outcome, main] = [h("div"), h("button", /^(Delete|Revoke)/.test(verb) ? "primary danger" : "primary", verb)];
  const onsubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    fill(outcome);
    whileBusy(main, submit).catch((error) => {
      fill(outcome, errorBox(error));
      main.scrollIntoView({ block: "nearest" });
    });
  };
  const element = h(
    "form",
    { class: "stack", autocomplete: "off", onsubmit },
    fields,
    outcome,
    h("div", "row", main, ...others),
  );
  // Open the section around an invalid field, because the browser shows no validation message inside a closed one.
  const reveal = (/** @type {Event} */ event) => {
    for (const part of event.composedPath()) if (part instanceof HTMLDetailsElement) part.open = true;
  };
  element.addEventListener("invalid", reveal, { capture: true });
  return element;
}

/** Returns a function that throws a warning the first time a form is submitted, and lets later submissions through. */
export function warnOnce() {
  let isWarned = false;
  return (/** @type {string} */ warning) => {
    if (isWarned) return;
    isWarned = true;
    throw new Error(`${warning}. Save again to go ahead`);
  };
}

/**
 * @param {string} title
 * @param {(close: () => void) => Child} content
 */
export function dialog(title, content) {
  const id = newId();
  /** @type {HTMLDialogElement} */
  const element = h("dialog", { "aria-labelledby": id, onclose: () => element.remove() });
  document.body.append(
    fill(
      element,
      h(
        "div",
        "stack",
        h("h2", { id }, title),
        content(() => element.close()),
      ),
    ),
  );
  element.showModal();
}

/**
 * @param {string} title
 * @param {Child} content
 */
export const show = (title, content) => dialog(title, (close) => [content, h("div", "row", button("Close", close))]);

/**
 * A dialog that closes once `submit` has succeeded.
 * @param {string} title
 * @param {Child} fields
 * @param {string} verb
 * @param {() => unknown} submit
 */
export const ask = (title, fields, verb, submit) =>
  dialog(title, (close) => form(fields, verb, async () => (await submit(), close()), button("Cancel", close)));
