import { svg } from "./dom.js";

const PATHS = {
  servers: "M4 4h16v6H4zM4 14h16v6H4zM8 7h.01M8 17h.01",
  tools: "M13 3 5 14h6l-1 7 9-11h-6z",
  resources: "M6 3h8l4 4v14H6zM14 3v4h4M9 12h6M9 16h6",
  prompts: "m5 7 5 5-5 5M13 17h6",
  runs: "M4 5h16v11h-9l-4 4v-4H4z",
  inbox: "M4 13 6 5h12l2 8v6H4zM4 13h5l1 2h4l1-2h5",
  calls: "M9 6h11M9 12h11M9 18h11M4 6h.01M4 12h.01M4 18h.01",
  usage: "M5 20v-7M12 20V5M19 20V10",
  providers: "M7 7h10v10H7zM10 3v4M14 3v4M10 17v4M14 17v4M3 10h4M3 14h4M17 10h4M17 14h4",
  keys: "M11 12a4 4 0 1 1-8 0 4 4 0 0 1 8 0zh10v3M17 12v3",
  tenants: "M5 21V4h9v17M14 10h5v11M3 21h18M8 8h3M8 12h3M8 16h3",
  theme: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zv16M12 8h6M12 12h8M12 16h6",
  docs: "M12 6C10 4 7 4 4 5v14c3-1 6-1 8 1 2-2 5-2 8-1V5c-3-1-6-1-8 1zv14",
  leave: "M10 4H5v16h5M10 12h10m-4-4 4 4-4 4",
};

/** @typedef {keyof typeof PATHS} Icon */

/** @param {Icon} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
