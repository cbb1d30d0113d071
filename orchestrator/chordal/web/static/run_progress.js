// How far a run has come.

import { h, meter, number, ordered, paint, word } from "./dom.js";
import { UNFINISHED } from "./run_state.js";

// `done` counts what will never start too, which is much of a run that did not succeed.
function progress([{ total, done, failed, held, running, waiting, ready }, outcome]) {
  const cutShort = !UNFINISHED.includes(outcome) && outcome !== "succeeded";
  const label = (state) => (state === "ENDED" && cutShort ? "finished or not reached" : word(state));
  const counts = { ENDED: done, FAILED: failed, HELD: held, RUNNING: running, WAITING: waiting, READY: ready };
  const legend = ordered(counts).map(([state, count]) => h(`span.key.${state}`, null, h("b", null, number(count)), ` ${label(state)}`));
  return total > 0 && [legend, h("span.muted", null, `of ${number(total)}`), meter(counts, total)];
}

export function progressLine(page) {
  const element = h("div.progress-line");
  page.on("run", (run) => paint(element, [run.progress, run.outcome], progress));
  return element;
}
