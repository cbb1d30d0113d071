// One row for each slot of each worker.

import { plural, duration, empty, h, word } from "./dom.js";

const TICKS = 4;

export function drawTimeline({ start, end, lanes: rows, partial }, onPick) {
  if (rows.length === 0) return empty("No step has run yet.");
  const span = Math.max(end - start, 0.001);
  const percent = (seconds) => `${(100 * seconds) / span}%`;

  function bar({ operation, attempt, state, count, start: from, end: to }) {
    const name = count > 1 ? `${plural(count, "step")}, such as ${operation}` : `${operation}, attempt ${attempt}`;
    return h(`button.bar.${state}`, {
      title: `${name}: ${word(state)}, ${duration(to - from)}`, tabindex: state === "SUCCEEDED" ? -1 : 0,
      style: { left: percent(from - start), width: percent(to - from) }, onclick: () => onPick(operation),
    }, (to - from) / span > 0.07 && (count > 1 ? plural(count, "step") : operation.split("/").pop()));
  }

  const workers = Map.groupBy(rows, (row) => row.slot.slice(0, row.slot.lastIndexOf(":")));
  const ticks = Array.from({ length: TICKS + 1 }, (_, tick) => h("span", null, tick ? duration((span * tick) / TICKS) : "0"));
  return [
    h("div.timeline", null,
      [...workers].map(([worker, own]) => [
        h("span.worker", { title: worker }, worker),
        h("div.slots", null, own.map((row) => h("div.slot", { title: row.slot }, row.bars.map(bar)))),
      ]),
      h("span"), h("div.ticks", null, ticks)),
    partial && h("p.empty", null, "Only the busiest slots, and the earliest attempts, are shown."),
  ];
}
