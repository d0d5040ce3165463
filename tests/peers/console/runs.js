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

const answer = page.getByRole("article").last();
const rows = (count) => page.locator(`tbody tr:nth-child(${count}):last-child`).waitFor();

async function say(text) {
  await field("Message").fill(text);
  await field("Message").press("Enter");
}

await journey(linkFor(stage.key), async () => {
  for (const [section, lesson] of [
    ["Inbox", "Nothing is waiting"],
    ["Calls", "No calls yet"],
    ["Usage", "Nothing to chart"],
    ["Runs", "No model yet"],
  ]) {
    await open(section);
    await sees(lesson);
  }
  await page.getByRole("link", { name: "Add a provider" }).click();
  await button("Add a provider").click();
  await submit({
    Name: "local",
    API: "OpenAI Chat Completions",
    "Base URL": stage.provider.base_url,
    "API key": stage.provider.api_key,
  });
  await sees("Stored");
  await button("Edit").click();
  await submit({});
  await picture("providers");

  await open("Runs");
  await picture("runs-empty");
  await fill({ Model: "local/big" });
  await say("What is 6 times 7?");
  await sees("6 times 7 is 42", answer);
  await sees(/^2 rounds · 2 calls · [1-9]\d* tokens · \d/, answer);
  await button("demo.calculate").click();
  await sees('"operation": "multiply"', dialog);
  await picture("call");
  await button("Close").click();

  await field("Ask before each call").check();
  await say("And that divided by zero?");
  await sees('"operation": "divide"', answer);
  await picture("runs");
  // The conversation and what it waits for are found again.
  await page.reload();
  await sees("6 times 7 is 42");
  await button("Approve").click();
  await sees("nothing can be divided by zero", answer);
  await sees(/^2 rounds · 1 call · \d+ tokens · \d/, answer);
  await say(stage.markup);
  await showsMarkupAsText(answer.locator(".prose:not(.asked)"));
  await page.getByRole("link", { name: "New conversation" }).click();
  await sees("Ask for something");
  await field("Ask before each call").check();
  await say("Again.");
  await button("Approve").waitFor();
  await button("Stop").click();
  await sees("cancelled", answer.getByRole("status"));

  await open("Inbox");
  const waiting = [];
  for (const user of ["alice", "bob"]) {
    waiting.push(
      await api("POST", "servers/guarded/tools/calculate", { operation: "add", x: 1, y: 2 }, { "Toolway-User": user }),
    );
  }
  const [alices, bobs] = ["alice", "bob"].map((user) => page.getByRole("region").filter({ hasText: `for ${user}` }));
  await field("Reason for denying", bobs).fill("Not today");
  await picture("inbox");
  await button("Approve", alices).click();
  await button("Deny", bobs).click();
  await sees("Nothing is waiting");
  const [approved, denied] = await Promise.all(waiting.map(({ call_id }) => api("GET", `calls/${call_id}?wait=30`)));
  assert.equal(approved.result.content[0].text, "3");
  assert.match(denied.error.detail, /Not today/);

  await open("Calls");
  await rows(7);
  await picture("calls");
  await fill({ Status: "Failed" });
  await rows(1);
  await fill({ Status: "Any status", Server: "guarded", Period: "The last hour" });
  await rows(2);
  await page.reload();
  await rows(2);

  await open("Usage");
  await page
    .getByRole("region", { name: "Calls" })
    .getByRole("img", { name: /3 succeeded, 4 failed/ })
    .waitFor();
  await sees("local/big");
  await picture("usage");
  await page.setViewportSize({ width: 400, height: 800 });
  assert.ok(await page.evaluate("document.documentElement.scrollWidth <= innerWidth"));
  await picture("narrow");
});
