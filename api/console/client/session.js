// Who is signed in, and whom they act as. It is kept for this tab alone.

/** @import { Me, Scope } from "#api" */

/** @typedef {"token" | "tenant" | "user" | "login"} Key */

/** @param {Key} key */
export const recall = (key) => sessionStorage.getItem(`toolway.${key}`) ?? "";

/**
 * @param {Key} key
 * @param {string} value
 */
export const remember = (key, value) => sessionStorage.setItem(`toolway.${key}`, value);

/** @param {string} token */
export function signIn(token) {
  sessionStorage.clear();
  remember("token", token);
}

/** @type {Me} */
export const me = { operator: false, scopes: [] };

/** @param {Scope[]} scopes */
export const mayAny = (...scopes) => scopes.some((scope) => me.scopes.includes(scope));

/** The headers that name a tenant and an end user. */
export function acting() {
  const named = Object.entries({ "Toolway-Tenant": recall("tenant"), "Toolway-User": recall("user") });
  return named.filter(([, value]) => value);
}
