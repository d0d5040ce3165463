// Requests to the gateway's public API.

import { parse } from "./json.js";
import { acting, recall } from "./session.js";

/** @import { Failure } from "#api" */
/** @typedef {{body?: unknown, signal?: AbortSignal, headers?: Record<string, string>}} Options */

/** Where the gateway is, under whatever prefix a proxy has put it. */
export const ROOT = new URL("../..", import.meta.url);

export class Problem extends Error {
  /** @param {Failure & {request_id?: string}} failure */
  constructor(failure) {
    super(failure.detail);
    this.failure = failure;
  }
}

/**
 * A template tag for paths. It encodes each value as one path segment.
 * @param {TemplateStringsArray} parts
 * @param {string[]} values
 */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/**
 * @param {string} route
 * @param {Record<string, string | number | null | undefined>} query Empty values are left out.
 */
export function withQuery(route, query) {
  const given = new URLSearchParams(Object.entries(query).flatMap(([key, it]) => (it ? [[key, String(it)]] : [])));
  return given.size ? `${route}${route.includes("?") ? "&" : "?"}${given}` : route;
}

/**
 * `fetch` sends each character of a header as one byte, and the gateway reads UTF-8.
 * @param {string} text
 */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/**
 * @param {string} method
 * @param {string} route The path after `/v1/`.
 * @param {Options} [options]
 */
export async function send(method, route, { body, signal, headers = {} } = {}) {
  const all = [["Authorization", `Bearer ${recall("token")}`], ...acting(), ...Object.entries(headers)];
  const response = await fetch(new URL(`v1/${route}`, ROOT), {
    method,
    signal,
    headers: Object.fromEntries(all.map(([name, value]) => [name, asBytes(value)])),
    body: body instanceof Blob ? body : JSON.stringify(body),
  }).catch((error) => {
    const detail = "the gateway cannot be reached";
    throw signal?.aborted ? error : new Problem({ code: "unreachable", detail, retryable: true });
  });
  if (response.ok) return response;
  const detail = `the answer was ${response.status} ${response.statusText}`;
  throw new Problem(
    await response
      .text()
      .then(parse)
      .catch(() => ({ code: "unreachable", detail, retryable: true })),
  );
}

/**
 * @param {string} method
 * @param {string} route
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function request(method, route, body) {
  return parse((await (await send(method, route, { body })).text()) || "null");
}

/** @param {string} route */
export const get = (route) => request("GET", route);

/**
 * Returns null if the object does not exist.
 * @param {string} route
 */
export const find = (route) =>
  get(route).catch((error) => (error.failure?.code === "not_found" ? null : Promise.reject(error)));

/**
 * Fetches all pages of a list and joins them.
 * @param {string} route
 * @returns {Promise<{data: any[], errors: any[]}>}
 */
export async function getAll(route, limit = 1000) {
  /** @type {any[]} */
  const pages = [];
  do pages.push(await get(withQuery(route, { limit, cursor: pages.at(-1)?.next_cursor })));
  while (pages.at(-1).next_cursor);
  return { data: pages.flatMap((page) => page.data), errors: pages[0].errors ?? [] };
}
