// Stacked bars. A screen reader gets each bar's figures as its title.

import { h, svg } from "./dom.js";
import { number } from "./format.js";

/** @typedef {{name: string, tone: string, values: number[]}} Series */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [520, 190, 44, 8, 22];
const MAX_LABELS = 7;

/**
 * The smallest round number that is at least `most`, and whose half is an integer.
 * @param {number} most
 */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * power).find((it) => it >= most) ?? most;
}

/**
 * @param {string[]} labels
 * @param {Series[]} series
 */
export function bars(labels, series, format = number) {
  const sum = (/** @type {Series[]} */ some, /** @type {number} */ place) =>
    some.reduce((all, it) => all + it.values[place], 0);
  const top = ceiling(Math.max(...labels.map((_, place) => sum(series, place))));
  const y = (/** @type {number} */ value) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * value) / top;
  const [step, every] = [(WIDTH - LEFT) / labels.length, Math.ceil(labels.length / MAX_LABELS)];
  const grid = [0, top / 2, top].map((value) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${WIDTH}` }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const columns = labels.map((label, place) => {
    const [x, isLabelled] = [LEFT + step * place, (labels.length - 1 - place) % every === Math.floor(every / 2)];
    const parts = series.map(({ tone, values }, level) => {
      const upper = y(sum(series.slice(0, level + 1), place));
      return svg("rect", {
        class: tone,
        x: x + step * 0.15,
        y: upper,
        width: step * 0.7,
        height: y(0) - y(values[place]),
      });
    });
    const title = `${label}: ${series.map((it) => `${format(it.values[place])} ${it.name}`).join(", ")}`;
    const text = isLabelled && svg("text", { x: x + step / 2, y: HEIGHT - 5, "text-anchor": "middle" }, label);
    return svg("g", { role: "img" }, svg("title", {}, title), parts, text);
  });
  const legend = series.length > 1 && series.map((it) => h("span", `key ${it.tone}`, it.name));
  return h(
    "figure",
    "chart",
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}` }, grid, columns),
    h("figcaption", "row", legend),
  );
}
