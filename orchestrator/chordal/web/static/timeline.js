// A run's timeline, and its attempts as a list. In the address, `span` has the seconds between which it is zoomed.

import { getOfRun, poll } from "./api.js";
import { duration, empty, fill, h, number, paint, pill, plural } from "./dom.js";
import { clamp, followGestures, zoomButtons } from "./gestures.js";
import { stepLink } from "./run_tabs.js";
import { table } from "./table.js";
import { sinceStart, timelineChart } from "./timeline_chart.js";
import { adjust, go, toOperation, view, watch } from "./view.js";

const [SHORTEST, SETTLED_AFTER, LISTED] = [0.002, 150, 10];

export function timelinePanel(page) {
  const [title, body, notes] = [h("h2"), h("div", null, empty("Reading the log…")), h("div.timeline-notes.muted")];
  const chart = timelineChart((bar) => (bar.count > 1 ? zoomTo(bar) : go(toOperation(bar.operation))));
  // `span` is null while the whole run is shown, which then grows with it.
  let [length, span, settling, refresh] = [SHORTEST, null];
  const shown = () => span ?? [0, length];
  const place = () => chart.place(shown(), view().operation);
  const written = () => span?.map((time) => Number(time.toFixed(4))).join("_");

  function look(from, seconds) {
    const start = clamp(from, 0, length - seconds);
    span = seconds < length ? [start, start + seconds] : null;
    place();
    clearTimeout(settling);
    settling = setTimeout(() => adjust({ span: written() }), SETTLED_AFTER);
  }

  function zoomTo({ start, end }) {
    const seconds = Math.max(1.2 * (end - start), SHORTEST);
    look((start + end - seconds) / 2, seconds);
  }

  const controls = {
    pan: (dx, _, [from, to] = shown()) => look(from - (dx * (to - from)) / chart.width(), to - from),
    zoom(factor, point) {
      const [[from, to], share] = [shown(), point ? clamp(chart.shareAt(point), 0, 1) : 0.5];
      const seconds = Math.max((to - from) / factor, SHORTEST);
      look(from + share * (to - from - seconds), seconds);
    },
    fit: () => look(0, length),
  };
  // With many tracks, the wheel scrolls through them.
  const takesWheel = (isInward) => (isInward || span) && chart.element.scrollHeight <= chart.element.clientHeight;
  followGestures(chart.element, { ...controls, isFlat: true, takesWheel });
  new ResizeObserver(place).observe(chart.element);

  async function read(current) {
    const [{ live }, [since, until]] = [page, span ?? []];
    if (body.isConnected && !body.checkVisibility()) return;
    const found = await getOfRun(page.id, "timeline", { since, until });
    if (!current()) return;
    length = Math.max(found.length, SHORTEST);
    const hasBars = found.tracks.length + found.path.steps > 0;
    paint(body, hasBars, () => (hasBars ? chart.element : empty("No step has run.")));
    paint(notes, [found.length, found.reused, found.path.steps], () => notesOn(found));
    chart.setTracks(found);
    place();
    return live;
  }

  watch(["span"], (fields) => {
    clearTimeout(settling);
    const times = fields.span?.split("_").map(Number);
    if (fields.span !== written()) span = times?.length === 2 && times[0] >= 0 && times[0] < times[1] && times[1] < 2 ** 32 ? times : null;
    place();
    if (refresh) refresh();
    else refresh = poll(read, 1500);
  });
  watch(["operation"], ({ operation }) => (place(), fill(title, h("span", null, "Timeline"), operation && stepLink(operation, `Details of ${operation}`))));

  const onShow = (row) => (zoomTo(row), chart.element.scrollIntoView({ block: "nearest" }));
  const header = h("header", null, title, zoomButtons(controls));
  return h("div.stack.attempt-times", null, h("section.panel", null, header, body, notes), attemptList(page, onShow, () => !page.live || body.checkVisibility()));
}

function notesOn({ length, path, reused, other_tracks: others, partial }) {
  const shares = [[path.work, "of work"], [path.waits, "of waiting for a person, an event or a time"], [path.gaps, "between steps"]]
    .filter(([seconds]) => seconds > 0).map(([seconds, what]) => `${duration(seconds)} ${what}`);
  return [
    length > 0 && `The critical path has ${plural(path.steps, "step")}: ${shares.join(", ")}.`,
    reused > 0 && `${plural(reused, "result")} came from earlier runs or the cache, and ${reused === 1 ? "is" : "are"} not drawn.`,
    others > 0 && `${number(others)} more tracks are not drawn. Their steps are in the list.`,
    partial && "Only the run's earliest attempts are shown.",
  ].filter(Boolean).map((text) => h("p", null, text));
}

function attemptList(page, onShow, isWanted) {
  let last = null;
  async function load({ search, sort, from, limit, critical }) {
    if (last && !isWanted()) return last;
    const found = await getOfRun(page.id, "attempts", { search, sort, start: from, limit, critical });
    return (last = { ...found, rows: found.rows.map((row) => ({ ...row, share: (row.end - row.start) / (found.longest || 1) })) });
  }
  const took = (row) => h("span.took", null, h("span", null, duration(row.end - row.start)),
    h("span.meter", null, h(`i.${row.state}`, { style: { width: `${100 * row.share}%` } })));
  return table({
    name: "attempts", noun: "attempt", nothing: "No step has run.", search: "Find a step or a worker", limit: LISTED, sort: "-seconds",
    filters: [{ field: "critical", label: "on the critical path" }],
    keyOf: (row) => `${row.attempt} ${row.operation}`, live: () => page.live, load,
    columns: [
      { title: "Step", kind: "id", cell: (row) => [stepLink(row.operation), row.attempt > 1 && h("span.muted", null, ` try ${row.attempt}`)] },
      { title: "Took", sort: "-seconds", cell: took },
      { title: "Began at", sort: "start", kind: "muted", wide: true, cell: (row) => sinceStart(row.start) },
      { title: "State", wide: true, cell: (row) => pill(row.state) },
      { title: "Slot", kind: "muted", wide: true, cell: (row) => row.slot ?? "none" },
      { title: "Bar", cell: (row) => h("button.link", { "aria-label": `Zoom to ${row.operation}`, onclick: () => onShow(row) }, "Zoom") },
    ],
  }).element;
}
