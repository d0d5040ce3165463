// A server's pin, and how its tools and instructions differ from it.

import { find, path, request } from "../../client/api.js";
import { pretty } from "../../client/json.js";
import { h } from "../../ui/dom.js";
import { badge, region } from "../../ui/feedback.js";
import { count } from "../../ui/format.js";
import { button, card, disclosure, time } from "../../ui/parts.js";

/** @import { InstructionsDifference, Pin, ToolDifference } from "#api" */

/**
 * Both versions, with the lines between their common beginning and end marked.
 * @param {ToolDifference | InstructionsDifference} versions
 */
function difference({ pinned, current }) {
  const [old, now] = [pinned, current].map((it) => (it ? (typeof it === "string" ? it : pretty(it)).split("\n") : []));
  const shorter = Math.min(old.length, now.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === now[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === now.at(-1 - tail)) tail++;
  const lines = (/** @type {string[]} */ some, /** @type {string} */ sign) =>
    some.map((line) => `${sign} ${line}\n`).join("");
  return h(
    "pre",
    { tabindex: 0 },
    lines(old.slice(0, head), " "),
    h("del", {}, lines(old.slice(head, old.length - tail), "-")),
    h("ins", {}, lines(now.slice(head, now.length - tail), "+")),
    lines(now.slice(now.length - tail), " "),
  );
}

/** @param {string} server */
export function pinCard(server) {
  const route = path`servers/${server}/pin`;
  return card(
    "Pin",
    region(async (reload) => {
      /** @type {Pin | null} */
      const pin = await find(route);
      if (!pin) {
        const lesson =
          "A pin freezes today's tools and instructions. What is added or changed later is withheld until you accept it.";
        return [
          h("p", "muted", lesson),
          h(
            "div",
            "row",
            button("Pin the tools", () => request("PUT", route, {}).then(reload)),
          ),
        ];
      }
      const changes = /** @type {const} */ (["changed", "added", "removed"]).flatMap((kind) =>
        pin[kind].map((tool) => disclosure([badge(kind), " ", h("code", {}, tool.name)], () => difference(tool))),
      );
      const { instructions } = pin;
      if (instructions) {
        changes.push(disclosure([badge("changed"), " The server's instructions"], () => difference(instructions)));
      }
      const accept = () => request("PUT", route, { digest: pin.digest }).then(reload);
      return [
        h(
          "p",
          {},
          `${count(pin.tools, "tool")}, pinned `,
          time(pin.pinned_at),
          changes.length ? ". These differ:" : ". Nothing has changed.",
        ),
        changes,
        h(
          "div",
          "row",
          changes.length > 0 && button("Accept the changes", accept, "primary"),
          button("Unpin", () => request("DELETE", route).then(reload)),
        ),
      ];
    }),
  );
}
