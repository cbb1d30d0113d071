// The tab that holds a run's timeline.

import { getOfRun, poll } from "./api.js";
import { empty, fill, h, paint } from "./dom.js";
import { drawTimeline } from "./timeline.js";

const LARGE = 5000;

export function timelinePanel(page) {
  const holder = h("div");
  const start = () => poll(async () => {
    const live = page.live;
    paint(holder, await getOfRun(page.id, "timeline"), (found) => drawTimeline(found, page.pick));
    return live;
  }, 1500);
  const onclick = () => (fill(holder, empty("Reading the log…")), start());
  if (page.run.progress.total <= LARGE) start();
  else fill(holder, h("p.empty", null, h("button.action", { onclick }, "Draw the timeline")));
  return holder;
}
