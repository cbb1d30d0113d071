// The tab that lists a loop's items.

import { getOfRun, poll } from "./api.js";
import { empty, fill, h, number, paint, pill, word } from "./dom.js";
import { save } from "./downloads.js";
import { RESOLVE } from "./effects.js";
import { resumeDialog } from "./resume.js";
import { stepLink } from "./run_tabs.js";
import { table } from "./table.js";
import { go, view, watch } from "./view.js";

const STATES = ["FAILED", "HELD", "WAITING", "RUNNING", "READY", "PENDING", "SUCCEEDED", "CANCELLED"];

// The changes of view that open a loop's items, or those in one state.
export const toItems = (loop, state = null) => ({ tab: "items", loop, "items.state": state, "items.search": null, "items.from": null });

const result = ({ error, value, effect }) =>
  error ? h("span.problem", null, h("code", null, error.code), " ", error.message) : effect ? effect.held : value && h("code", null, value);

const attempts = ({ reused, attempt }) => (reused ? h("span.muted", null, reused === "cache" ? "cached" : "reused") : number(attempt));

// The action on effects, given items in their place.
function resolving(run) {
  const effectOf = ({ attended, effect }) => ({ run, operation: attended, ...effect });
  return {
    ...RESOLVE,
    refusal: (row) => !row.effect && "it has no unsettled effect",
    fields: (rows) => RESOLVE.fields(rows.map(effectOf)),
    ownFields: (row) => RESOLVE.ownFields(effectOf(row)),
    foretell: (row, data) => RESOLVE.foretell(effectOf(row), data),
    run: (row, data) => RESOLVE.run(effectOf(row), data),
  };
}

function itemTable(page, loop) {
  const query = () => ({ loop, ...Object.fromEntries(["search", "state", "sort"].map((field) => [field, view()[`items.${field}`]])) });
  const chosen = (rows) => ({ loop, sort: query().sort, indexes: rows.map(({ index }) => index).join() });
  const list = table({
    name: "items",
    noun: "item",
    nothing: "This loop has no items.",
    search: "Find an item, a result or an error",
    limit: 25,
    sort: "index",
    filters: [{ field: "state", options: [["", "all"], ...STATES.map((state) => [state, word(state)])] }],
    columns: [
      { title: "Key", sort: "key", kind: "id", cell: (row) => stepLink(row.attended ?? row.operation, row.key ?? `item ${row.index}`) },
      { title: "State", sort: "state", cell: (row) => pill(row.state) },
      { title: "Item", sort: "item", wide: true, cell: (row) => h("div.clipped", null, h("code", null, row.item)) },
      { title: "Result", cell: (row) => h("div.clipped", null, result(row)) },
      { title: "Attempts", sort: "-attempt", wide: true, kind: "number", cell: attempts },
      { title: "Index", sort: "index", wide: true, kind: "number", cell: (row) => number(row.index) },
    ],
    keyOf: (row) => String(row.index),
    labelOf: (row) => row.attended ?? row.operation,
    describe: (row) => h("pre.value", null, row.item),
    live: () => page.live && page.tab === "items",
    async load({ from, ...rest }) {
      const { operations, ...found } = await getOfRun(page.id, "members", { of: loop, ...rest, start: from });
      return { rows: operations, ...found };
    },
    actions: [
      page.live && resolving(page.id),
      { label: "Download as CSV", open: (rows) => save(page.id, "items.csv", chosen(rows)) },
      { label: "Run again", action: "resume", offered: () => !page.live, open: (rows) => resumeDialog(page, rows) },
    ].filter(Boolean),
  });
  list.element.querySelector(".filters").append(h("button.action.last", { onclick: () => save(page.id, "items.csv", query()) }, "Download this list as CSV"));
  return list;
}

export function itemsPanel(page) {
  const [chooser, holder] = [h("div.loops"), h("div")];
  let [loops, list, shown] = [null, null, null];

  function show() {
    if (!loops) return;
    const loop = view().loop ?? loops[0];
    const names = [...new Set([...loops, loop])];
    const select = () => h("select", { "aria-label": "Loop", onchange: ({ target }) => go(toItems(target.value)) }, names.map((name) => h("option", { value: name }, name)));
    paint(chooser, names, () => loop && [h("span.muted", null, "Items of"), names.length > 1 ? select() : h("b", null, loop)]);
    if (names.length > 1) chooser.lastChild.value = loop;
    if (shown === loop) return;
    shown = loop;
    list?.stop();
    list = loop && itemTable(page, loop);
    fill(holder, list ? list.element : h("div.panel", null, empty("This run has no loops.")));
  }

  const refresh = poll(async (current) => {
    const again = page.live && page.tab === "items";
    const found = await getOfRun(page.id, "loops");
    if (current()) (loops = found.loops), show();
    return again;
  }, 3000);
  watch(["loop"], show);
  page.on("tab", (tab) => tab === "items" && (refresh(), list?.refresh()));
  return h("div", null, chooser, holder);
}
