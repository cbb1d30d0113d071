// The card that shows a run's graph. It follows these fields of the address:
//
//   operation   the box that is chosen, which also decides the graph
//   within      the subworkflow whose graph is shown while nothing is chosen
//   near        whether only the chosen node and its neighbours are shown
//   at          the middle of what is in sight, and the scale
//   find        what is searched for

import { getOfRun, poll } from "./api.js";
import { chip, empty, fill, h, number, paint, plural } from "./dom.js";
import { zoomButtons } from "./gestures.js";
import { readGraph } from "./graph_nodes.js";
import { drawScene } from "./graph_scene.js";
import { nodeSearch } from "./graph_search.js";
import { stepLink } from "./run_tabs.js";
import { adjust, go, toGraph, toOperation, view, watch } from "./view.js";

const [NEIGHBOURS_LISTED, MARGINS, SETTLED_AFTER] = [6, 56, 200];
const URGENT = ["FAILED", "HELD", "RETRYING", "RUNNING", "WAITING"];
const mostUrgent = ({ nodes }) => URGENT.map((state) => nodes.find((node) => node.state === state)).find(Boolean);
const orNull = (error) => (error.status === 404 ? null : Promise.reject(error));

export function graphPanel(page) {
  const [title, stage, strip] = [h("h2", null, page.run.workflow), h("div.graph"), h("div.neighbours")];
  // `centre` is the node whose neighbours alone are shown. `clicked` is the place of the box that was just activated.
  let [graph, scene, centre, chosen, clicked, settling] = [];
  const search = nodeSearch({ onFound: (nodes) => scene?.highlight(nodes), onChoose });
  const neighboursOf = (node) => [...new Set([...graph.sourcesOf(node), ...graph.targetsOf(node)])];

  // Back goes one level up. So only the first choice in the run's own graph adds a step to the history.
  function choose(node, changes) {
    clicked = { operation: graph.operationOf(node), within: graph.within, node: node.id };
    (graph.within || chosen ? adjust : go)({ ...toOperation(clicked.operation), ...changes });
  }

  function onPick(node) {
    if (node.now.within && view().operation === graph.operationOf(node)) go(toGraph(node.now.within));
    else choose(node, { at: centre && centre !== node ? null : scene.position() });
  }

  // A node is shown with its neighbours alone if they lie too far apart to be read together.
  const visit = (node) => choose(node, { near: Boolean(centre) || !scene.canShow([node, ...neighboursOf(node)]) });

  function onChoose({ node, isInside }) {
    if (isInside && node.now.within) go({ ...toGraph(node.now.within), find: view().find });
    else visit(node);
  }

  function onMove() {
    clearTimeout(settling);
    settling = setTimeout(() => adjust({ at: scene.position() }), SETTLED_AFTER);
  }

  function stageScene() {
    const hadFocus = scene?.hasFocus();
    scene?.close();
    scene = drawScene(graph, centre ? [centre, ...neighboursOf(centre)] : graph.nodes, { onPick, onMove });
    if (!centre || !stage.style.getPropertyValue("--height")) stage.style.setProperty("--height", `${centre ? 10_000 : scene.height + MARGINS}px`);
    fill(stage, scene.elements);
    search.among(graph.nodes);
    return hadFocus;
  }

  function show(found, node, { near, at }) {
    const wanted = (near && node) || undefined;
    const isNew = found !== graph || wanted !== centre;
    if (found !== graph) (stage.style.removeProperty("--height"), fill(title, trail(page.run.workflow, found)));
    [graph, centre, chosen] = [found, wanted, node];
    const hadFocus = isNew && stageScene();
    scene.mark(chosen, chosen ? neighboursOf(chosen) : []);
    const position = at?.split("_").map(Number);
    if (position?.length !== 3 || !position.every(Number.isFinite)) scene.reveal(chosen ?? search.best() ?? mostUrgent(graph));
    else if (isNew || at !== scene.position()) scene.lookAt(...position);
    if (hadFocus) scene.focus(chosen);
    drawStrip();
  }

  const drawStrip = () => {
    const hadFocus = strip.contains(document.activeElement);
    paint(strip, [graph.within, chosen?.id, Boolean(centre), view().operation], () => (chosen ? neighbourLists(graph, chosen, centre, visit) : summary(graph)));
    if (hadFocus && !strip.contains(document.activeElement)) strip.querySelector(".chip")?.focus();
  };

  async function load(within) {
    const [drawing, states] = await Promise.all(["graph", "states"].map((what) => getOfRun(page.id, what, { within })));
    const found = readGraph(drawing, within);
    found.colour(states);
    return found;
  }

  async function follow(current) {
    const [fields, wasLive] = [view(), page.live];
    const { operation } = fields;
    const place = operation && (clicked?.operation === operation ? clicked : await getOfRun(page.id, "place", { operation }).catch(orNull));
    const within = place?.within ?? fields.within ?? "";
    const found = graph?.within === within ? graph : await load(within).catch(orNull);
    if (!current()) return;
    if (found) {
      clicked = place && { ...place, operation };
      if (found !== graph) found.isFinal = !wasLive;
      show(found, place ? found.named(place.node) : undefined, fields);
    } else {
      scene?.close();
      [graph, scene] = [];
      fill(stage, empty(["This run has no such graph. ", h("button.link", { onclick: () => go(toGraph(null)) }, "Show the run's graph")]));
      paint(strip, null, () => null);
    }
    page.onDrawn();
    return false;
  }

  let refresh;
  watch(["operation", "within", "near", "at"], () => (clearTimeout(settling), refresh ? refresh() : (refresh = poll(follow))));

  // It reads once more after the run has ended, and again for any graph that was read before that.
  poll(async () => {
    const [shown, wasLive] = [graph, page.live];
    if (!shown || shown.isFinal || !stage.checkVisibility()) return;
    shown.colour(await getOfRun(page.id, "states", { within: shown.within }));
    shown.isFinal = !wasLive;
    if (shown === graph) search.among(graph.nodes);
  }, 700);

  const zoom = zoomButtons({ zoom: (factor) => scene?.zoom(factor), fit: () => scene?.fit() });
  return h("section.panel.drawn", null, h("header", null, title, h("div.tools", null, search.element, zoom)), stage, strip);
}

// Each step of the trail opens the graph that holds the next subworkflow, with that one chosen.
function trail(workflow, { trail: steps }) {
  const labels = [workflow, ...steps.map((step) => step.label)];
  const up = (step) => go({ ...toOperation(step.operation), near: null, find: null });
  return h("nav.trail", { "aria-label": "Subworkflows" }, labels.map((label, at) =>
    (at < steps.length ? h("button.link", { onclick: () => up(steps[at]) }, label) : h("span", null, label))));
}

const summary = ({ nodes, edges }) =>
  h("span.muted", null, `${plural(nodes.length, "node")} and ${plural(edges.length, "edge")}. Choose a node to see its neighbours.`);

function neighbourLists(graph, node, centre, visit) {
  const toggle = () => (centre ? adjust : go)({ near: !centre, at: null });
  const list = (label, nodes) => h("div", { role: "group", "aria-label": label },
    h("span.muted", null, nodes.length > NEIGHBOURS_LISTED ? `${label} ${number(nodes.length)}` : label),
    nodes.length === 0 && h("span.muted", null, "nothing"),
    nodes.slice(0, NEIGHBOURS_LISTED).map((other) => h("button.link", { onclick: () => visit(other) }, other.id)),
    nodes.length > NEIGHBOURS_LISTED && h("span.muted", null, "…"));
  return [
    list("Comes after", graph.sourcesOf(node)), list("Leads to", graph.targetsOf(node)),
    h("span.tools", null, stepLink(view().operation, "Details"), chip("Only neighbours", centre, toggle)),
  ];
}
