// What the parts of a run's page share: the run as it was last read, and what the user has chosen.

import { getOfRun, poll } from "./api.js";
import { adjust, toOperation, view, watch } from "./view.js";

export const UNFINISHED = ["running", "paused", "held"];

// `on` calls a listener at each event of a name, such as "run" or "pick", and at once if there has been one.
export function runState(id) {
  const [listeners, last] = [new Map(), new Map()];
  const page = { id, live: true, run: null };

  page.on = (name, listener) => {
    listeners.set(name, [...(listeners.get(name) ?? []), listener]);
    if (last.has(name)) listener(last.get(name));
  };
  page.emit = (name, value) => {
    last.set(name, value);
    listeners.get(name)?.forEach((listener) => listener(value));
  };
  page.onDrawn = () => page.drawn || page.emit("drawn", (page.drawn = true));
  watch(["operation"], ({ operation }) => page.emit("pick", operation));

  const refresh = poll(async (current) => {
    const run = await getOfRun(id, "overview");
    if (!current()) return;
    const { operation, within } = view();
    const failed = run.stopped_by ?? run.errors[0]?.operation;
    if (!page.run && !operation && !within && failed) adjust(toOperation(failed));
    page.live = UNFINISHED.includes(run.outcome);
    page.emit("run", (page.run = run));
    return page.live;
  }, 700);
  document.addEventListener("acted", refresh);
  return page;
}
