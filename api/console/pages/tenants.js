import { find, path, request } from "../client/api.js";
import { changes } from "../client/json.js";
import { me, remember } from "../client/session.js";
import { refresh } from "../router.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { badge } from "../ui/feedback.js";
import { fields } from "../ui/fields.js";
import { number, sentence, spaced } from "../ui/format.js";
import { button, empty, heading, time } from "../ui/parts.js";
import { NAME, text, texts } from "../ui/schemas.js";
import { pagedTable } from "../ui/table.js";

/** @import { Tenant } from "#api" */

const COUNTS = [
  "requests_per_second",
  "concurrent_calls",
  "concurrent_runs",
  "sessions",
  "servers",
  "tokens_per_month",
];
const LIMITS = {
  ...Object.fromEntries(COUNTS.map((name) => [name, { type: "integer", title: sentence(spaced(name)) }])),
  usd_per_month: { type: "number", title: "US dollars per month" },
};
const SETTINGS = {
  limits: {
    title: "Limits",
    description: "One that is left empty does not apply.",
    properties: { ...LIMITS, per_user: { title: "For each end user", properties: LIMITS } },
  },
  retention_days: { type: "integer", title: "Days for which calls and runs are kept", default: 30 },
  return_urls: texts("Return URLs", "The pages to which an OAuth login may come back."),
  egress_allow: texts("Private addresses that it may reach", "Hosts and CIDR ranges."),
  disabled: { type: "boolean", title: "Disabled", enumNames: ["Yes", "No"] },
};

/** @param {string} name An empty name selects the first tenant. */
function actFor(name) {
  remember("tenant", name);
  remember("user", "");
  location.reload();
}

/** @param {Tenant} [tenant] If it is left out, the form adds a new one. */
function edit(tenant) {
  const given = fields({ properties: { ...(!tenant && { name: NAME }), ...SETTINGS }, required: ["name"] }, tenant);
  ask(tenant ? `Edit ${tenant.name}` : "Add a tenant", given.element, "Save", async () => {
    const { name, ...settings } = given.read();
    const route = path`tenants/${name}`;
    if (tenant) await request("PATCH", route, changes(tenant, given.read()));
    else if (await find(route)) throw new Error(`there is already a tenant named ${name}`);
    else await request("PUT", route, settings);
    await (me.tenant ? refresh() : actFor(name));
  });
}

/** @param {string} name */
function remove(name) {
  const given = fields({ properties: { name: text(`Type ${name} to confirm`) }, required: ["name"] });
  const warning = h("p", {}, "This erases its servers, credentials, keys, calls, runs and audit log, for good.");
  ask(`Delete ${name}?`, [warning, given.element], "Delete", async () => {
    if (given.read().name !== name) throw new Error("that is not its name");
    await request("DELETE", path`tenants/${name}`);
    await (name === me.tenant ? actFor("") : refresh());
  });
}

/** @type {import("../ui/table.js").Columns<Tenant>} */
const COLUMNS = {
  Name: (it) => h("span", "strong", it.name),
  State: (it) => badge(it.disabled ? "disabled" : "active"),
  Limits: (it) =>
    Object.entries(it.limits ?? {})
      .flatMap(([name, most]) => (typeof most === "number" ? `${number(most)} ${spaced(name)}` : []))
      .join(", "),
  Created: (it) => time(it.created_at),
  Controls: ({ name = "", ...rest }) => [
    name !== me.tenant && button("Act for it", () => actFor(name), "quiet"),
    button("Edit", () => edit({ name, ...rest }), "quiet"),
    button("Delete", () => remove(name), "quiet danger"),
  ],
};

export async function tenantsPage() {
  const add = () => button("Add a tenant", () => edit(), "primary");
  const lesson = "A tenant is one of your customers or teams, with servers, keys and data that no other can see.";
  return [
    heading("Tenants", "Everyone who uses this gateway.", add()),
    await pagedTable("tenants", COLUMNS, empty("tenants", "No tenants yet", lesson, add())),
  ];
}
