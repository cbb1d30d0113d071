// Lays a graph out in levels, from left to right, in time that grows with its size and no faster.
// A graph that is far from the shape of a screen is wrapped: a wide level into several columns, and many levels into bands.

const [COLUMN_GAP, BLOCK_GAP, ROW_GAP, LINE_GAP, BAND_GAP, SWEEPS] = [44, 70, 16, 8, 44, 6];
const SCREEN_SHAPE = 2.6;
const [FEWEST_ROWS, FEWEST_COLUMNS] = [20, 20];
const MOST_WAYPOINTS = 20_000;
const [LARGE, FAN] = [20_000, 5];

// `heights` has each box's height, and each of `edges` names two boxes, `from` and `to`, by position.
// Gives the boxes, with the left (`x`) and the middle (`y`) of each, and `runsOf`, which gives an edge's route.
export function layOut(heights, edges, boxWidth) {
  const boxes = heights.map((height, index) => vertex(height, 0, index));
  for (const { from, to } of edges) join(boxes[from], boxes[to]);
  const levels = [];
  for (const box of assignLevels(boxes)) (levels[box.level] ??= []).push(box);
  const pitch = boxWidth + COLUMN_GAP;
  const area = pitch * heights.reduce((sum, height) => sum + height + ROW_GAP, 0);
  const rows = Math.max(FEWEST_ROWS, Math.ceil(Math.sqrt(area / SCREEN_SHAPE) / ((heights[0] ?? 0) + ROW_GAP)));
  const widths = levels.map((level) => Math.ceil(level.length / rows));
  const bands = assignBands(levels, widths, pitch);
  const chains = addWaypoints(boxes, edges, levels, widths, bands);
  arrange(levels, widths, boxes.length > LARGE ? 2 : SWEEPS);
  const size = place(levels, widths, bands, pitch);
  return { boxes, levels, ...size, runsOf: (from, to) => runsOf(from, to, chains.get(from.index), levels) };
}

const vertex = (height, level, index = -1) => ({ index, height, level, before: [], after: [], x: 0, y: 0, wish: 0, room: 0 });
const join = (from, to) => (from.after.push(to), to.before.push(from));

// Puts each box after all that lead to it. An edge that closes a cycle, as one to a shared compensator may, points backwards.
// Gives the boxes depth first, which keeps those of one branch together.
function assignLevels(boxes) {
  const missing = boxes.map((box) => box.before.length);
  const [order, placed] = [[], new Uint8Array(boxes.length)];
  for (const root of [...boxes.filter((box) => box.before.length === 0), ...boxes]) {
    for (const stack = placed[root.index] ? [] : [root]; stack.length > 0;) {
      const box = stack.pop();
      placed[box.index] = 1;
      order.push(box);
      for (const next of box.after.toReversed()) {
        if (placed[next.index]) continue;
        next.level = Math.max(next.level, box.level + 1);
        if (--missing[next.index] === 0) stack.push(next);
      }
    }
  }
  // A box with more edges out than in is moved up to what it leads to, which shortens them.
  for (const box of order.toReversed()) {
    if (box.after.length > box.before.length) box.level = Math.max(box.level, least(box.after, (next) => next.level) - 1);
  }
  return order;
}

const least = (items, measure) => items.reduce((found, item) => Math.min(found, measure(item)), Infinity);

// Gives each level's band. Like the lines of a text, each band is read from the left.
function assignBands(levels, widths, pitch) {
  const columns = widths.reduce((sum, width) => sum + width, 0);
  const heights = levels.map((level, at) => level.reduce((sum, box) => sum + box.height + ROW_GAP, 0) / widths[at]);
  const height = heights.reduce((tallest, each) => Math.max(tallest, each), 0) + BAND_GAP;
  const count = Math.floor(Math.sqrt((columns * pitch) / (SCREEN_SHAPE * height)));
  const most = Math.max(FEWEST_COLUMNS, columns / Math.max(count, 1));
  let before = 0;
  return widths.map((width) => Math.floor(((before += width) - width) / Math.ceil(most)));
}

// An edge that skips levels gets a waypoint in each, so that it passes between the boxes. Edges from one box share theirs.
// Gives each box's chain of waypoints, which begins with the box.
function addWaypoints(boxes, edges, levels, widths, bands) {
  const skipped = ({ from, to }) => (bands[boxes[from].level] === bands[boxes[to].level] ? boxes[to].level - boxes[from].level - 1 : 0);
  const reach = new Map();
  for (const edge of edges) if (skipped(edge) > (reach.get(edge.from) ?? 0)) reach.set(edge.from, skipped(edge));
  const isAffordable = reach.values().reduce((sum, count) => sum + count, 0) <= MOST_WAYPOINTS;
  const chains = new Map();
  for (const [index, count] of isAffordable ? reach : []) {
    const chain = [boxes[index]];
    for (let level = chain[0].level + 1; level <= chain[0].level + count; level++) {
      if (widths[level] > 1) continue;
      const waypoint = vertex(0, level);
      join(chain.at(-1), waypoint);
      chain.push(waypoint);
      levels[level].push(waypoint);
    }
    chains.set(index, chain);
  }
  for (const edge of edges) {
    const last = skipped(edge) > 0 && chains.get(edge.from)?.findLast((passed) => passed.level < boxes[edge.to].level);
    if (last?.index < 0) join(last, boxes[edge.to]);
  }
  return chains;
}

// Moves each vertex towards its neighbours, back and forth, which both uncrosses and straightens edges.
function arrange(levels, widths, sweeps) {
  levels.forEach((level, at) => stack(level, widths[at]));
  for (let sweep = 0; sweep <= sweeps; sweep++) {
    const isForward = sweep % 2 === 0;
    for (const level of isForward ? levels : levels.toReversed()) {
      for (const each of level) each.wish = middleOfNearest(each, isForward ? each.before : each.after);
      stack(level.sort((a, b) => a.wish - b.wish), widths[level[0].level]);
    }
  }
}

// Only the neighbours in the nearest level count, since the edges to the others pass through waypoints.
function middleOfNearest(own, neighbours) {
  let [nearest, sum, count] = [Infinity, own.y, 1];
  for (const other of neighbours) {
    const distance = Math.abs(other.level - own.level);
    if (distance < nearest) [nearest, sum, count] = [distance, 0, 0];
    if (distance === nearest) [sum, count] = [sum + other.y, count + 1];
  }
  return sum / count;
}

// Puts a level's vertices in rows of `width`, as near to their wishes as their order allows.
// Rows that would overlap are pooled, and a pool lies at the mean of its wishes.
function stack(level, width) {
  const pools = [];
  let bottom = 0;
  for (let first = 0; first < level.length; first += width) {
    const row = level.slice(first, first + width);
    const room = -least(row, (each) => -each.height) + (row[0].index < 0 ? LINE_GAP : ROW_GAP);
    const pool = { first, count: row.length, sum: 0 };
    for (const each of row) each.room = room;
    for (const each of row) pool.sum += each.wish - (each.y = bottom + room / 2);
    bottom += room;
    while (pools.length > 0 && pools.at(-1).sum / pools.at(-1).count >= pool.sum / pool.count) {
      const above = pools.pop();
      Object.assign(pool, { first: above.first, count: above.count + pool.count, sum: above.sum + pool.sum });
    }
    pools.push(pool);
  }
  for (const { first, count, sum } of pools) for (let at = first; at < first + count; at++) level[at].y += sum / count;
}

// Gives each vertex its `x`, and moves the bands apart. Each level learns its sides, and the `floor` under its band.
function place(levels, widths, bands, pitch) {
  let [width, top] = [0, 0];
  for (const own of Map.groupBy(levels, (_, at) => bands[at]).values()) {
    const all = own.flat();
    const shift = top - least(all, (each) => each.y - each.height / 2);
    const bottom = shift - least(all, (each) => -each.y - each.height / 2);
    let right = -COLUMN_GAP;
    for (const level of own) {
      const columns = widths[level[0].level];
      const previous = right > 0 && levels[level[0].level - 1];
      // Edges that fan out, or that enter or leave several columns, need more room.
      const isSetApart = previous && (columns > 1 || previous.columns > 1 || Math.abs(level.length - previous.length) > FAN);
      const left = right + COLUMN_GAP + (isSetApart ? BLOCK_GAP : 0);
      level.forEach((each, at) => ([each.x, each.y] = [left + (at % columns) * pitch, each.y + shift]));
      right = left + columns * pitch - COLUMN_GAP;
      Object.assign(level, { left, right, columns, boxWidth: pitch - COLUMN_GAP, floor: bottom + BAND_GAP / 2 });
    }
    [width, top] = [Math.max(width, right), bottom + BAND_GAP];
  }
  return { width, height: Math.max(top - BAND_GAP, 0) };
}

// An edge's route, as the level stretches of it: each is [left, right, y]. The first and the last are its ends.
// In a level of several columns it runs between the rows, so that it never seems to join the boxes that it passes.
// If it leads backwards or to another band, it has only its ends, and the `floor` along which it goes round.
function runsOf(from, to, chain = [], levels) {
  const [start, end] = [levels[from.level], levels[to.level]];
  const exit = from.x + start.boxWidth;
  const [runs, last] = [[[exit, exit, from.y]], [to.x, to.x, to.y]];
  if (to.level <= from.level || start.floor !== end.floor) return { runs: [...runs, last], floor: start.floor };
  if (exit < start.right) runs.push([exit + COLUMN_GAP, start.right, from.y + from.room / 2 - 3]);
  for (let [at, next] = [from.level + 1, 1]; at < to.level && chain.length > 0; at++) {
    const { left, right, columns } = levels[at];
    runs.push([left, right, columns === 1 ? chain[next++].y : gapNear(levels[at], runs.at(-1)[2])]);
  }
  if (to.x > end.left) runs.push([end.left, to.x - COLUMN_GAP, to.y - to.room / 2 + 3]);
  return { runs: [...runs, last] };
}

function gapNear(level, y) {
  let row = 0;
  while (row + level.columns < level.length && level[row + level.columns].y < y) row += level.columns;
  return level[row].y + level[row].room / 2;
}
