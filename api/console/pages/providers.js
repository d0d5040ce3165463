import { find, get, path, request } from "../client/api.js";
import { refresh } from "../router.js";
import { ask, warnOnce } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { badge } from "../ui/feedback.js";
import { fields } from "../ui/fields.js";
import { originOf } from "../ui/format.js";
import { button, empty, heading } from "../ui/parts.js";
import { NAME, SECRET, text } from "../ui/schemas.js";
import { pagedTable } from "../ui/table.js";

/** @import { Provider } from "#api" */

const KINDS = {
  openai_responses: "OpenAI Responses",
  openai_chat: "OpenAI Chat Completions",
  anthropic: "Anthropic Messages",
};
const SETTINGS = {
  kind: {
    title: "API",
    enum: Object.keys(KINDS),
    enumNames: Object.values(KINDS),
    description: "Ollama, vLLM and llama.cpp speak Chat Completions.",
  },
  base_url: text("Base URL", "What the vendor's own SDK takes. Empty is OpenAI's or Anthropic's."),
  api_key: { ...SECRET, title: "API key", description: "It is never shown again. Left empty, a stored one stays." },
  headers: {
    title: "Headers",
    description: 'Such as {"api-key": "…"}. They are never shown again. Left empty, stored ones stay.',
  },
  timeout_seconds: {
    type: "integer",
    title: "Timeout in seconds",
    description: "How long it may be silent before it is asked again. Empty is 300.",
  },
};

/** @param {Provider} [provider] If it is left out, the form adds a new one. */
function edit(provider) {
  const given = fields(
    { properties: { ...(!provider && { name: NAME }), ...SETTINGS }, required: ["name", "kind"] },
    provider,
  );
  const warn = warnOnce();
  ask(provider ? `Edit ${provider.name}` : "Add a provider", given.element, "Save", async () => {
    const { name, ...settings } = given.read();
    const route = path`providers/${name}`;
    if (!provider && (await find(route))?.shared === false)
      throw new Error(`there is already a provider named ${name}`);
    const isMoved =
      originOf(settings.base_url) !== originOf(provider?.base_url) ||
      (!settings.base_url && settings.kind !== provider?.kind);
    if (provider?.secrets?.length && isMoved && !settings.api_key && !settings.headers)
      warn("a provider that moves to another host loses its key");
    await request("PUT", route, { max_tools: provider?.max_tools, ...settings }).then(refresh);
  });
}

/** @param {string} name */
const remove = (name) =>
  ask(`Delete ${name}?`, h("p", {}, "Runs that use its models will fail."), "Delete", () =>
    request("DELETE", path`providers/${name}`).then(refresh),
  );

/** @type {import("../ui/table.js").Columns<Provider>} */
const COLUMNS = {
  Name: (it) => h("span", "row strong", it.name, it.shared && badge("shared")),
  API: (it) => KINDS[it.kind] ?? it.kind,
  "Base URL": (it) => h("span", "mono muted", it.base_url),
  Key: (it) => (it.secrets?.length ? "Stored" : !it.shared && "None"),
  Controls: (it) =>
    !it.shared && [
      button("Edit", () => get(path`providers/${it.name ?? ""}`).then(edit), "quiet"),
      button("Delete", () => remove(it.name ?? ""), "quiet danger"),
    ],
};

export async function providersPage() {
  const add = () => button("Add a provider", () => edit(), "primary");
  const lesson =
    "A provider is an account with a vendor of models, or a server of your own. A run names its model as provider/model.";
  return [
    heading("Providers", "Where runs get their models.", add()),
    await pagedTable("providers", COLUMNS, empty("providers", "No providers yet", lesson, add())),
  ];
}
