// What the parts of a run's page share: the run as it was last read, and what the user has chosen.

import { getOfRun, poll, runLink } from "./api.js";

export const UNFINISHED = ["running", "paused", "held"];

// `on` calls a listener at each "run", "pick" or "enter", and at once if there has been one.
export function runState(id) {
  const [listeners, last] = [new Map(), new Map()];
  const page = { id, live: true, run: null, operation: null, within: "" };

  page.on = (name, listener) => {
    listeners.set(name, [...(listeners.get(name) ?? []), listener]);
    if (last.has(name)) listener(last.get(name));
  };
  page.emit = (name, value) => {
    last.set(name, value);
    listeners.get(name)?.forEach((listener) => listener(value));
  };
  page.pick = (operation) => {
    history.replaceState(null, "", runLink(id, operation));
    page.emit("pick", (page.operation = operation));
  };
  page.enter = (within) => page.emit("enter", (page.within = within));

  const refresh = poll(async (current) => {
    const run = await getOfRun(id, "overview");
    if (!current()) return;
    const isFirst = !page.run;
    page.live = UNFINISHED.includes(run.outcome);
    page.emit("run", (page.run = run));
    const chosen = isFirst && (new URLSearchParams(location.search).get("operation") ?? run.errors[0]?.operation);
    if (chosen) page.pick(chosen);
    return page.live;
  }, 700);
  document.addEventListener("acted", refresh);
  return page;
}
