// An end user's own token, which can neither manage nor approve.
import assert from "node:assert/strict";
import { button, field, fill, journey, linkFor, open, page, sees, stage } from "./browser.js";

await journey(linkFor(stage.token), async () => {
  await open("Runs");
  assert.equal(await page.getByRole("link", { name: "Servers" }).count(), 0);
  await open("Inbox");
  await fill({ Token: "alices-token" });
  await button("Connect").click();
  await sees("It waits for someone with the scope approve");
  assert.equal(await field("Reason for denying").count(), 0);
});
