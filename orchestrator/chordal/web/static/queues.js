// The pages of what waits for a person. Each shows cards, to answer one at a time, or a table, to answer many.

import { get, poll } from "./api.js";
import { cardList } from "./cards.js";
import { empty, fill, h, paint } from "./dom.js";
import { EFFECTS } from "./effects.js";
import { listControls } from "./list_controls.js";
import { QUESTIONS } from "./questions.js";
import { table } from "./table.js";
import { view, viewLink, watch } from "./view.js";

export { EFFECTS, QUESTIONS };

const [CARDS, ROWS] = [25, 100];
const ORDERS = [["since", "Oldest first"], ["-since", "Newest first"], ["run", "By run"], ["workflow", "By workflow"]];

const listOptions = (queue) => ({
  search: queue.search,
  filters: [...queue.filters, { field: "run" }, { field: "workflow" }, { field: "node" }],
  sort: "since",
});

async function load(queue, { from, ...query }) {
  const page = await get(queue.path, { ...query, start: from });
  return { ...page, rows: page[queue.name] };
}

// `cards` outlives the view, and with it what has been typed.
function cardView(queue, nothing, list, cards) {
  const controls = listControls({ ...listOptions(queue), orders: [...ORDERS, ...queue.orders] });
  const none = h("div");
  let [isFresh, isStopped, refresh] = [true, false, null];
  const unwatch = controls.watch(() => ((isFresh = true), refresh?.()));
  refresh = poll(async (isLatest) => {
    if (isStopped) return false;
    const current = () => isLatest() && !isStopped;
    const page = await load(queue, { ...controls.query(), limit: CARDS });
    if (!current()) return;
    if (isFresh) cards.clear();
    isFresh = false;
    await cards.show(queue, page.rows, current);
    const why = list.children.length === 0 && (controls.narrowedBy() ? `No ${queue.noun} matches.` : nothing);
    paint(none, why, () => why && h("div.panel", null, empty(why)));
    controls.showPage(page, page.rows.length);
  }, 2000);
  document.addEventListener("acted", refresh);
  const stop = () => ((isStopped = true), unwatch(), document.removeEventListener("acted", refresh));
  return { element: h("div", null, controls.element, list, none, controls.footer), refresh, stop };
}

const tableView = (queue, nothing) => table({
  ...queue,
  ...listOptions(queue),
  name: null,
  orders: null,
  nothing,
  limit: ROWS,
  labelOf: ({ run, operation }) => `${operation} in ${run}`,
  load: (query) => load(queue, query),
  recheck: (rows, answerOf) => Promise.all(rows.map(async (row) =>
    (answerOf(row)?.state === "SUCCEEDED" ? "You answered this." : (await queue.fateOf(row)) ?? row))),
});

function queuePage(main, queue, title, lead, nothing) {
  const [list, holder] = [h("div.stack"), h("div")];
  const cards = cardList(list);
  const tidy = h("button.action", { onclick: () => (cards.clearAnswered(), shown.refresh()) }, "Clear answered");
  const ways = [[null, "Cards"], ["table", "Table"]].map(([as, label]) => viewLink({ as, from: null }, { class: "chip" }, label));
  const tools = h("div.tools.ways", null, tidy, h("nav.chips", { "aria-label": "Show as" }, ways));
  let shown;
  fill(main, h("div.heading", null, h("div", null, h("h1", null, title), h("p.muted", null, lead)), tools), holder);
  watch(["as"], () => {
    const isTable = view().as === "table";
    shown?.stop();
    cards.clear();
    shown = isTable ? tableView(queue, nothing) : cardView(queue, nothing, list, cards);
    ways.forEach((way, index) => (way.ariaCurrent = Boolean(index) === isTable ? "page" : null));
    tidy.style.visibility = isTable ? "hidden" : "";
    fill(holder, shown.element);
  });
}

export const effectsPage = (main) => queuePage(main, EFFECTS, "Unsettled effects",
  "Requests that may or may not have reached the outside world. The table settles many at once.", "Every effect is settled.");
export const inboxPage = (main) => queuePage(main, QUESTIONS, "Inbox",
  "Decisions that runs are waiting for. The table answers many at once.", "Nothing waits for a decision.");
