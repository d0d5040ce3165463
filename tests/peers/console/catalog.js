import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import {
  button,
  clipboard,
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
} from "./browser.js";

const [details, result] = ["Details", "Result"].map((name) => page.getByRole("region", { name }));
const PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg==";

async function choose(words) {
  await page.getByRole("searchbox").fill(words);
  await page.keyboard.press("Enter");
}

async function callWith(tool, values) {
  await choose(`shop ${tool}`);
  await button("JSON", details).click();
  await fill({ Arguments: JSON.stringify(values) });
  await button("Call").click();
}

await journey(linkFor(stage.key), async () => {
  await open("Tools");
  await sees("5,022 tools");
  assert.ok((await page.locator("*").count()) < 1000);
  await button("Show more").click();
  assert.equal(await page.locator(".rows > button").count(), 201);

  // By the keyboard alone.
  await page.keyboard.press("/");
  await page.keyboard.type("calcul");
  await sees("1 tool");
  for (const key of ["ArrowDown", "Enter", "m", "Tab", "6", "Tab", "7", "Enter"]) await page.keyboard.press(key);
  await sees("42", result.locator("pre"));
  await page.getByRole("searchbox").fill("");
  await picture("tools");

  await choose("record_4999");
  await details.getByRole("heading", { name: "record_4999" }).waitFor();
  await choose("oddly named");
  await showsMarkupAsText(details);
  await button("Call").click();
  await sees("succeeded", result);

  await choose("shop order");
  await showsMarkupAsText(details);
  const note = `it's $HOME\n"quoted"`;
  await fill({ id: "9007199254740993", note, size: "3", gift: "false", count: "10", extra: "{" });
  await button("Call").click();
  await sees("Extra is not valid JSON");
  await fill({ extra: "[1.10]" });
  await button("Add an item").click();
  await page.keyboard.type("red");
  await details.getByText("Fill in").click();
  await fill({ city: "Zürich" });
  await button("Call").click();
  await sees("/count", details.getByRole("alert"));
  await fill({ count: "" });
  await button("Call").click();
  const sent = `{"id":9007199254740993,"note":${JSON.stringify(note)},"size":3,"gift":false,"tags":["red"],"to":{"city":"Zürich"},"extra":[1.10]}`;
  await sees('"id": 9007199254740993', result);
  await picture("tool-form");
  await button("JSON", details.locator("form")).click();
  await button("Form", details).click();
  await button("Copy as curl").click();
  await sees("Copied");
  const answer = execFileSync("sh", ["-c", `${await clipboard()} --silent`], {
    env: { ...process.env, TOOLWAY_KEY: stage.key },
  });
  assert.equal(answer.toString(), `{"content":[],"structuredContent":${sent}}`);

  // What the form cannot show passes through it.
  const awkward = { id: 1, note: null, tags: ["a", "", "c\r\n"], size: 3, unknown: [] };
  await button("JSON", details.locator("form")).click();
  await fill({ Arguments: JSON.stringify(awkward) });
  await button("Form", details).click();
  await fill({ id: "2" });
  await button("JSON", details.locator("form")).click();
  assert.deepEqual(JSON.parse(await field("Arguments").inputValue()), { ...awkward, id: 2 });

  await choose("shop convert");
  await fill({ from: "m", to: "ft" });
  await button("Add an item").click();
  await fill({ name: "n" });
  await button("JSON", details).click();
  const expected = { from: "m", to: "ft", due: null, rows: [{ name: "n", notes: [] }] };
  assert.deepEqual(JSON.parse(await field("Arguments").inputValue()), expected);

  const content = [
    { type: "text", text: stage.markup },
    { type: "image", mimeType: "image/png", data: PIXEL },
    { type: "odd" },
    7,
  ];
  await callWith("raw", { result: JSON.stringify({ content, isError: true }) });
  await showsMarkupAsText(result);
  await sees("failed", result);
  assert.equal(await result.getByRole("img").evaluate((image) => image.decode().then(() => image.naturalWidth)), 1);
  await callWith("big", { bytes: 5_000_000 });
  await sees("These are the first", result);
  await callWith("slow", { steps: 1000, step_ms: 50 });
  await sees("info: 2", result);
  await button("Cancel").click();
  await sees("cancelled", result);

  const requestedSchema = { type: "object", properties: { age: { type: "integer" } }, required: ["age"] };
  await callWith("ask", {
    requests: { q: { method: "elicitation/create", params: { message: stage.markup, requestedSchema } } },
  });
  await showsMarkupAsText(result);
  await field("age").fill("7");
  await picture("question");
  await button("Send").click();
  await sees('"age": 7', result);

  await open("Resources");
  await choose("welcome");
  await button("Read").click();
  await sees("This server runs inside Toolway");
  await picture("resources");
  await choose("greeting");
  await fill({ URI: "greeting://you" });
  await button("Read").click();
  await sees("Hello, you!");
  await open("Prompts");
  await fill({ code: stage.markup });
  await button("Get the prompt").click();
  await showsMarkupAsText(details.locator("pre"));
});
