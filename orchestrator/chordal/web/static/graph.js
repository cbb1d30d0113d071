// A run's graph. The boxes are placed once, and then only recoloured.

import { plural, fill, h, meter, number, paint, svg, word } from "./dom.js";
import { layOut, WIDTH } from "./layout.js";

const SMALLEST_ZOOM = 0.7;
const WORST_FIRST = ["FAILED", "HELD", "RETRYING", "RUNNING", "WAITING", "READY", "CANCELLED", "PENDING", "COMPENSATED", "SUCCEEDED", "SKIPPED"];
const BUSY = ["PENDING", "READY", "RUNNING", "WAITING", "RETRYING", "HELD"];
const heightOf = (box) => (box.body ? 108 : box.size ? 84 : 68);

function curve(path) {
  const parts = path.slice(1).map((to, index) => {
    const from = path[index];
    const [start, end] = [from.x + WIDTH, to.x - (to.box ? 5 : 0)];
    const bend = Math.max((end - start) / 2, 16);
    return `C${start + bend},${from.y} ${end - bend},${to.y} ${end},${to.y}` + (to.box ? "" : `h${WIDTH}`);
  });
  return `M${path[0].x + WIDTH},${path[0].y}` + parts.join("");
}

function contents(box, state, now) {
  const { counts = {}, total = box.size, attempt } = now;
  const done = Object.entries(counts).reduce((sum, [name, count]) => sum + (BUSY.includes(name) ? 0 : count), 0);
  const troubles = ["FAILED", "HELD"].filter((name) => counts[name]).map((name) => `${number(counts[name])} ${word(name)}`);
  const parts = [...troubles, total && now.counts ? `${number(done)} of ${number(total)}` : "\u00a0"];
  const tally = h("small", null, parts.join(" · "));
  const status = h("span.status", null, word(state), attempt > 1 && ` · try ${attempt}`);
  if (box.size) return [h("b", null, plural(box.size, "node")), h("small", null, box.kind), meter(counts, total), tally];
  if (!box.body) return [h("b", null, box.id), h("small", null, box.kind), status];
  return [
    h("span.line", null, h("b", null, box.id), status),
    h("span.body", null, h("b", null, `↻ ${box.body.id}`), meter(counts, total), tally),
  ];
}

function stateOf(now) {
  if (now.state === "RUNNING" && now.counts?.HELD && !now.counts.RUNNING && !now.counts.READY) return "HELD";
  return now.state ?? WORST_FIRST.find((state) => now.counts?.[state]) ?? "PENDING";
}

export function drawGraph(holder, drawing, prefix, onPick) {
  const { vertices, routes, width, height } = layOut(drawing.boxes, drawing.edges, heightOf);
  let states = {};
  const operationOf = (id) => states[id]?.operation ?? prefix + id;
  const buttons = new Map([...vertices].map(([id, { box, x, y, height }]) => [id, h("button", {
    "data-node": id, title: box.size ? box.kind : `${id}: ${box.kind}`, onclick: () => onPick(operationOf(id)),
    style: { left: `${x}px`, top: `${y - height / 2}px`, width: `${WIDTH}px`, height: `${height}px` },
  })]));
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 3, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" },
    svg("path", { d: "M0,0L8,4L0,8z" }));
  const lines = routes.map((route) => svg(`path.edge.${route.kind}`, { d: curve(route.path), "marker-end": "url(#arrow)" }));
  const canvas = h("div.canvas", { style: { width: `${width}px`, height: `${height}px` } },
    svg("svg", { width, height, "aria-hidden": "true" }, arrow, lines), [...buttons.values()]);
  fill(holder, canvas);
  const fit = () => (canvas.style.zoom = Math.min(1, Math.max((holder.offsetWidth - 72) / width, SMALLEST_ZOOM)));
  new ResizeObserver(fit).observe(holder);

  function colour(found) {
    states = found;
    for (const [id, button] of buttons) {
      const [{ box }, now] = [vertices.get(id), states[id] ?? {}];
      button.className = `box ${box.type} ${stateOf(now)}`;
      paint(button, now, () => contents(box, stateOf(now), now));
    }
    routes.forEach((route, index) => lines[index].classList.toggle("idle", stateOf(states[route.to] ?? {}) === "PENDING"));
  }

  function mark(operation) {
    for (const [id, button] of buttons) {
      const own = operationOf(id);
      const picked = operation === own || ["[", "#", "/", ":call/"].some((joint) => operation?.startsWith(own + joint));
      button.setAttribute("aria-pressed", String(picked));
    }
  }

  colour({});
  return { colour, mark };
}
