// Builds elements. A string always becomes a text node, so nothing that a server or a model writes is ever markup.

/** @typedef {Node | string | number | null | undefined | false} Leaf */
/** @typedef {{[place: number]: Child, length: number}} Children */
/** @typedef {Leaf | Children} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * Replaces an element's children.
 * @template {Element} E
 * @param {E} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const shown = /** @type {unknown[]} */ (children).flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...shown.map((child) => (child instanceof Node ? child : String(child))));
  return element;
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes `onclick` and the like are listeners.
 */
function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : String(value));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} attributes A string sets the element's class.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = set(document.createElement(tag), typeof attributes === "string" ? { class: attributes } : attributes);
  return fill(element, ...children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export const svg = (tag, attributes, ...children) =>
  fill(set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes), ...children);

let serial = 0;

export const newId = () => `e${++serial}`;
