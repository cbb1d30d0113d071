// The card that holds a run's graph.

import { getOfRun, poll } from "./api.js";
import { card, fill, h } from "./dom.js";
import { drawGraph } from "./graph.js";

export function graphPanel(page, progress) {
  const [holder, title] = [h("div.graph"), h("span", null, "Graph")];
  let graph = null;
  const refresh = poll(async (current) => {
    const { live, within } = page;
    if (!graph) {
      const drawing = await getOfRun(page.id, "graph", { within });
      if (!current()) return;
      graph = drawGraph(holder, drawing, within, page.pick);
      graph.mark(page.operation);
      fill(title, within ? [h("button.link", { onclick: () => page.enter("") }, "Graph"), `/ ${within.slice(0, -1)}`] : "Graph");
    }
    const states = await getOfRun(page.id, "states", { within });
    if (!current()) return;
    graph.colour(states);
    graph.mark(page.operation);
    page.onDrawn();
    return live;
  }, 700);
  page.on("enter", () => ((graph = null), refresh()));
  page.on("pick", (operation) => graph?.mark(operation));
  return card(title, holder, progress);
}
