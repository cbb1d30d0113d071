// A graph's nodes and edges as the server gives them, and what a node's box says.

import { h, meter, number, word } from "./dom.js";
import { clamp } from "./gestures.js";

const [HEIGHT, LOOP_HEIGHT, PADDING, STATUS] = [62, 104, 24, 80];
const [FONT, LETTER, LARGEST_FONT, LEGIBLE_FONT] = [13, 0.62, 36, 10];
const PENDING = { state: "PENDING" };

export function readGraph(drawing, within) {
  const names = new Map(Object.entries(drawing.names));
  const nodes = drawing.nodes.map((id, at) => ({ id, name: names.get(id), sort: drawing.sorts[drawing.sort_of[at]], now: PENDING, state: "PENDING" }));
  const edges = [];
  for (const [kind, ends] of Object.entries(drawing.edges)) {
    for (let at = 0; at < ends.length; at += 2) edges.push({ from: nodes[ends[at]], to: nodes[ends[at + 1]], kind });
  }
  return {
    within, nodes, edges, workflow: drawing.workflow, trail: drawing.trail, ...sizesFor(nodes),
    named: (id) => nodes.find((node) => node.id === id),
    operationOf: (node) => node.now.operation ?? within + node.id,
    sourcesOf: (node) => edges.filter((edge) => edge.to === node).map((edge) => edge.from),
    targetsOf: (node) => edges.filter((edge) => edge.from === node).map((edge) => edge.to),
    colour(states) {
      for (const node of nodes) [node.now, node.state] = [states[node.id], stateOf(states[node.id])];
    },
  };
}

// Boxes are as wide as most ids need, and a loop's state stands beside its id. From afar a box shows its id alone, in letters up to `largestFont`.
// `legible` is the least scale at which that can be read.
function sizesFor(nodes) {
  const lengths = Uint32Array.from(nodes, (node) => node.id.length).sort();
  const letters = LETTER * (lengths[Math.floor(0.95 * lengths.length)] ?? 1);
  const forLoops = nodes.reduce((most, { id, sort }) => (sort.body ? Math.max(most, 168, LETTER * id.length * FONT + PADDING + STATUS) : most), 0);
  const boxWidth = Math.round(clamp(Math.max(letters * FONT + PADDING, forLoops), 136, 260));
  const largestFont = clamp((boxWidth - PADDING) / letters, FONT, LARGEST_FONT);
  return { boxWidth, largestFont, legible: LEGIBLE_FONT / largestFont };
}

// A loop that runs nothing while an item is held is itself held.
const stateOf = ({ state, counts }) => (state === "RUNNING" && counts?.HELD && !counts.RUNNING && !counts.READY ? "HELD" : state);

export const heightOf = (node) => (node.sort.body ? LOOP_HEIGHT : HEIGHT);
export const titleOf = (node) => `${node.id}${node.name ? ` (${node.name})` : ""}: ${node.sort.kind}, ${word(node.state)}`;

export function boxContents({ id, name, sort, state, now: { counts, total, attempt } }) {
  const status = h("span.status", null, word(state), attempt > 1 && ` · try ${attempt}`);
  if (!sort.body) return [h("b", null, id), h("small", null, name ?? sort.kind), status];
  const troubles = ["FAILED", "HELD"].filter((each) => counts?.[each]).map((each) => `${number(counts[each])} ${word(each)}`);
  const done = total > 0 ? `${number(counts.SUCCEEDED ?? 0)} of ${number(total)}` : "\u00a0";
  return [
    h("span.line", null, h("b", null, id), status),
    h("span.body", null, h("b", null, `↻ ${sort.body}`), meter(counts ?? {}, total), h("small", null, [...troubles, done].join(" · "))),
  ];
}
