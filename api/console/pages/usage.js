import { get, getAll, withQuery } from "../client/api.js";
import { mayAny } from "../client/session.js";
import { bars } from "../ui/chart.js";
import { h } from "../ui/dom.js";
import { count, duration, elapsed, number } from "../ui/format.js";
import { card, empty, heading, link } from "../ui/parts.js";
import { table } from "../ui/table.js";

/** @import { Call, UsageTotal } from "#api" */
/** @typedef {"calls" | "failed_calls" | "input_tokens" | "output_tokens"} Figure */

const DAY_MS = 86_400_000;
const PERIODS = [7, 30, 90];
/** Usage totals have no durations, so latency is computed from this many of the latest calls. */
const TIMED_CALLS = 1000;
const LATENCY_BOUNDS = [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000];
const TOP = 10;

/** @type {(part: number, whole: number) => number} */
const percentage = (part, whole) => (whole ? Number(((100 * part) / whole).toFixed(1)) : 0);

/** @param {string} since */
async function latencies(since) {
  /** @type {Call[]} */
  const calls = mayAny("call")
    ? (await get(withQuery("calls", { limit: TIMED_CALLS, since: `${since}T00:00:00Z` }))).data
    : [];
  return calls.flatMap((call) => elapsed(call) ?? []).sort((a, b) => a - b);
}

/** @param {number[]} times */
function histogram(times) {
  const bucket = (/** @type {number} */ ms) => LATENCY_BOUNDS.filter((bound) => bound <= ms).length;
  const labels = [...LATENCY_BOUNDS.map((bound) => `<${duration(bound)}`), "more"];
  const values = labels.map((_, place) => times.filter((ms) => bucket(ms) === place).length);
  return bars(labels, [{ name: "calls", tone: "busy", values }]);
}

/** @param {import("../router.js").Visit} visit */
export async function usagePage({ query }) {
  const length = PERIODS.find((days) => String(days) === query.get("days")) ?? 30;
  const days = Array.from({ length }, (_, place) => new Date(Date.now() - (length - 1 - place) * DAY_MS));
  const dates = days.map((day) => day.toISOString().slice(0, 10));
  /** @type {(group_by: string) => Promise<UsageTotal[]>} */
  const totals = async (group_by) => (await getAll(withQuery("usage", { group_by, since: dates[0] }))).data;
  const [byDay, byServer, byModel, times] = await Promise.all([
    totals("day"),
    totals("server"),
    totals("model"),
    latencies(dates[0]),
  ]);
  const choices = PERIODS.map((it) =>
    Object.assign(link(`${it} days`, `usage?days=${it}`), { ariaCurrent: String(it === length) }),
  );
  const head = heading(
    "Usage",
    "Calls, errors and tokens by day, in UTC.",
    h("nav", { class: "choices", "aria-label": "Period" }, choices),
  );
  if (!byDay.length) {
    return [
      head,
      empty(
        "usage",
        "Nothing to chart yet",
        "Tool calls and models' tokens are counted here.",
        link("Try a tool", "tools", "button primary"),
      ),
    ];
  }

  const daily = (/** @type {Figure} */ figure) =>
    dates.map((date) => byDay.find((it) => it.day === date)?.[figure] ?? 0);
  const sum = (/** @type {Figure} */ figure) => byDay.reduce((all, it) => all + it[figure], 0);
  const labels = days.map((day) => day.toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" }));
  const [calls, failed] = [daily("calls"), daily("failed_calls")];
  const percentile = (/** @type {number} */ share) =>
    times.length ? duration(times[Math.floor((times.length - 1) * share)]) : "–";
  const figures = {
    Calls: number(sum("calls")),
    Errors: `${percentage(sum("failed_calls"), sum("calls"))}%`,
    "Median latency": percentile(0.5),
    "95th percentile": percentile(0.95),
    Tokens: number(sum("input_tokens") + sum("output_tokens")),
  };
  const servers = byServer
    .filter((it) => it.server)
    .sort((a, b) => b.calls - a.calls)
    .slice(0, TOP);
  const models = byModel
    .filter((it) => it.model)
    .sort((a, b) => b.total_tokens - a.total_tokens)
    .slice(0, TOP);
  return [
    head,
    h(
      "dl",
      "figures",
      Object.entries(figures).map(([name, value]) => h("div", "card", h("dt", "muted", name), h("dd", {}, value))),
    ),
    h(
      "div",
      "grid",
      card(
        "Calls",
        bars(labels, [
          { name: "succeeded", tone: "busy", values: calls.map((all, place) => all - failed[place]) },
          { name: "failed", tone: "bad", values: failed },
        ]),
      ),
      card(
        "Errors",
        bars(
          labels,
          [{ name: "failed", tone: "bad", values: calls.map((all, place) => percentage(failed[place], all)) }],
          (it) => `${it}%`,
        ),
      ),
      card("Latency", histogram(times), h("small", {}, `of the latest ${count(times.length, "call")}`)),
      card(
        "Tokens",
        bars(labels, [
          { name: "input", tone: "busy", values: daily("input_tokens") },
          { name: "output", tone: "good", values: daily("output_tokens") },
        ]),
      ),
      servers.length > 0 &&
        card(
          "Busiest servers",
          table(
            {
              Server: (it) => link(it.server, withQuery("calls", { server: it.server })),
              Calls: (it) => number(it.calls),
              Errors: (it) => `${percentage(it.failed_calls, it.calls)}%`,
            },
            servers,
          ),
        ),
      models.length > 0 &&
        card(
          "Busiest models",
          table(
            {
              Model: (it) => it.model,
              Input: (it) => number(it.input_tokens),
              Output: (it) => number(it.output_tokens),
            },
            models,
          ),
        ),
    ),
  ];
}
