// The SVG paths of a graph. All the edges or boxes that look alike are one path, so a large graph has few elements.

import { svg } from "./dom.js";

const [TURN, ARROW, MOST_EDGES] = [20, 7, 12_000];

function edgeLine({ runs, floor }) {
  let [[, x, y], [tip, , tipY]] = [runs[0], runs.at(-1)];
  let line = `M${x},${y | 0}`;
  if (floor) return `${line}h${TURN}V${floor | 0}H${tip - TURN}V${tipY | 0}H${tip - ARROW}`;
  for (const [left, right, level] of [...runs.slice(1, -1), [tip - ARROW, tip - ARROW, tipY]]) {
    const bend = (left - x) >> 1;
    line += `C${x + bend},${y | 0} ${left - bend},${level | 0} ${left},${level | 0}${right > left ? `H${right}` : ""}`;
    [x, y] = [right, level];
  }
  return line;
}

function paths(tag, pieces) {
  return [...pieces].map(([classes, own]) => svg(`${tag}.${classes}`, { d: [...own].join("") }));
}

function add(pieces, classes, piece) {
  if (!pieces.has(classes)) pieces.set(classes, new Set());
  pieces.get(classes).add(piece);
}

// Each of `routes` has an `edge` and the boxes that it leads `from` and `to`. Those of the `chosen` node are lit, and lie on top.
// If there are too many to tell apart, it draws only those that end in sight, and failing that none. It then says `isThinned`.
export function edgeShapes({ routes, runsOf }, width, sight, chosen) {
  const inSight = ({ x, y }) => x + width >= sight.left && x <= sight.right && y >= sight.top && y <= sight.bottom;
  const crossing = routes.filter(({ from: a, to: b }) => {
    if (Math.max(a.x, b.x) + width + TURN < sight.left || Math.min(a.x, b.x) - TURN > sight.right) return false;
    return b.level !== a.level + 1 || (Math.max(a.y, b.y) + b.room >= sight.top && Math.min(a.y, b.y) - a.room <= sight.bottom);
  });
  const isLit = ({ edge }) => edge.from === chosen || edge.to === chosen;
  const tests = [({ from, to }) => inSight(from) || inSight(to), isLit, () => false];
  const shown = tests.reduce((left, test) => (left.length > MOST_EDGES ? left.filter(test) : left), crossing);
  const [lines, heads] = [new Map(), new Map()];
  for (const route of [...shown.filter((each) => !isLit(each)), ...shown.filter(isLit)]) {
    const { edge, from, to } = route;
    const classes = `${edge.kind}.${isLit(route) ? "lit" : edge.to.state === "PENDING" ? "idle" : ""}`;
    add(lines, classes, (route.line ??= edgeLine(runsOf(from, to))));
    add(heads, classes, `M${to.x},${to.y | 0}l-${ARROW + 1},-4v8z`);
  }
  return { shapes: [paths("path.edge", lines), paths("path.arrowhead", heads)], isThinned: shown.length < crossing.length, count: shown.length };
}

// Plain blocks, for when boxes are too small to read. Those of a column that lie closer than `gap` are joined.
export function blockShapes(boxes, width, gap, classesOf) {
  const [blocks, open] = [[], new Map()];
  for (const box of boxes) {
    const [classes, top, above] = [classesOf(box.node), box.y - box.height / 2, open.get(box.x)];
    if (above?.classes === classes && top > above.top && top - above.bottom < gap) above.bottom = top + box.height;
    else open.set(box.x, blocks[blocks.push({ classes, x: box.x, top, bottom: top + box.height }) - 1]);
  }
  const pieces = new Map();
  for (const { classes, x, top, bottom } of blocks) add(pieces, classes, `M${x},${top | 0}h${width}V${bottom | 0}h-${width}z`);
  return paths("path.block", pieces);
}
