// The list of runs.

import { get, runLink } from "./api.js";
import { failedItems, fill, h, localTime, pill } from "./dom.js";
import { table } from "./table.js";

const OUTCOMES = ["", "running", "held", "paused", "succeeded", "failed", "compensated", "cancelled"];

async function load({ from, sort, ...query }) {
  const { runs, next } = await get("/runs", { ...query, before: from });
  return { rows: runs, next };
}

export function runsPage(main) {
  const list = table({
    noun: "run",
    nothing: "No runs yet. Start one with `chordal run`.",
    search: "Find a run by id or workflow",
    filters: [
      { field: "outcome", options: OUTCOMES.map((each) => [each, each || "all"]) },
      { field: "failed_items", label: "with failed items" },
      { field: "workflow" },
    ],
    columns: [
      { title: "Run", kind: "id", cell: (run) => h("a", { href: runLink(run.run) }, run.run) },
      { title: "Workflow", wide: true, cell: ({ workflow }) => h("button.link.plain", { onclick: () => list.set({ workflow }) }, workflow) },
      { title: "Outcome", cell: (run) => h("span", { title: run.problem }, pill(run.outcome), " ", failedItems(run)) },
      { title: "Submitted", kind: "muted", wide: true, cell: (run) => localTime(run.submitted) },
    ],
    keyOf: (run) => run.run,
    load,
  });
  fill(main, h("div.heading", null, h("h1", null, "Runs")), list.element);
}
