import assert from "node:assert/strict";
import {
  button,
  clipboard,
  dialog,
  field,
  fill,
  journey,
  linkFor,
  open,
  page,
  picture,
  sees,
  stage,
  submit,
} from "./browser.js";

const sections = () => page.getByRole("navigation", { name: "Sections" }).getByRole("link").allInnerTexts();
const row = (text) => page.getByRole("row").filter({ hasText: text });

async function signIn(token) {
  await field("Key or token").fill(token);
  await page.keyboard.press("Enter");
}

await journey(linkFor(stage.operator), async () => {
  await open("Tenants");
  await button("Add a tenant").click();
  await fill({ Name: "globex" }, dialog);
  await dialog.getByText("Fill in").click();
  await submit({ "Requests per second": "200" });
  await sees("200 requests per second");
  await button("Edit", row("globex")).click();
  await submit({ Sessions: "5" });
  await sees("200 requests per second, 5 sessions");
  await picture("tenants");
  await button("Act for it").click();
  await sees("globex", page.getByRole("complementary"));

  await open("Keys");
  await sees("No keys yet");
  await button("Create a key").click();
  await dialog.getByRole("checkbox", { name: "start runs" }).uncheck();
  await picture("key-form");
  await submit({ Name: "reader" }, "Create");
  await button("Copy the key").click();
  await sees("Copied");
  const key = await clipboard();
  await button("Close").click();
  await picture("keys");

  await button("Light or dark").click();
  await button("Sign out").click();
  await signIn("tw_unknown");
  await sees("The bearer token is unknown");
  assert.equal(await page.evaluate("getComputedStyle(document.documentElement).colorScheme"), "dark");
  await picture("sign-in");
  await signIn(key);
  await sees("No tools yet");
  assert.deepEqual(await sections(), ["Tools", "Resources", "Prompts", "Inbox", "Calls"]);

  await button("Sign out").click();
  await signIn(stage.operator);
  await page.getByRole("button", { name: "as the operator" }).click();
  await fill({ Tenant: "globex" }, dialog);
  await button("Switch").click();
  await sees("globex", page.getByRole("complementary"));
  await open("Keys");
  await button("Revoke", row("reader")).click();
  await submit({}, "Revoke");
  await sees("No keys yet");
  assert.equal((await fetch(`${stage.url}/v1/tools`, { headers: { Authorization: `Bearer ${key}` } })).status, 401);

  await open("Tenants");
  await button("Delete", row("globex")).click();
  await fill({ "Type globex to confirm": "acme" }, dialog);
  await button("Delete", dialog).click();
  await sees("That is not its name");
  await fill({ "Type globex to confirm": "globex" }, dialog);
  await button("Delete", dialog).click();
  await sees("acme", page.getByRole("complementary"));
});
