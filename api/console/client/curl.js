// A request as a command for a POSIX shell. It has `$TOOLWAY_KEY` in place of the token.

import { ROOT } from "./api.js";
import { acting } from "./session.js";

/** @param {string} text */
const quote = (text) => `'${text.replaceAll("'", String.raw`'\''`)}'`;

/**
 * @param {string} route
 * @param {unknown} [body] If it is given, the request is a POST.
 */
export function curl(route, body) {
  return [
    `curl ${quote(new URL(`v1/${route}`, ROOT).href)}`,
    '-H "Authorization: Bearer $TOOLWAY_KEY"',
    ...acting().map(([name, value]) => `-H ${quote(`${name}: ${value}`)}`),
    ...(body === undefined ? [] : [`-d ${quote(JSON.stringify(body))}`]),
  ].join(" \\\n  ");
}
