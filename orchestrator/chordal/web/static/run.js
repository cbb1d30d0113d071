// One run. Each part asks for its own data, so a slow one holds up no other.

import { watchSpending } from "./budget.js";
import { card, empty, failure, fill, h, number, paint, values } from "./dom.js";
import { graphPanel } from "./graph.js";
import { operationPanel } from "./operation.js";
import { familyPanel } from "./resume.js";
import { attentionPanel } from "./run_attention.js";
import { filesPanel } from "./run_files.js";
import { runHeading } from "./run_heading.js";
import { itemsPanel } from "./run_items.js";
import { logsPanel } from "./run_logs.js";
import { progressLine } from "./run_progress.js";
import { runState } from "./run_state.js";
import { heldStill, runTabs, stepLink } from "./run_tabs.js";
import { timelinePanel } from "./timeline.js";

const TABS = [
  { name: "graph", title: "Graph", build: graphPanel },
  { name: "timeline", title: "Timeline", build: timelinePanel },
  { name: "items", title: "Items", build: itemsPanel },
  { name: "logs", title: "Logs", build: logsPanel },
  { name: "files", title: "Files", build: filesPanel },
];

function errorList({ errors, more_errors: more }) {
  const rows = errors.map((error) => failure({ ...error, traceback: null }, error.operation && stepLink(error.operation)));
  return errors.length > 0 && card("Errors", h("div.inside.scrolls", null, rows, more > 0 && empty(`And ${number(more)} more.`)));
}

function valueList({ inputs, outputs }) {
  const parts = [["Inputs", values(inputs)], ["Outputs", values(outputs)]].filter(([, list]) => list);
  return parts.map(([title, list]) => card(title, h("div.inside", null, list)));
}

function parts(page) {
  if (page.run.evidence === "removed") return h("div.panel", null, empty("Only this run's outcome is kept: `chordal gc` removed its evidence."));
  const [errors, ports] = [h("div"), h("div.stack")];
  page.on("run", (run) => {
    paint(errors, [run.errors, run.more_errors], () => errorList(run));
    paint(ports, [run.inputs, run.outputs], () => valueList(run));
  });
  watchSpending(page);
  const side = h("div.stack", null, heldStill(attentionPanel(page)), errors, familyPanel(page), ports);
  return [progressLine(page), runTabs(page, TABS), h("div.columns", null, operationPanel(page), side)];
}

export function runPage(main, id) {
  document.title = `${id} · Chordal`;
  const page = runState(id);
  const heading = runHeading(page);
  page.on("run", () => heading.isConnected || fill(main, heading, parts(page)));
}
