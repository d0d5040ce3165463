import { get, path, withQuery } from "../client/api.js";
import { curl } from "../client/curl.js";
import { catalogPage } from "../ui/catalog.js";
import { resultView } from "../ui/content.js";
import { form } from "../ui/dialog.js";
import { fill, h } from "../ui/dom.js";
import { fields } from "../ui/fields.js";
import { copyButton } from "../ui/parts.js";
import { text } from "../ui/schemas.js";

/** @param {import("../ui/catalog.js").Item} resource */
function use({ server, uri, definition }) {
  const help = definition.uriTemplate && "This is a template. Replace its parts in braces.";
  const [given, outcome] = [
    fields({ properties: { uri: text("URI", help) }, required: ["uri"] }, { uri }),
    h("div", "stack"),
  ];
  const route = () => withQuery(path`servers/${server}/resources/read`, given.read());
  const read = async () => fill(fill(outcome), resultView(await get(route())));
  return [
    form(
      given.element,
      "Read",
      read,
      copyButton("Copy as curl", () => curl(route())),
    ),
    outcome,
  ];
}

/** @type {import("../router.js").Page} */
export const resourcesPage = (visit) =>
  catalogPage(
    {
      name: "resources",
      lead: "The documents and data that your servers offer.",
      lists: ["resources", "resource-templates"],
      use,
    },
    visit,
  );
