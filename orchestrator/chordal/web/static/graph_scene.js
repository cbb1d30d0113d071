// Some nodes of a graph, laid out and seen through a camera. Only what is in sight is drawn, in as much detail as can be read.

import { fill, h, paint, svg } from "./dom.js";
import { clamp, followGestures } from "./gestures.js";
import { camera as makeCamera } from "./graph_camera.js";
import { boxContents, heightOf, titleOf } from "./graph_nodes.js";
import { blockShapes, edgeShapes } from "./graph_shapes.js";
import { layOut } from "./layout.js";

const [DETAILED, COMFORTABLE, NAME_FONT] = [0.62, 0.8, 12];
const [ALWAYS_DRAWN, MOST_DRAWN, CROWDED] = [250, 1500, 300];
const [MAP_WIDTH, MAP_HEIGHT] = [150, 84];

// It calls `onPick(node)` when a box is activated, and `onMove()` when the user has panned or zoomed.
export function drawScene(graph, nodes, { onPick, onMove }) {
  const { boxWidth, legible } = graph;
  const layout = arranged(graph, nodes);
  const { boxes, boxOf, width, height } = layout;
  const picture = { left: 0, top: 0, right: width, bottom: height };
  const [lines, buttons, hint] = [svg("svg", { "aria-hidden": "true" }), new Map(), h("p.hint", { hidden: true }, "Zoom in to see every edge.")];
  const canvas = h("div.canvas", null, lines);
  const map = overviewMap(picture, (x, y) => move(() => camera.look(x, y, camera.scale)));
  const viewport = h("div.viewport", {
    tabindex: 0, role: "group", "aria-label": "Graph. Arrow keys move it, and + and - zoom.", onclick: pickBlock,
    onscroll: () => {
      // The browser has scrolled to a box that it found or focused.
      const { scrollLeft, scrollTop } = viewport;
      viewport.scrollTo(0, 0);
      if (scrollLeft || scrollTop) move(() => camera.pan(-scrollLeft, -scrollTop));
    },
  }, canvas);
  const camera = makeCamera(viewport, picture);
  let [chosen, near, found, frame, aim] = [null, new Set(), null, 0, () => camera.frame(picture, camera.scaleFor(picture))];

  const boundsOf = (some) => [...some].map((node) => boxOf.get(node)).reduce((all, { x, y, height }) => ({
    left: Math.min(all.left, x), top: Math.min(all.top, y - height / 2), right: Math.max(all.right, x + boxWidth), bottom: Math.max(all.bottom, y + height / 2),
  }), { left: Infinity, top: Infinity, right: -Infinity, bottom: -Infinity });
  const marks = (node) => [node === chosen && "chosen", near.has(node) && "near", found && (found.has(node) ? "found" : "passed")].filter(Boolean);
  const redraw = () => (frame ||= requestAnimationFrame(draw));

  function move(change) {
    change();
    aim = null;
    redraw();
    onMove();
  }

  // The camera is aimed only once the viewport has a size, which it lacks in a hidden tab.
  function draw() {
    frame = 0;
    if (viewport.clientWidth === 0) return;
    aim?.();
    aim = null;
    const [sight, { scale }] = [camera.sight(), camera];
    const inSight = boxes.filter(({ x, y, height }) => x + boxWidth > sight.left && x < sight.right && y + height > sight.top && y - height < sight.bottom);
    const isFar = boxes.length > ALWAYS_DRAWN && (scale < 0.6 * legible || inSight.length > MOST_DRAWN);
    const { shapes, isThinned, count } = edgeShapes(layout, boxWidth, sight, chosen);
    fill(lines, shapes, isFar && blockShapes(inSight, boxWidth, 0.5 / scale, (node) => [node.state, ...marks(node)].join(".")));
    drawBoxes(isFar ? [] : boxes.length > ALWAYS_DRAWN ? inSight : boxes, inSight);
    canvas.style.transform = `scale(${scale}) translate(${-sight.left}px, ${-sight.top}px)`;
    canvas.style.setProperty("--pixel", `${1 / scale}px`);
    canvas.style.setProperty("--name", `${Math.min(NAME_FONT / scale, graph.largestFont)}px`);
    canvas.classList.toggle("afar", scale < DETAILED);
    canvas.classList.toggle("crowded", count > CROWDED);
    viewport.classList.toggle("roams", !camera.sees(picture) || scale < DETAILED);
    hint.hidden = !isThinned;
    map.show(sight, !camera.sees(picture));
  }

  function drawBoxes(drawn, inSight) {
    const kept = new Set(drawn.map((box) => box.node));
    for (const [node, button] of buttons) {
      if (kept.has(node)) continue;
      if (button === document.activeElement) viewport.focus({ preventScroll: true });
      button.remove();
      buttons.delete(node);
    }
    // Tab stops at one box only. The arrow keys lead from there to the others.
    const stop = (inSight.find(({ node }) => buttons.get(node) === document.activeElement) ?? inSight.find(({ node }) => node === chosen) ?? inSight[0])?.node;
    for (const box of drawn) {
      const { node } = box;
      if (!buttons.has(node)) buttons.set(node, canvas.appendChild(buttonFor(box)));
      const [button, className] = [buttons.get(node), ["box", node.sort.type, node.state, ...marks(node)].join(" ")];
      if (button.className !== className) Object.assign(button, { className, title: titleOf(node), ariaPressed: node === chosen });
      button.tabIndex = node === stop ? 0 : -1;
      paint(button, node.now, () => boxContents(node));
    }
  }

  const buttonFor = (box) => h("button", {
    "data-node": box.node.id, onclick: (event) => (event.stopPropagation(), onPick(box.node)), onkeydown: (event) => stepFrom(box, event),
    style: { left: `${box.x}px`, top: `${box.y - box.height / 2}px`, width: `${boxWidth}px`, height: `${box.height}px` },
  });

  // Left and right follow an edge. Up and down stay in the column.
  function stepFrom(box, event) {
    const column = (side) => boxes.filter(({ x, y }) => x === box.x && Math.sign(y - box.y) === side);
    const joined = (others) => others.map((node) => boxOf.get(node)).filter(Boolean);
    const choices = {
      ArrowLeft: () => joined(graph.sourcesOf(box.node)), ArrowRight: () => joined(graph.targetsOf(box.node)),
      ArrowUp: () => column(-1), ArrowDown: () => column(1),
    }[event.key];
    if (!choices || event.altKey || event.metaKey) return;
    event.preventDefault();
    const distance = ({ x, y }) => Math.hypot(x - box.x, y - box.y);
    const next = choices().reduce((best, other) => (best && distance(best) <= distance(other) ? best : other), null);
    if (!next) return;
    if (!camera.sees(boundsOf([next.node]))) move(() => camera.frame(boundsOf([next.node]), camera.scale));
    focus(next.node);
  }

  function focus(node) {
    draw();
    (buttons.get(node) ?? viewport).focus({ preventScroll: true });
  }

  // A click on a block, which is too small to read, goes close to it.
  function pickBlock(event) {
    const { x, y } = camera.under({ x: event.clientX, y: event.clientY });
    const hit = buttons.size === 0 && boxes.find((box) => x >= box.x && x <= box.x + boxWidth && Math.abs(y - box.y) <= box.height / 2 + 6);
    if (hit) (move(() => camera.zoom(COMFORTABLE / camera.scale, { x: event.clientX, y: event.clientY })), onPick(hit.node));
  }

  const fitsLegibly = (bounds) => camera.scaleFor(bounds) >= legible;

  // Shows the whole if it can be read. Failing that, it shows the node, with its neighbours if it is chosen, or the beginning.
  function aimAt(node) {
    if (fitsLegibly(picture) && (!chosen || camera.scaleFor(picture) >= DETAILED)) return camera.frame(picture, camera.scaleFor(picture));
    if (!node) return camera.frame(boundsOf([boxes[0].node]), legible);
    const round = boundsOf(node === chosen ? [node, ...near] : [node]);
    const [bounds, scale] = fitsLegibly(round)
      ? [round, clamp(camera.scaleFor(round), legible, COMFORTABLE)] : [boundsOf([node]), nodes === graph.nodes ? COMFORTABLE : legible];
    // It goes in the very middle, since at an edge it could lie under the map.
    camera.look((bounds.left + bounds.right) / 2, (bounds.top + bounds.bottom) / 2, scale);
  }

  const controls = {
    pan: (dx, dy) => move(() => camera.pan(dx, dy)),
    zoom: (factor, point) => move(() => camera.zoom(factor, point)),
    fit: () => move(() => camera.frame(picture, camera.scaleFor(picture))),
  };
  followGestures(viewport, { ...controls, takesWheel: (isInward) => !camera.sees(picture) || (isInward && camera.scale < DETAILED) });
  const sizes = new ResizeObserver(draw);
  sizes.observe(viewport);

  function recolour() {
    map.fill((gap) => blockShapes(boxes, boxWidth, gap, (node) => (found?.has(node) ? "found" : node.state)));
    redraw();
  }

  return {
    ...controls, height, focus, recolour,
    elements: [viewport, map.element, hint],
    close: () => (sizes.disconnect(), cancelAnimationFrame(frame)),
    hasFocus: () => viewport.contains(document.activeElement),
    canShow: (some) => some.every((node) => boxOf.has(node)) && fitsLegibly(boundsOf(some)),
    position: () => [Math.round(camera.x), Math.round(camera.y), Number(camera.scale.toPrecision(3))].join("_"),
    lookAt: (x, y, scale) => ((aim = () => camera.look(x, y, scale)), redraw()),
    reveal: (node) => ((aim = () => aimAt(node)), redraw()),
    mark(node, neighbours) {
      [chosen, near] = [node, new Set(neighbours.filter((other) => boxOf.has(other)))];
      redraw();
    },
    highlight: (some) => ((found = some && new Set(some)), recolour()),
  };
}

// `boxes` come level by level, and from the top down in each.
function arranged(graph, nodes) {
  const position = new Map(nodes.map((node, at) => [node, at]));
  const edges = graph.edges.filter((edge) => position.has(edge.from) && position.has(edge.to));
  const ends = edges.map((edge) => ({ from: position.get(edge.from), to: position.get(edge.to) }));
  const { boxes, runsOf, levels, width, height } = layOut(nodes.map(heightOf), ends, graph.boxWidth);
  boxes.forEach((box, at) => (box.node = nodes[at]));
  return {
    boxes: levels.flat().filter((vertex) => vertex.node), runsOf, width, height,
    routes: edges.map((edge, at) => ({ edge, from: boxes[ends[at].from], to: boxes[ends[at].to] })),
    boxOf: { get: (node) => boxes[position.get(node)], has: (node) => position.has(node) },
  };
}

// The whole graph in small, with a frame round what is in sight. Pressing on it looks there.
function overviewMap({ right: width, bottom: height }, lookAt) {
  const scale = Math.min(MAP_WIDTH / width, MAP_HEIGHT / height);
  const [blocks, frame] = [svg("g"), svg("rect")];
  function look(event) {
    if (event.buttons !== 1) return;
    const corner = picture.getBoundingClientRect();
    lookAt((event.clientX - corner.left) / scale, (event.clientY - corner.top) / scale);
  }
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale }, blocks, frame);
  const element = h("div.map", { "aria-hidden": "true", hidden: true, onpointerdown: look, onpointermove: look }, picture);
  return {
    element,
    fill: (shapes) => fill(blocks, shapes(0.5 / scale)),
    show({ left, top, right, bottom }, isNeeded) {
      element.hidden = !isNeeded;
      for (const [name, value] of Object.entries({ x: left, y: top, width: right - left, height: bottom - top })) frame.setAttribute(name, value);
    },
  };
}
