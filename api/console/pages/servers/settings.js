// The form that adds or edits a server.

import { find, getAll, path, request } from "../../client/api.js";
import { changes, pretty } from "../../client/json.js";
import { me } from "../../client/session.js";
import { go } from "../../router.js";
import { ask, warnOnce } from "../../ui/dialog.js";
import { fill, h } from "../../ui/dom.js";
import { fields } from "../../ui/fields.js";
import { originOf } from "../../ui/format.js";
import { NAME, SECRET, text, texts } from "../../ui/schemas.js";

/** @import { Server, Template } from "#api" */
/** @import { JsonObject } from "../../client/json.js" */

const OAUTH_CLIENT = {
  client_id: text("Client id"),
  client_secret: { ...SECRET, title: "Client secret" },
  scopes: texts("Scopes"),
  token_endpoint: text("Token endpoint", "Only where discovery fails."),
};
/** @type {Record<string, JsonObject>} */
const AUTH = {
  bearer: { token: { ...SECRET, title: "Token" } },
  headers: { headers: { title: "Headers", description: 'Such as {"X-Api-Key": "…"}. They are never shown again.' } },
  oauth: {
    ...OAUTH_CLIENT,
    authorization_endpoint: text("Authorization endpoint", "Together with the token endpoint."),
    revocation_endpoint: text("Revocation endpoint"),
  },
  client_credentials: OAUTH_CLIENT,
  identity: {},
};
const BASE_URL = text("Base URL", "Only in place of the description's.");
const RULES = {
  require_approval: texts("Tools that need an approval", "Patterns, such as delete_* or *."),
  disabled_tools: texts("Tools that are switched off"),
  retry_safe: texts("Tools that are safe to send again"),
  client_features: { ...texts("What the server may ask for"), items: { enum: ["elicitation", "sampling", "roots"] } },
  timeout_seconds: { type: "integer", title: "Timeout in seconds", default: 60 },
  disabled: { type: "boolean", title: "Disabled", enumNames: ["Yes", "No"] },
};

/** @param {Server} server */
export const placeOf = (server) =>
  server.url ??
  (server.openapi && `OpenAPI ${typeof server.openapi === "string" ? server.openapi : server.openapi.base_url}`) ??
  (server.command && [server.command, ...(server.args ?? [])].join(" ")) ??
  (server.template && `template ${server.template}`) ??
  (server.builtin && `built-in ${server.builtin}`) ??
  (server.tools && `toolset of ${[...new Set(server.tools.map((it) => it.tool.split(".")[0]))].join(", ")}`) ??
  "";

/**
 * The variables of a template that the tenant fills, or that each user does.
 * @param {Template | undefined} template
 * @param {boolean} perUser
 */
export function variablesOf(template, perUser) {
  const own = Object.entries(template?.variables ?? {}).filter(([, it]) => Boolean(it.per_user) === perUser);
  return {
    properties: Object.fromEntries(own.map(([name, it]) => [name, { ...SECRET, description: it.description }])),
  };
}

/**
 * The form fields that apply, given the choices made so far.
 * @param {JsonObject} chosen
 * @param {Template[]} templates
 * @returns {JsonObject}
 */
function placeFields({ kind, auth_type, template }, templates) {
  if (kind === "builtin") return { builtin: text("Built-in server", undefined, "demo") };
  if (kind === "tools") return { tools: { title: "Tools", description: 'Such as [{"tool": "wiki.*"}].' } };
  if (kind === "command") return { command: text("Command"), args: texts("Arguments"), env: { title: "Environment" } };
  if (kind === "template") {
    const variables = variablesOf(
      templates.find((it) => it.name === template),
      false,
    ).properties;
    const named = Object.entries(variables).map(([name, it]) => [`variable ${name}`, { ...it, title: name }]);
    return { template: { title: "Template", enum: templates.map((it) => it.name) }, ...Object.fromEntries(named) };
  }
  const enumNames = [
    "None",
    "Bearer token",
    "Headers",
    "OAuth login",
    "OAuth client credentials",
    "The caller's identity",
  ];
  const per_user = {
    type: "boolean",
    title: "Whose",
    enumNames: ["Each end user brings their own", "One for the tenant"],
  };
  return {
    ...(kind === "openapi" && { openapi: text("Description", "The URL of its OpenAPI file, in JSON or YAML.") }),
    url: kind === "url" ? text("URL", undefined, "https://example.com/mcp") : BASE_URL,
    auth_type: { title: "Credential", enum: ["none", ...Object.keys(AUTH)], enumNames },
    ...(["bearer", "headers", "oauth"].includes(auth_type) && { per_user }),
    ...AUTH[auth_type],
  };
}

/**
 * The settings that the form's values stand for.
 * @param {JsonObject} values
 * @param {string[]} shown The names of its fields.
 */
function settingsOf(values, shown) {
  const pick = (/** @type {string[]} */ names) =>
    Object.fromEntries(names.filter((it) => shown.includes(it)).map((it) => [it, values[it]]));
  const type = shown.includes("auth_type") && AUTH[values.auth_type] && values.auth_type;
  const variables = shown
    .filter((it) => it.startsWith("variable ") && values[it])
    .map((it) => [it.slice(9), values[it]]);
  return {
    ...pick(["url", "openapi", "template", "command", "args", "env", "builtin", "tools"]),
    auth: type ? { type, ...pick(["per_user", ...Object.keys(AUTH[type])]) } : undefined,
    variables: variables.length ? Object.fromEntries(variables) : undefined,
  };
}

/**
 * The settings that decide who receives a server's secrets. Stored secrets and credentials are bound to them.
 * @param {JsonObject} settings
 */
const identity = ({ url, openapi, template, command, auth }) =>
  pretty([
    originOf(url ?? openapi),
    template,
    command,
    auth?.type,
    auth?.client_id,
    auth?.token_endpoint,
    auth?.revocation_endpoint,
  ]);

/** @param {Server} [server] If it is left out, the form adds a new one. */
export async function editServer(server) {
  /** @type {Template[]} */
  const templates = (await getAll("templates")).data;
  const kinds = {
    url: "A URL",
    openapi: "An OpenAPI service",
    ...(templates.length > 0 && { template: "A template" }),
    ...(me.operator && { command: "A command" }),
    tools: "A toolset",
    builtin: "Built in",
  };
  const kind = { title: "Kind", enum: Object.keys(kinds), enumNames: Object.values(kinds) };
  const [place, rules] = [
    h("div"),
    fields({ properties: RULES }, Object.fromEntries(Object.entries(server ?? {}).filter(([name]) => name in RULES))),
  ];
  /** @param {JsonObject} values */
  const draw = (values) => {
    const properties = { ...(!server && { name: NAME, kind }), ...placeFields(values, templates) };
    const made = fields({ properties, required: ["name", "kind", values.kind, "auth_type", "per_user"] }, values);
    fill(place, made.element);
    return { shown: Object.keys(properties), ...made };
  };
  // An inline description has no field, so an edit leaves it as it is.
  const isInline = typeof server?.openapi === "object";
  const named = ["openapi", "template", "command", "builtin", "tools"].find((it) => it in (server ?? {}));
  const own = isInline ? "inline" : (named ?? "url");
  let form = draw({ per_user: false, ...server, ...server?.auth, kind: own, auth_type: server?.auth?.type ?? "none" });
  place.onchange = ({ target }) => {
    const at = [...place.querySelectorAll("select")].indexOf(/** @type {HTMLSelectElement} */ (target));
    if (at < 0) return;
    form = draw({ kind: own, ...form.read() });
    place.querySelectorAll("select")[at].focus();
  };
  /** @type {HTMLElement[]} */
  const content = [place, h("details", {}, h("summary", {}, "Approvals, timeout and more"), rules.element)];
  const read = () => ({ ...rules.read(), ...settingsOf(form.read(), form.shown) });
  const [before, warn] = [read(), warnOnce()];
  if (server?.secrets?.length)
    content.unshift(h("p", "muted", `Stored, and kept unless you replace them: ${server.secrets.join(", ")}`));
  ask(server ? `Edit ${server.name}` : "Add a server", content, "Save", async () => {
    const [{ name }, after] = [form.read(), read()];
    const route = path`servers/${name}`;
    if (server) {
      const patch = changes(before, after);
      if (identity(before) !== identity(after))
        warn(
          "this change sets the server's secrets and every user's credential aside; undo it within 7 days to get them back",
        );
      if (patch.auth?.type)
        patch.auth = { token: null, headers: null, client_secret: null, authorization_params: null, ...patch.auth };
      await request("PATCH", route, patch);
    } else if ((await find(route))?.shared === false) throw new Error(`there is already a server named ${name}`);
    else await request("PUT", route, after);
    await go(route);
  });
}
