import { path, request } from "../client/api.js";
import { curl } from "../client/curl.js";
import { objects } from "../client/json.js";
import { catalogPage } from "../ui/catalog.js";
import { resultView } from "../ui/content.js";
import { form } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { fields } from "../ui/fields.js";
import { copyButton } from "../ui/parts.js";
import { text } from "../ui/schemas.js";

/** @param {import("../ui/catalog.js").Item} prompt */
function use({ server, name = "", definition }) {
  const [route, outcome, wanted] = [
    path`servers/${server}/prompts/${name}`,
    h("div", "stack"),
    objects(definition.arguments),
  ];
  const given = fields({
    properties: Object.fromEntries(wanted.map((it) => [it.name, text(it.title ?? it.name, it.description)])),
    required: wanted.filter((it) => it.required).map((it) => it.name),
  });
  const fetch = async () => fill(fill(outcome), resultView(await request("POST", route, given.read())));
  return [
    form(
      given.element,
      "Get the prompt",
      fetch,
      copyButton("Copy as curl", () => curl(route, given.read())),
    ),
    outcome,
  ];
}

/** @type {import("../router.js").Page} */
export const promptsPage = (visit) =>
  catalogPage(
    { name: "prompts", lead: "The messages that your servers have prepared for a model.", lists: ["prompts"], use },
    visit,
  );
