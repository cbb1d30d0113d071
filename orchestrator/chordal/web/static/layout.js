// Lays a small graph out in columns, left to right. An edge that skips columns gets a waypoint in each.

export const WIDTH = 148;
const [COLUMN_GAP, ROW_GAP, SWEEPS] = [38, 16, 8];

export function layOut(boxes, edges, heightOf) {
  const vertices = new Map(boxes.map((box) => [box.id, { box, height: heightOf(box), column: 0, before: [], after: [] }]));
  assignColumns(vertices, edges);
  const columns = [];
  const add = (vertex) => ((columns[vertex.column] ??= []).push(vertex), vertex);
  vertices.forEach(add);
  const routes = edges.map((edge) => {
    const [from, to] = [vertices.get(edge.from), vertices.get(edge.to)];
    const path = [from];
    for (let column = from.column + 1; column < to.column; column++) path.push(add({ height: 0, column, before: [], after: [] }));
    path.push(to);
    path.slice(1).forEach((vertex, index) => (vertex.before.push(path[index]), path[index].after.push(vertex)));
    return { kind: edge.kind, to: edge.to, path };
  });
  const all = arrange(columns.filter(Boolean));
  const top = Math.min(0, ...all.map((vertex) => vertex.y - vertex.height / 2));
  for (const vertex of all) Object.assign(vertex, { x: vertex.column * (WIDTH + COLUMN_GAP), y: vertex.y - top });
  const height = Math.max(0, ...all.map((vertex) => vertex.y + vertex.height / 2));
  return { vertices, routes, height, width: columns.length * (WIDTH + COLUMN_GAP) - COLUMN_GAP };
}

// An edge that closes a cycle, as one to a shared compensator may, is left pointing backwards.
function assignColumns(vertices, edges) {
  const left = new Set(vertices.keys());
  while (left.size > 0) {
    const blocked = new Set(edges.filter((edge) => left.has(edge.from)).map((edge) => edge.to));
    const free = [...left].filter((id) => !blocked.has(id));
    for (const id of free.length > 0 ? free : [...left].slice(0, 1)) {
      left.delete(id);
      for (const edge of edges.filter((edge) => edge.from === id && left.has(edge.to))) {
        vertices.get(edge.to).column = Math.max(vertices.get(edge.to).column, vertices.get(id).column + 1);
      }
    }
  }
}

// Moves each vertex towards its neighbours, back and forth, which both uncrosses and straightens edges.
function arrange(columns) {
  for (const column of columns) stack(column, () => 0);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const side = sweep % 2 === 0 ? "before" : "after";
    const wish = (vertex) => (vertex[side].length > 0 ? vertex[side].reduce((sum, other) => sum + other.y, 0) / vertex[side].length : vertex.y);
    for (const column of side === "before" ? columns : columns.toReversed()) stack(column, wish);
  }
  return columns.flat();
}

function stack(column, wish) {
  const wishes = new Map(column.map((vertex) => [vertex, wish(vertex)]));
  column.sort((a, b) => wishes.get(a) - wishes.get(b));
  let [floor, drift] = [-Infinity, 0];
  for (const vertex of column) {
    vertex.y = Math.max(wishes.get(vertex), floor + vertex.height / 2);
    floor = vertex.y + vertex.height / 2 + ROW_GAP;
    drift += vertex.y - wishes.get(vertex);
  }
  for (const vertex of column) vertex.y -= drift / column.length;
}
