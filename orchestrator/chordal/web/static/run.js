// One run. Each part asks for its own data, so a slow one holds up no other.

import { card, empty, failure, fill, h, number, paint, values } from "./dom.js";
import { graphPanel } from "./graph.js";
import { operationPanel } from "./operation.js";
import { attentionPanel } from "./run_attention.js";
import { runHeading } from "./run_heading.js";
import { progressLine } from "./run_progress.js";
import { runState } from "./run_state.js";
import { timelinePanel } from "./timeline.js";

function errorList({ errors, more_errors: more }, page) {
  const link = (error) => h("button.link", { onclick: () => page.pick(error.operation) }, error.operation);
  const rows = errors.map((error) => failure({ ...error, traceback: null }, link(error)));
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
    paint(errors, [run.errors, run.more_errors], () => errorList(run, page));
    paint(ports, [run.inputs, run.outputs], () => valueList(run));
  });
  const side = h("div.stack", null, attentionPanel(page), timelinePanel(page), errors, ports);
  return h("div.stack", null, progressLine(page), graphPanel(page), h("div.columns", null, operationPanel(page), side));
}

export function runPage(main, id) {
  document.title = `${id} · Chordal`;
  const page = runState(id);
  const heading = runHeading(page);
  page.on("run", () => heading.isConnected || fill(main, heading, parts(page)));
}
