// Reduces a JSON Schema to what one field needs to know of it.

import { isObject, objects } from "../client/json.js";

/** @import { JsonObject } from "../client/json.js" */

/**
 * Follows a local `$ref`, turns a union of constants into an `enum`, and a union with `null` into `nullable`.
 * @param {unknown} schema
 * @param {JsonObject} root
 * @returns {JsonObject}
 */
export function simplify(schema, root, steps = 8) {
  if (!isObject(schema) || !steps) return {};
  const { $ref, anyOf, oneOf, allOf, ...own } = schema;
  if (typeof $ref === "string") {
    const keys = $ref.split("/").map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
    const target = keys.reduce((it, key) => it?.[key], /** @type {JsonObject} */ ({ "#": root }));
    // A definition's title names the type, and not the property.
    return { ...simplify(target, root, steps - 1), title: undefined, ...own };
  }
  const [all, types] = [objects(anyOf ?? oneOf ?? allOf), [own.type].flat()];
  const [choices, others] = [all.filter((it) => it.type !== "null"), types.filter((type) => type !== "null")];
  const nullable = choices.length < all.length || others.length < types.length;
  if (choices.length && choices.every((choice) => "const" in choice)) {
    return { ...own, nullable, enum: choices.map((it) => it.const), enumNames: choices.map((it) => it.title) };
  }
  if (choices.length === 1 && !own.properties) return { ...simplify(choices[0], root, steps - 1), nullable, ...own };
  return { ...own, nullable, type: others.length === 1 ? others[0] : undefined };
}
