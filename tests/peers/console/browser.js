// What the console's journeys share: a page in Chromium that fails them on any error, and the stage that the test has
// set. With TOOLWAY_SCREENSHOTS, that folder gets a picture of each step in both themes.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

export const stage = JSON.parse(process.argv[2]);

const executablePath = execFileSync("sh", ["-c", "command -v chromium || command -v google-chrome"]).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const permissions = ["clipboard-read", "clipboard-write"];
export const page = await (await browser.newContext({ viewport: { width: 1280, height: 800 }, permissions })).newPage();

const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
// The browser also logs each answer that is a problem, and the journeys ask for some.
page.on(
  "console",
  (line) => line.type() === "error" && !line.text().includes("Failed to load resource") && faults.push(line.text()),
);
page.on("request", (request) => /^(http:..127.0.0.1:|data:)/.test(request.url()) || faults.push(request.url()));
page.on("response", (response) => response.status() === 500 && faults.push(response.url()));

export const button = (name, within = page) => within.getByRole("button", { name, exact: true }).last();
export const field = (label, within = page) => within.getByLabel(new RegExp(`^${label}( \\*)?$`));
export const dialog = page.getByRole("dialog").last();
export const sees = (text, within = page) => within.getByText(text).filter({ visible: true }).first().waitFor();
export const clipboard = () => page.evaluate("navigator.clipboard.readText()");

export async function open(section) {
  await page.getByRole("navigation", { name: "Sections" }).getByRole("link", { name: section }).click();
  await page.getByRole("heading", { name: section, level: 1 }).waitFor();
}

/** Fills the fields with these labels. */
export async function fill(values, within = page) {
  for (const [label, value] of Object.entries(values)) {
    const control = field(label, within);
    await ((await control.evaluate((it) => it.tagName)) === "SELECT"
      ? control.selectOption({ label: value })
      : control.fill(value));
  }
}

/** Fills a dialog, submits it, and waits until it has closed. */
export async function submit(values, verb = "Save") {
  const element = await dialog.elementHandle();
  await fill(values, dialog);
  await button(verb, dialog).click();
  await element.waitForElementState("hidden");
}

export async function api(method, path, body, headers = {}) {
  const options = { method, body: JSON.stringify(body), headers: { Authorization: `Bearer ${stage.key}`, ...headers } };
  return (await fetch(`${stage.url}/v1/${path}`, options)).json();
}

/** Checks that the stage's markup is on the page, as text. */
export async function showsMarkupAsText(within = page) {
  await sees(stage.markup, within);
  assert.equal(await page.locator("b, img[src=x], body script").count(), 0);
}

/** Also checks that every control on the page has a name. */
export async function picture(name) {
  // In one step, because a control that has left the page in between has no labels.
  const unnamed = (body) =>
    [...body.querySelectorAll("input, select, textarea, button, a")]
      .filter((it) => !it.labels?.length && !it.ariaLabel && !(it.matches("button, a") && it.textContent))
      .map((it) => it.outerHTML);
  assert.deepEqual(await page.locator("body").evaluate(unnamed), []);
  for (const colorScheme of process.env.TOOLWAY_SCREENSHOTS ? ["dark", "light"] : []) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: `${process.env.TOOLWAY_SCREENSHOTS}/${name}-${colorScheme}.png`, caret: "initial" });
  }
}

export const linkFor = (token) => `${stage.url}/console#token=${token}`;

/** Opens a link, and takes the steps. */
export async function journey(link, steps) {
  try {
    await page.goto(link);
    await steps();
    assert.deepEqual(faults, []);
    console.log("checked");
  } catch (error) {
    console.error(faults, (await page.locator("body").innerText()).slice(0, 3000));
    throw error;
  } finally {
    await browser.close();
  }
}
