// The list of runs. Its filters live in the address, so a filtered list can be bookmarked.

import { address, get, poll, runLink } from "./api.js";
import { chip, empty, failedItems, fill, h, localTime, pager, paint, pill } from "./dom.js";

const OUTCOMES = ["", "running", "held", "paused", "succeeded", "failed", "compensated", "cancelled"];

export function runsPage(main) {
  const query = Object.fromEntries(new URLSearchParams(location.search));
  const [chips, table] = [h("div.chips"), h("div.panel")];
  const earlier = [];
  let typing;

  function change(changes) {
    if (!("before" in changes)) earlier.length = 0;
    Object.assign(query, { before: "" }, changes);
    history.replaceState(null, "", address("/runs", query));
    refresh();
  }

  const row = (run) => h("tr", null,
    h("td.id", null, h("a", { href: runLink(run.run) }, run.run)),
    h("td", null, h("button.link.plain", { onclick: () => change({ workflow: run.workflow }) }, run.workflow)),
    h("td", { title: run.problem }, pill(run.outcome), " ", failedItems(run)),
    h("td.muted", null, localTime(run.submitted)));

  const search = h("input", {
    type: "search", placeholder: "Find a run by id or workflow", "aria-label": "Find a run", value: query.search,
    oninput: () => (clearTimeout(typing), (typing = setTimeout(() => change({ search: search.value }), 150))),
  });
  fill(main, h("div.heading", null, h("h1", null, "Runs")), h("div.filters", null, search, chips), table);

  const refresh = poll(async (current) => {
    const { outcome, workflow, failed_items, search, before } = query;
    const filtered = outcome || workflow || failed_items || search;
    paint(chips, [outcome, workflow, failed_items], () => [
      OUTCOMES.map((each) => chip(each || "all", each === (outcome ?? ""), () => change({ outcome: each }))),
      chip("with failed items", failed_items, () => change({ failed_items: failed_items ? "" : "true" })),
      workflow && chip(`${workflow} ×`, true, () => change({ workflow: "" })),
    ]);
    const page = await get("/runs", { outcome, workflow, failed_items, search, before });
    if (!current()) return;
    paint(table, [page, before, filtered], () => [
      page.runs.length === 0
        ? empty(filtered ? "No run matches." : "No runs yet. Start one with `chordal run`.")
        : h("table.rows", null,
          h("thead", null, h("tr", null, ["Run", "Workflow", "Outcome", "Submitted"].map((name) => h("th", null, name)))),
          h("tbody", null, page.runs.map(row))),
      pager(["Newer", before, () => change({ before: earlier.pop() })],
        ["Older", page.next, () => (earlier.push(query.before), change({ before: page.next }))]),
    ]);
  }, 2000);
}
