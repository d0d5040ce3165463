import { find, path, request } from "../client/api.js";
import { refresh } from "../router.js";
import { ask } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { badge } from "../ui/feedback.js";
import { fields } from "../ui/fields.js";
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
  api_key: { ...SECRET, title: "API key" },
};

/** @param {Provider} [provider] Without one, it adds one. */
function edit(provider) {
  const given = fields(
    { properties: { ...(!provider && { name: NAME }), ...SETTINGS }, required: ["name", "kind"] },
    provider,
  );
  ask(provider ? `Edit ${provider.name}` : "Add a provider", given.element, "Save", async () => {
    const { name, ...settings } = given.read();
    const route = path`providers/${name}`;
    if (!provider && (await find(route))?.shared === false)
      throw new Error(`there is already a provider named ${name}`);
    await request("PUT", route, settings).then(refresh);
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
      button("Edit", () => edit(it), "quiet"),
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
