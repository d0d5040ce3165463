// Shows the content of a tool result, a resource or a prompt: as text, images and sound, or as JSON.

import { isObject, objects, plain } from "../client/json.js";
import { h } from "./dom.js";
import { code, json, switcher } from "./parts.js";

/** @import { JsonObject } from "../client/json.js" */

/**
 * Shows an image, audio or a download link. SVG is safe here, because an `img` element never runs scripts.
 * @param {string} type
 * @param {string} base64
 */
function media(type, base64) {
  const src = `data:${type};base64,${base64}`;
  if (/^image\/[\w.+-]+$/.test(type)) return h("img", { class: "media", src, alt: `An image (${type})` });
  if (/^audio\/[\w.+-]+$/.test(type)) return h("audio", { src, controls: true });
  const href = `data:application/octet-stream;base64,${base64}`;
  return h("p", {}, h("a", { href, download: "content" }, `Download (${type || "unknown type"})`));
}

/**
 * @param {JsonObject} part A content block, a resource's contents or a prompt's message.
 * @returns {HTMLElement}
 */
function block(part) {
  const inner = part.role ? part.content : part.resource;
  if (isObject(inner)) return h("div", "stack tight", h("small", {}, plain(part.role ?? inner.uri)), block(inner));
  if (typeof part.text === "string") return code(part.text);
  const bytes = part.data ?? part.blob;
  return typeof bytes === "string" ? media(plain(part.mimeType), bytes) : json(part);
}

/** @param {JsonObject} result */
export function resultView(result) {
  const parts = objects(result.content ?? result.contents ?? result.messages);
  return parts.length ? switcher({ Content: () => parts.map(block), JSON: () => json(result) }) : json(result);
}
