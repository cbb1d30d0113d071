// The Schedules tab: the list, or the schedule that the address names.

import { get, may, runLink } from "./api.js";
import { fill, h, word } from "./dom.js";
import { CHANGES } from "./schedule_changes.js";
import { nextTime, scheduleView, statePill } from "./schedule_view.js";
import { table } from "./table.js";
import { viewLink, watch } from "./view.js";

async function load({ from, ...query }) {
  const { schedules, next, total } = await get("/schedules", { ...query, start: from });
  return { rows: schedules, next, total };
}

function mark({ time, run, outcome }) {
  const said = `${time}: ${word(outcome)}`;
  return h(`${run ? "a" : "span"}.mark.${run ? outcome.toUpperCase() : "SKIPPED"}`,
    { href: run && runLink(run), title: said, "aria-label": said, role: !run && "img", tabindex: run && -1 });
}

const lately = ({ recent }) => (recent.length === 0 ? h("span.muted", null, "none yet")
  : [h("span.marks", null, recent.toReversed().map(mark)), h("small.under", null, `latest: ${word(recent[0].outcome)}`)]);

function listView() {
  document.title = "Schedules · Chordal";
  const opening = (name, open, attributes, text) => viewLink({ schedule: name, open }, attributes, text);
  const list = table({
    noun: "schedule",
    nothing: "No schedules yet. Add one with `chordal schedule add`.",
    search: "Find a schedule by name or workflow",
    filters: [{ field: "state", options: ["", "active", "late", "paused"].map((each) => [each, each || "all"]) }],
    sort: "name",
    columns: [
      { title: "Schedule", kind: "id", sort: "name", cell: ({ name }) => opening(name, null, null, name) },
      { title: "Workflow", wide: true, sort: "workflow", cell: ({ workflow }) => workflow },
      { title: "When", wide: true, cell: ({ timing, zone }) => [timing, h("small.under", null, zone)] },
      { title: "Next", sort: "next", cell: (row) => (row.state === "active" && row.coming[0] ? nextTime(row.coming[0]) : statePill(row)) },
      { title: "Recent runs", cell: lately },
      may("start_schedule") &&
        { title: "Run now", wide: true, cell: ({ name }) => opening(name, "start", { "aria-label": `Start a run of ${name}` }, "Start…") },
    ].filter(Boolean),
    keyOf: ({ name }) => name,
    load,
    actions: Object.values(CHANGES),
  });
  return { element: [h("div.heading", null, h("h1", null, "Schedules")), list.element], stop: list.stop };
}

export function schedulesPage(main) {
  let shown;
  watch(["schedule"], ({ schedule }) => {
    shown?.stop();
    shown = schedule ? scheduleView(schedule) : listView();
    fill(main, shown.element);
  });
}
