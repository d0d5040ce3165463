// One run in a conversation: what was asked, the answer as it is written, and what it waits for.

import { path, request } from "../../client/api.js";
import { objects, plain } from "../../client/json.js";
import { runEvents } from "../../client/stream.js";
import { actionCard } from "../../ui/action.js";
import { fill, h } from "../../ui/dom.js";
import { badge, errorBox, failureBox, spinner, worded } from "../../ui/feedback.js";
import { spaced } from "../../ui/format.js";
import { button } from "../../ui/parts.js";
import { timeline } from "./timeline.js";

/** @import { Run } from "#api" */

/** @param {Run} run */
export function inputOf(run) {
  const input = run.request?.input ?? "(too long to list)";
  const content = typeof input === "string" ? input : input.at(-1)?.content;
  return Array.isArray(content)
    ? objects(content)
        .map((block) => plain(block.text ?? `[${block.type}]`))
        .join("\n")
    : plain(content);
}

/**
 * @param {Run} run
 * @param {AbortSignal} signal
 * @param {() => unknown} onChange
 */
export function exchange(run, signal, onChange) {
  const [texts, notes, steps] = [h("div", "stack tight"), h("div", "stack"), timeline(run)];
  const state = h(
    "div",
    { class: "row", role: "status" },
    spinner(),
    !run.finished_at && button("Stop", () => request("POST", path`runs/${run.id}/cancel`), "quiet"),
  );
  /** @type {Map<string, HTMLElement>} */
  const waiting = new Map();
  let [thinking, turn] = [h("p"), h("p")];

  const follow = async () => {
    for await (const message of runEvents(run.id, signal)) {
      steps.note(message);
      switch (message.event) {
        case "run.started":
          notes.append(
            ...message.data.server_errors.map((it) => h("div", "notice warn", worded(it.detail), ". It is left out.")),
          );
          break;
        case "round.started":
          texts.append((thinking = h("p", "prose muted")), (turn = h("p", "prose")));
          break;
        case "request.repaired":
          notes.append(h("div", "notice warn", worded(`${message.data.repair}, because ${message.data.reason}`)));
          break;
        case "model.switched":
          notes.append(h("div", "notice warn", worded(`${message.data.to} takes over: ${message.data.reason}`)));
          break;
        case "output.rejected":
          notes.append(h("div", "notice warn", worded(`The answer was rejected: ${message.data.reason}`)));
          break;
        case "reasoning.delta":
          thinking.append(message.data.text);
          break;
        case "text.delta":
          turn.append(message.data.text);
          break;
        case "text.snapshot":
        case "message.completed":
        case "message.discarded":
          fill(thinking);
          fill(turn, "text" in message.data && message.data.text);
          break;
        case "action.required":
          if (!run.finished_at) waiting.set(message.data.id, notes.appendChild(actionCard(message.data)));
          onChange();
          break;
        case "action.answered":
          waiting.get(message.data.id)?.remove();
          break;
        case "run.completed":
        case "run.failed":
        case "run.cancelled": {
          const { status, stop_reason, error } = message.data;
          waiting.forEach((card) => card.remove());
          fill(
            state,
            status === "failed" && error
              ? failureBox(error)
              : stop_reason !== "answered" &&
                  badge("skipped", stop_reason ? `stopped: ${spaced(stop_reason)}` : status),
          );
          onChange();
        }
      }
    }
  };
  follow().catch((error) => fill(state, errorBox(error)));
  return h("article", "stack", h("p", "prose asked", inputOf(run)), texts, steps.element, notes, state);
}
