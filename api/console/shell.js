// The frame around every page: the navigation, and whom the console acts as.

import { ROOT, get, path } from "./client/api.js";
import { mayAny, me, recall, remember, signIn } from "./client/session.js";
import { callsPage } from "./pages/calls.js";
import { inboxPage } from "./pages/inbox.js";
import { keysPage } from "./pages/keys.js";
import { promptsPage } from "./pages/prompts.js";
import { providersPage } from "./pages/providers.js";
import { resourcesPage } from "./pages/resources.js";
import { runsPage } from "./pages/runs/chat.js";
import { serverPage } from "./pages/servers/details.js";
import { serversPage } from "./pages/servers/list.js";
import { tenantsPage } from "./pages/tenants.js";
import { toolsPage } from "./pages/tools.js";
import { usagePage } from "./pages/usage.js";
import { route, view } from "./router.js";
import { waiting } from "./ui/action.js";
import { ask } from "./ui/dialog.js";
import { fill, h } from "./ui/dom.js";
import { toasts } from "./ui/feedback.js";
import { fields } from "./ui/fields.js";
import { sentence } from "./ui/format.js";
import { icon } from "./ui/icons.js";
import { button, link } from "./ui/parts.js";

/** @import { Scope } from "#api" */
/** @import { Page } from "./router.js" */
/** @import { Icon } from "./ui/icons.js" */

const INBOX_POLL_MS = 10_000;
const INBOX_COUNTED = 99;

/**
 * Each section, with the scopes that give access to it. Any one is enough. A section with none is for the operator
 * only.
 * @type {[Icon, Page, Scope[]][]}
 */
const SECTIONS = [
  ["servers", (visit) => (visit.id ? serverPage(visit) : serversPage()), ["manage"]],
  ["tools", toolsPage, ["call"]],
  ["resources", resourcesPage, ["call"]],
  ["prompts", promptsPage, ["call"]],
  ["runs", runsPage, ["run"]],
  ["inbox", inboxPage, ["call", "run", "approve"]],
  ["calls", callsPage, ["call"]],
  ["usage", usagePage, ["manage"]],
  ["providers", providersPage, ["manage"]],
  ["keys", keysPage, ["manage"]],
  ["tenants", tenantsPage, []],
];

function inboxCount() {
  const element = h("span", "count");
  const update = async () => {
    if (document.hidden) return;
    const page = await get(`actions?status=pending&limit=${INBOX_COUNTED}`).catch(() => null);
    fill(element, page?.data.length > 0 && `${page.data.length}${page.next_cursor ? "+" : ""}`);
  };
  setInterval(update, INBOX_POLL_MS);
  // Debounce the updates, because a page of actions fires many changes at once.
  /** @type {ReturnType<typeof setTimeout>} */
  let soon;
  waiting.addEventListener("change", () => {
    clearTimeout(soon);
    soon = setTimeout(update);
  });
  update();
  return element;
}

function chooseWhomToActAs() {
  const tenant = { type: "string", title: "Tenant" };
  const description =
    "The console then has this end user's credentials, sessions, calls and runs. Empty is the whole tenant.";
  const properties = { ...(me.operator && { tenant }), user: { type: "string", title: "End user", description } };
  const chosen = fields({ properties, required: ["tenant"] }, { tenant: recall("tenant"), user: recall("user") });
  ask("Act as", chosen.element, "Switch", async () => {
    const { tenant = "", user = "" } = chosen.read();
    if (me.operator) await get(path`tenants/${tenant}`);
    remember("tenant", tenant);
    remember("user", user);
    location.reload();
  });
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("toolway.theme", (dataset.theme = isDark ? "light" : "dark"));
}

function signOut() {
  signIn("");
  location.reload();
}

/** @param {KeyboardEvent} event */
function focusSearch(event) {
  const box = /** @type {HTMLElement | null} */ (view.querySelector("input[type=search]"));
  if (event.key !== "/" || !box || /** @type {Element} */ (event.target).matches("input, textarea, select")) return;
  event.preventDefault();
  box.focus();
}

export function openShell() {
  const sections = SECTIONS.filter(([, , scopes]) => (scopes.length ? me.tenant && mayAny(...scopes) : me.operator));
  const links = sections.map(([name]) => link([icon(name), sentence(name), name === "inbox" && inboxCount()], name));
  const who = [
    h("strong", {}, me.tenant ?? "No tenant"),
    h("small", {}, me.user ?? (me.operator ? "as the operator" : "the whole tenant")),
  ];
  const isBound = !me.tenant || (me.user && !recall("user"));
  const sidebar = h(
    "aside",
    "sidebar",
    h("div", "brand", h("img", { src: "console/icon.svg", alt: "" }), "Toolway"),
    isBound ? h("div", "who", who) : button(who, chooseWhomToActAs, "who"),
    h("nav", { "aria-label": "Sections" }, links),
    h(
      "footer",
      {},
      h("a", { href: new URL("docs", ROOT).href, target: "_blank" }, icon("docs"), "API reference"),
      button([icon("theme"), "Light or dark"], switchTheme),
      button([icon("leave"), "Sign out"], signOut),
    ),
  );
  fill(document.body, h("div", "shell", sidebar, view), toasts);
  onkeydown = focusSearch;
  return route((visit) => {
    const place = Math.max(
      sections.findIndex(([name]) => name === visit.section),
      0,
    );
    links.forEach((it, own) => (it.ariaCurrent = own === place ? "page" : null));
    if (!sections.length) throw new Error("this key has no scope, so there is nothing to show");
    return sections[place][1](sections[place][0] === visit.section ? visit : { ...visit, id: "" });
  });
}
