import assert from "node:assert/strict";
import { api, button, journey, linkFor, open, page, sees, stage, submit } from "./browser.js";

const health = page.getByRole("region", { name: "Health" });

await journey(linkFor(stage.key), async () => {
  await open("Servers");
  await button("Add a server").click();
  await submit({ Name: "shop", Kind: "An OpenAPI service", Description: stage.description });
  await sees("Skipped TRACE /a", health);

  // An edit keeps a description that the form does not show.
  await open("Servers");
  await page.getByRole("link", { name: "inline" }).click();
  await button("Edit").click();
  await submit({ "Base URL": new URL("/v2", stage.description).href });
  const edited = await api("GET", "servers/inline");
  assert.deepEqual([new URL(edited.url).pathname, typeof edited.openapi.digest], ["/v2", "string"]);
});
