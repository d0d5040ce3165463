import assert from "node:assert/strict";
import {
  api,
  button,
  dialog,
  field,
  fill,
  journey,
  linkFor,
  open,
  page,
  picture,
  sees,
  showsMarkupAsText,
  stage,
  submit,
} from "./browser.js";

const card = (name) => page.getByRole("region", { name });
const stages = (status) => card("Health").locator(`li.${status}`);

async function add(values) {
  await open("Servers");
  await button("Add a server").click();
  await submit(values);
  await page.getByRole("heading", { name: values.Name }).waitFor();
}

await journey(linkFor(stage.key), async () => {
  await sees("No servers yet");
  assert.ok(!page.url().includes(stage.key));
  await picture("servers-empty");

  await button("Add a server").click();
  await fill({ Name: "not a name", URL: stage.real, Credential: "Bearer token", Token: "a-secret" }, dialog);
  await button("Save").click();
  await dialog.getByRole("alert").waitFor();
  await picture("server-form");
  await submit({ Name: "real" });
  await sees("streamable http", card("Health"));
  assert.equal(await stages("ok").count(), 5);
  await sees("the tenant", card("Live sessions"));
  await picture("server");
  await button("Disconnect all").click();
  await sees("None is open");

  // An edit keeps the secret, and what someone else has changed meanwhile.
  await api("PATCH", "servers/real", { metadata: { team: "a" }, timeout_seconds: 9 });
  await button("Edit").click();
  await dialog.getByText("Approvals, timeout and more").click();
  await button("Add an item", dialog.getByRole("group", { name: "Tools that need an approval" })).click();
  await page.keyboard.type("fail");
  await fill({ "Timeout in seconds": "30s" });
  await dialog.getByText("Approvals, timeout and more").click();
  await button("Save").click();
  await submit({ "Timeout in seconds": "" });
  assert.equal((await api("GET", "servers/real")).timeout_seconds, 9);
  await open("Servers");
  await button("Add a server").click();
  await fill({ Name: "real", URL: stage.closed }, dialog);
  await button("Save").click();
  await sees("There is already a server named real");
  await page.keyboard.press("Escape");

  await add({ Name: "down", URL: stage.closed, Credential: "Bearer token", Token: "t" });
  await button("Edit").click();
  await fill({ Credential: "Headers", Headers: '{"X-Key": "k"}' }, dialog);
  await button("Save").click();
  await sees("undo it within 7 days");
  await submit({});
  assert.equal((await api("GET", "servers/down")).auth.type, "headers");
  await stages("failed").getByText("Connect").waitFor();
  await picture("server-down");
  await button("Delete").click();
  await submit({}, "Delete");
  await page.getByRole("heading", { name: "Servers" }).waitFor();

  const tools = [{ tool: "real.add", name: "sum", arguments: { a: { value: 1 } } }];
  await add({ Name: "picked", Kind: "A toolset", Tools: JSON.stringify(tools) });
  await sees("toolset of real");
  await stages("ok").getByText("Listing").waitFor();
  await picture("toolset");
  await button("Edit").click();
  await submit({});
  assert.deepEqual((await api("GET", "servers/picked")).tools, tools);

  await add({ Name: "told", URL: stage.real, Credential: "The caller's identity" });
  await button("Edit").click();
  await submit({});
  assert.equal((await api("GET", "servers/told")).auth.type, "identity");

  await add({ Name: "notes", Kind: "A template", Template: "notes", FOLDER: "/notes" });
  await button("Edit").click();
  await submit({ HOST: "h" });
  assert.deepEqual((await api("GET", "servers/notes")).secrets, ["variables.FOLDER", "variables.HOST"]);

  await open("Servers");
  await button("Import").click();
  const servers = { "Mail Room": { url: stage.before }, local: { command: "npx" } };
  const buffer = Buffer.from(`\uFEFF// mine\r\n${JSON.stringify({ mcpServers: servers })}\r\n`);
  await field("File").setInputFiles({ name: "config.json", mimeType: "application/json", buffer });
  await submit({}, "Import");
  await sees("imported", dialog);
  await sees("skipped", dialog);
  await picture("import");
  await button("Close").click();
  await picture("servers");

  await page.getByRole("link", { name: "Mail-Room" }).click();
  await button("Pin the tools").click();
  await sees("Nothing has changed");
  await button("Edit").click();
  await fill({ URL: stage.after });
  await button("Save").click();
  await sees("Save again");
  await submit({});
  await card("Pin").getByText("send").click();
  await sees("Sends a mail.", page.locator("del"));
  await sees("<b>bold</b>", page.locator("ins"));
  await button("Accept the changes").scrollIntoViewIfNeeded();
  await picture("pin");
  await button("Accept the changes").click();
  await sees("Nothing has changed");

  await add({
    Name: "private",
    URL: stage.protected,
    Credential: "OAuth login",
    Whose: "Each end user brings their own",
  });
  await sees("Each end user has their own");
  await page.getByRole("button", { name: "the whole tenant" }).click();
  await fill({ "End user": "zoë" }, dialog);
  await button("Switch").click();
  await sees("zoë has none yet");
  await stages("failed").getByText("Credential").waitFor();
  await button("Connect").click();
  await sees("The login has failed");
  await page.context().addCookies([{ name: "user", value: "zoes-account", url: stage.url }]);
  await button("Connect").click();
  await sees("connected", card("Credential"));
  await stages("ok").getByText("Listing").waitFor();
  await picture("server-connected");

  await page.goto(`${stage.url}/console?nonce=1&server=private&code=forwarded`);
  await sees("was not begun in this tab");
  await page.goto(`${stage.url}/console#/tools?server=Mail-Room&name=send`);
  await showsMarkupAsText();
});
