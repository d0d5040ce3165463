// JSON in which a number keeps its digits, so that an id of 64 bits is shown, approved and sent as it was written.

/** @typedef {Record<string, any>} JsonObject */

const exact = /** @type {{rawJSON?: (text: string) => unknown, isRawJSON?: (value: unknown) => boolean}} */ (JSON);

/**
 * @param {string} text
 * @returns {any}
 */
export function parse(text) {
  /** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
  const keep = (_, value, context) =>
    typeof value === "number" && context && String(value) !== context.source ? exact.rawJSON?.(context.source) : value;
  return JSON.parse(text, keep);
}

/** @param {unknown} value */
export const pretty = (value) => JSON.stringify(value, null, 2);

/**
 * Returns a string unchanged, and anything else as JSON.
 * @param {unknown} value
 */
export const plain = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

/**
 * @param {unknown} value
 * @returns {value is JsonObject}
 */
export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !exact.isRawJSON?.(value);

/**
 * Returns the objects in a list from a server. The list may be missing, or may not be an array.
 * @param {unknown} value
 * @returns {JsonObject[]}
 */
export const objects = (value) => (Array.isArray(value) ? value.filter(isObject) : []);

/**
 * The JSON merge patch that turns one object into another. Sending it instead of the whole object preserves what
 * someone else has changed meanwhile.
 * @param {JsonObject} before
 * @param {JsonObject} after
 * @returns {JsonObject}
 */
export function changes(before, after) {
  const changed = Object.keys({ ...before, ...after }).filter(
    (key) => pretty(before[key] ?? null) !== pretty(after[key] ?? null),
  );
  const change = (/** @type {string} */ key) =>
    isObject(before[key]) && isObject(after[key]) ? changes(before[key], after[key]) : (after[key] ?? null);
  return Object.fromEntries(changed.map((key) => [key, change(key)]));
}
