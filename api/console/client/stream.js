// The gateway's event streams. `EventSource` cannot send a token, so they are read with `fetch`.

import { Problem, path, send } from "./api.js";
import { parse } from "./json.js";

/** @import { RunEvent } from "#api" */
/** @import { Options } from "./api.js" */

const RECONNECT_MS = 1000;

/**
 * Yields the events of a stream, and throws if it receives an `error` event.
 * @param {string} method
 * @param {string} route
 * @param {Options} options
 * @returns {AsyncGenerator<{id?: string, event: string, data: any}>}
 */
export async function* events(method, route, options) {
  const { body } = await send(method, route, {
    ...options,
    headers: { Accept: "text/event-stream", ...options.headers },
  });
  const reader = /** @type {ReadableStream} */ (body).pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, fields] = ["", new Map()];
  for (let chunk; (chunk = (await reader.read()).value) !== undefined;) {
    const lines = chunk.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      const colon = line.indexOf(": ");
      if (colon > 0) fields.set(line.slice(0, colon), line.slice(colon + 2));
      if (line || !fields.has("data")) continue;
      const { id, event, data } = Object.fromEntries(fields);
      if (event === "error") throw new Problem(parse(data));
      yield { id, event, data: parse(data) };
      fields = new Map();
    }
  }
}

/**
 * Yields a run's events until its last one, and reconnects if the connection breaks.
 * @param {string} run
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<RunEvent>}
 */
export async function* runEvents(run, signal) {
  /** @type {Record<string, string>} */
  const headers = {};
  for (;;) {
    try {
      for await (const event of events("GET", path`runs/${run}/events`, { signal, headers })) {
        if (event.id) headers["Last-Event-ID"] = event.id;
        yield /** @type {RunEvent} */ (event);
        if (["run.completed", "run.failed", "run.cancelled"].includes(event.event)) return;
      }
    } catch (error) {
      if (signal.aborted || (error instanceof Problem && !error.failure.retryable)) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}
