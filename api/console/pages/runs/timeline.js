// A run's turns and calls on one time axis. A turn lasts from the end of the calls before it to the start of its own.

import { fill, h } from "../../ui/dom.js";
import { badge } from "../../ui/feedback.js";
import { count, duration, number, toMs } from "../../ui/format.js";
import { button } from "../../ui/parts.js";
import { showCall } from "../calls.js";

/** @import { Call, Run, RunEvent, Usage } from "#api" */
/** @import { Child } from "../../ui/dom.js" */
/** @typedef {{usage?: Usage, calls: Map<string, Call>}} Round */
/** @typedef {{label: Child, note: Child, from: number, to?: number, tone: string}} Span */

/**
 * @param {Run} run
 * @param {Round[]} rounds
 * @returns {Span[]}
 */
function spansOf(run, rounds) {
  const ended = (/** @type {Run | Call} */ it) => (it.finished_at ? toMs(it.finished_at) : undefined);
  let from = toMs(run.created_at);
  return rounds.flatMap(({ usage, calls }, place) => {
    const own = [...calls.values()].map((call) => ({
      label: button(`${call.server}.${call.tool}`, () => showCall(call), "link mono"),
      note: badge(call.status),
      from: toMs(call.created_at),
      to: ended(call),
      tone: call.status === "succeeded" ? "good" : call.finished_at ? "bad" : "warn",
    }));
    const note = usage && `${number(usage.input_tokens)} in, ${number(usage.output_tokens)} out`;
    const turn = { label: `Round ${place + 1}`, note, from, to: own[0]?.from ?? ended(run), tone: "busy" };
    from = Math.max(from, ...own.map((it) => it.to ?? it.from));
    return [turn, ...own];
  });
}

/** @param {Run} run */
export function timeline(run) {
  const [summary, rows] = [h("summary"), h("div", "spans")];
  /** @type {Round[]} */
  const rounds = [];
  const draw = () => {
    const [spans, start] = [spansOf(run, rounds), toMs(run.created_at)];
    const total = Math.max(1, ...spans.map((it) => (it.to ?? it.from) - start));
    const tokens = rounds.reduce((sum, round) => sum + (round.usage?.total_tokens ?? 0), 0);
    const figures = [
      count(rounds.length, "round"),
      count(spans.length - rounds.length, "call"),
      count(tokens, "token"),
    ];
    fill(summary, [...figures, run.finished_at && duration(total), run.request?.model].filter(Boolean).join(" · "));
    fill(
      rows,
      spans.map(({ label, note, from, to, tone }) => {
        const bar = h("i", tone);
        Object.assign(bar.style, {
          left: `${(99 * (from - start)) / total}%`,
          width: `${(99 * ((to ?? from) - from)) / total}%`,
        });
        return [
          h("span", {}, label),
          h("span", "track", bar),
          h("small", {}, to && duration(Math.max(0, to - from))),
          h("small", {}, note),
        ];
      }),
    );
  };
  /** @param {RunEvent} message */
  const note = ({ event, data }) => {
    if (event === "round.started") rounds[data.round - 1] ??= { calls: new Map() };
    else if (event === "message.completed") rounds[data.round - 1].usage = data.usage;
    else if (event === "tool_call.started" || event === "tool_call.completed") rounds.at(-1)?.calls.set(data.id, data);
    else if (event === "run.completed" || event === "run.failed" || event === "run.cancelled") run = data;
    else return;
    draw();
  };
  draw();
  return { element: h("details", { class: "timeline", open: !run.finished_at }, summary, rows), note };
}
