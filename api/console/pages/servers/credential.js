// The credential that the tenant, or the end user whom the console acts as, has at a server.

import { find, getAll, path, request } from "../../client/api.js";
import { beginLogin } from "../../client/login.js";
import { me } from "../../client/session.js";
import { ask } from "../../ui/dialog.js";
import { h } from "../../ui/dom.js";
import { badge, region } from "../../ui/feedback.js";
import { fields } from "../../ui/fields.js";
import { button, card, facts, time } from "../../ui/parts.js";
import { SECRET } from "../../ui/schemas.js";
import { variablesOf } from "./settings.js";

/** @import { Credential, Server } from "#api" */

/**
 * The form fields for a credential that is typed in, or undefined if the server takes no such credential.
 * @param {Server} server
 */
async function typedCredential(server) {
  if (server.auth?.type === "bearer") return { token: { ...SECRET, title: "Token", description: undefined } };
  if (server.auth?.type === "headers")
    return { headers: { title: "Headers", description: 'Such as {"X-Api-Key": "…"}.' } };
  const template = server.template && (await getAll("templates")).data.find((it) => it.name === server.template);
  const variables = variablesOf(template, true);
  return Object.keys(variables.properties).length ? { variables: { ...variables, title: "Variables" } } : undefined;
}

/**
 * @param {Server} server
 * @param {() => unknown} onChange
 */
export async function credentialCard(server, onChange) {
  const [name, properties] = [server.name ?? "", await typedCredential(server)];
  if (!properties && server.auth?.type !== "oauth") return null;
  if ((server.auth?.per_user || server.template) && !me.user) {
    return card(
      "Credential",
      h(
        "p",
        "muted",
        "Each end user has their own. To see or connect one, choose that user at the top of the sidebar.",
      ),
    );
  }
  const route = path`servers/${name}/credential`;
  return card(
    "Credential",
    region(async (reload) => {
      /** @type {Credential | null} */
      const stored = await find(route);
      const changed = () => (onChange(), reload());
      const type = () => {
        const given = fields({ properties, required: Object.keys(properties ?? {}) });
        ask(`Credential for ${name}`, given.element, "Save", () => request("PUT", route, given.read()).then(changed));
      };
      const isInSettings = !me.user && server.secrets?.some((it) => /^auth\.(token|headers)/.test(it));
      return [
        stored
          ? facts({
              State: badge(stored.state),
              Why: stored.detail,
              Scopes: stored.scopes.join(" "),
              Expires: time(stored.expires_at),
            })
          : h(
              "p",
              "muted",
              isInSettings
                ? "The one in the server's settings is in use."
                : `${me.user ?? "This tenant"} has none yet.`,
            ),
        h(
          "div",
          "row",
          properties
            ? button("Set a credential", type)
            : button(stored ? "Sign in again" : "Connect", () => beginLogin(name), stored ? "" : "primary"),
          stored && button("Remove", () => request("DELETE", route).then(changed), "danger"),
        ),
      ];
    }),
  );
}
