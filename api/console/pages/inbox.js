import { get } from "../client/api.js";
import { actionCard } from "../ui/action.js";
import { h } from "../ui/dom.js";
import { empty, heading } from "../ui/parts.js";

const POLL_MS = 3000;
const SHOWN = 50;

/** @param {import("../router.js").Visit} visit */
export async function inboxPage({ signal }) {
  const lesson = "A call waits here when its server or its run requires an approval, and when a server has a question.";
  const [list, nothing] = [h("div", "stack"), empty("inbox", "Nothing is waiting", lesson)];
  const more = h("p", "muted", `These are the newest ${SHOWN}. More appear as you answer them.`);
  /** @type {Map<string, HTMLElement>} */
  const cards = new Map();
  // Keep the card of a pending action, so that text being typed into it is not lost. New cards go last, so that no card
  // moves under the pointer.
  const update = async () => {
    /** @type {import("#api").PageAction} */
    const { data, next_cursor } = await get(`actions?status=pending&limit=${SHOWN}`);
    for (const [id, card] of cards) {
      if (data.some((action) => action.id === id)) continue;
      card.remove();
      cards.delete(id);
    }
    for (const action of data.toReversed()) {
      if (!cards.has(action.id)) cards.set(action.id, list.appendChild(actionCard(action)));
    }
    [nothing.hidden, more.hidden] = [data.length > 0, !next_cursor];
  };
  await update();
  const poll = setInterval(() => (signal.aborted ? clearInterval(poll) : update().catch(() => {})), POLL_MS);
  return [heading("Inbox", "The approvals and questions that calls and runs are waiting for."), list, more, nothing];
}
