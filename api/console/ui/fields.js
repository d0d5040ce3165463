// The fields for a value, made from its JSON Schema. What no field can express is typed as JSON.

import { isObject, parse, plain, pretty } from "../client/json.js";
import { fill, h, newId } from "./dom.js";
import { button, disclosure } from "./parts.js";
import { simplify } from "./simplify.js";

/** @import { JsonObject } from "../client/json.js" */
/** @typedef {{element: HTMLElement, read: () => any}} Field `read` gives undefined if the field is empty. */
/** @typedef {{name: string, required: boolean, root: JsonObject, depth: number}} Place */

/** Depth is limited because schemas are untrusted, and may refer to themselves. */
const MAX_DEPTH = 4;
const MAX_PROPERTIES = 200;
const MAX_CHOICES = 2000;
const NUMBER = String.raw`\s*-?(0|[1-9]\d*)(\.\d+)?([eE][+\-]?\d+)?\s*`;

/**
 * @param {unknown[]} values
 * @param {unknown} names
 * @param {unknown} value
 * @param {boolean} required
 */
function select(values, names, value, required) {
  const chosen = values.findIndex((it) => pretty(it) === pretty(value));
  const option = (/** @type {unknown} */ it, /** @type {number} */ place) =>
    h("option", { value: place, selected: place === chosen }, plain((Array.isArray(names) && names[place]) || it));
  const blank = (!required || chosen < 0) && h("option", { value: false }, "");
  const element = h("select", {}, blank, values.map(option));
  return { element, read: () => (element.value ? values[Number(element.value)] : undefined) };
}

/**
 * A text area in which Enter submits the form, and Shift+Enter starts a new line.
 * @param {string} text
 */
export function textArea(text) {
  const element = h("textarea", { rows: 1 }, text);
  element.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.form?.requestSubmit();
  };
  return element;
}

/**
 * @param {unknown} value
 * @returns {Field}
 */
export function jsonField(value, label = "JSON") {
  const element = h("textarea", { class: "code", rows: 3, spellcheck: "false", placeholder: "JSON" }, pretty(value));
  const read = () => {
    try {
      return element.value.trim() ? parse(element.value) : undefined;
    } catch (cause) {
      element.focus();
      throw new Error(`${label} is not valid JSON: ${/** @type {Error} */ (cause).message}`, { cause });
    }
  };
  element.ariaLabel = label;
  return { element, read };
}

/**
 * @param {JsonObject} schema
 * @param {unknown} value
 * @param {Place} place
 * @returns {Field}
 */
function control(schema, value, { name, required }) {
  const values = schema.type === "boolean" ? [true, false] : schema.enum;
  if (Array.isArray(values) && values.length <= MAX_CHOICES) {
    return select(values, schema.enumNames, value ?? (required ? schema.default : undefined), required);
  }
  const isNumber = schema.type === "number" || schema.type === "integer";
  if (!isNumber && schema.type !== "string") return jsonField(value, name);
  const element = isNumber
    ? h("input", { value: plain(value), pattern: NUMBER, inputmode: "decimal", title: "A number, such as 1.5" })
    : schema.format === "password"
      ? h("input", { type: "password", value: plain(value), autocomplete: "new-password" })
      : textArea(plain(value));
  element.placeholder = plain(
    schema.default ?? schema.examples?.[0] ?? (schema.format === "password" ? "" : schema.format),
  );
  element.spellcheck = false;
  return { element, read: () => (!element.value ? undefined : isNumber ? parse(element.value) : element.value) };
}

/**
 * Makes a field return its original value until it is edited, because an input cannot represent `null` or an empty
 * string.
 * @param {unknown} value
 * @param {Field} field
 * @returns {Field}
 */
function untouched(value, { element, read }) {
  let isEdited = value === undefined;
  element.addEventListener("input", () => (isEdited = true));
  return { element, read: () => (isEdited ? read() : value) };
}

/**
 * @param {JsonObject} schema
 * @param {unknown} values
 * @param {Place} place
 * @returns {Field}
 */
function list(schema, values, place) {
  const [items, element] = [new Set(/** @type {Field[]} */ ([])), h("div", "stack tight")];
  const add = (/** @type {unknown} */ value) => {
    const item = untouched(
      value,
      field(schema.items, value, { ...place, name: "Item", required: false, depth: place.depth + 1 }),
    );
    const remove = () => {
      items.delete(item);
      row.remove();
      element.dispatchEvent(new Event("input", { bubbles: true }));
      more.focus();
    };
    const row = h("div", "item", item.element, button("Remove", remove, "quiet"));
    items.add(item);
    more.before(row);
    return row;
  };
  const more = button("Add an item", () =>
    /** @type {HTMLElement} */ (add(undefined).querySelector("input, select, textarea"))?.focus(),
  );
  fill(element, more);
  if (Array.isArray(values)) values.forEach(add);
  const read = () => [...items].map((item) => item.read()).filter((value) => value !== undefined);
  return { element, read: () => (read().length || place.required ? read() : undefined) };
}

/**
 * Members of `value` that the schema does not name are kept.
 * @param {JsonObject} schema
 * @param {unknown} value
 * @param {Place} place
 * @returns {Field}
 */
function members(schema, value, place) {
  const given = isObject(value) ? value : {};
  const fields = Object.entries(schema.properties).map(([name, property]) => {
    // No field of an optional object is required, so that the object can be left empty.
    const isListed = Array.isArray(schema.required) && schema.required.includes(name);
    const own = Object.hasOwn(given, name) ? given[name] : undefined;
    const { nullable, type } = simplify(property, place.root);
    const ifEmpty = !isListed ? undefined : nullable ? null : type === "array" ? [] : undefined;
    const required = place.required && isListed && !nullable;
    return {
      name,
      ifEmpty,
      ...untouched(own, field(property, own ?? undefined, { ...place, name, required, depth: place.depth + 1 })),
    };
  });
  const read = () => {
    const values = new Map([
      ...Object.entries(given),
      ...fields.map((it) => /** @type {const} */ ([it.name, it.read()])),
    ]);
    if (!place.required && [...values.values()].every((value) => value === undefined)) return;
    for (const { name, ifEmpty } of fields) if (values.get(name) === undefined) values.set(name, ifEmpty);
    return Object.fromEntries([...values].filter(([, value]) => value !== undefined));
  };
  return {
    element: h(
      "div",
      "stack",
      fields.map((it) => it.element),
    ),
    read,
  };
}

/** @param {JsonObject} schema */
const hasMembers = (schema) => isObject(schema.properties) && Object.keys(schema.properties).length <= MAX_PROPERTIES;

/**
 * An optional object's fields are made when it is opened, since a few `$ref`s can expand to millions of fields.
 * @param {JsonObject} schema
 * @param {unknown} value
 * @param {Place} place
 * @returns {Field}
 */
function nested(schema, value, place) {
  if (value !== undefined || place.name === "Item" || (place.required && place.depth < 2))
    return members(schema, value, place);
  /** @type {Field | undefined} */
  let inner;
  return {
    element: disclosure("Fill in", () => (inner = members(schema, value, place)).element),
    read: () => inner?.read(),
  };
}

/**
 * @param {unknown} written
 * @param {unknown} value
 * @param {Place} place
 * @returns {Field}
 */
function field(written, value, place) {
  const [schema, id] = [simplify(written, place.root), newId()];
  const title = [
    plain(schema.title ?? place.name),
    place.required && h("span", { class: "required", "aria-hidden": "true" }, " *"),
  ];
  const help = schema.description && h("small", { id: `${id}-help` }, plain(schema.description));
  const group =
    place.depth >= MAX_DEPTH
      ? null
      : schema.type === "array" && isObject(schema.items)
        ? list(schema, value, place)
        : hasMembers(schema) && Object.keys(schema.properties).length
          ? nested(schema, value, place)
          : null;
  if (group) return { element: h("fieldset", {}, h("legend", {}, title), help, group.element), read: group.read };
  const { element, read } = control(schema, value, place);
  Object.assign(element, { id, required: place.required && value !== "", ariaLabel: null });
  if (help) element.setAttribute("aria-describedby", help.id);
  return { element: h("div", "field", h("label", { for: id }, title), element, help), read };
}

/**
 * The fields of an object.
 * @param {unknown} written
 * @param {unknown} [value]
 * @returns {Field}
 */
export function fields(written, value) {
  const root = isObject(written) ? written : {};
  const schema = simplify(root, root);
  if (hasMembers(schema)) return members(schema, value, { name: "", required: true, root, depth: 0 });
  return jsonField(value ?? {}, "Arguments");
}
