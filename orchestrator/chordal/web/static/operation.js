// The panel for one operation: what it is, its error, its values and files, and each attempt with its log.

import { getOfRun, may, poll, runLink } from "./api.js";
import { duration, empty, facts, failure, fill, h, number, paint, pill, values, word } from "./dom.js";
import { fileName, size } from "./downloads.js";
import { logSet } from "./logs.js";
import { resumeDialog } from "./resume.js";
import { toItems } from "./run_items.js";
import { effectDetails, stepLabel } from "./step_details.js";
import { toGraph, toOperation, viewLink } from "./view.js";

const MOST_FILES = 20;
const ROUTINE = ["node", "operation", "attempt", "time", "worker", "task", "event", "from", "to", "error", "errorClass", "seconds"];
const titled = (title, body) => body && [h("h3", null, title), body];
const isSame = (error, other) => error.code === other?.code && error.message === other.message;

const isStep = (op) => op.kind !== op.type && op.type !== "loop";

// `latest` is the error that the top of the panel shows. Only a step runs on the worker that its event names.
function eventLine(event, latest, hasWorker) {
  const { notes = {}, ...fields } = event;
  const details = Object.entries(fields).filter(([name, value]) => !ROUTINE.includes(name) && JSON.stringify(value) !== JSON.stringify(notes[name]));
  const shown = [...details, ...Object.entries(notes)].map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  const name = event.to ? word(event.to) : event.event;
  const isAbove = event.error && isSame(event.error, latest);
  if (isAbove) shown.unshift(event.error.code);
  if (event.to === "RUNNING" && hasWorker) shown.unshift(`on ${event.worker}`);
  if (event.to && event.seconds != null) shown.unshift(`after ${duration(event.seconds)}`);
  return h(`li.${event.to ?? (["held", "unknown", "lost"].includes(name) ? "HELD" : "PENDING")}`, null,
    h("div.line", null, h("span", null, h("b", null, name), " ", h("span.muted", null, shown.join(" · "))),
      h("time.muted", null, new Date(event.time * 1000).toLocaleTimeString())),
    event.error && !isAbove && failure(event.error));
}

// The attempts, latest first. `add` takes the events and logs that have come since it was last called.
function attemptList() {
  const [element, attempts, ofLatestError] = [h("div"), new Map(), new Map()];

  function attempt(count) {
    if (!attempts.has(count)) {
      const [logs, list] = [h("div"), h("ol.events")];
      const section = h("section.attempt", null, h("h3", null, `Attempt ${count}`), logs, list);
      const earlier = attempts.get(Math.max(...[...attempts.keys()].filter((other) => other < count)));
      element.insertBefore(section, earlier?.section ?? null);
      attempts.set(count, { section, logs, list });
    }
    return attempts.get(count);
  }

  const logs = logSet((log, text) => {
    Object.assign(text, { tabIndex: 0, role: "log", ariaLive: "off", ariaLabel: `Log of attempt ${log.attempt}` });
    return attempt(log.attempt).logs.appendChild(text);
  });

  function add(op) {
    const neverRan = (event) => event.to === "RUNNING" && op.events.some((other) => other.event === "reused" && other.attempt === event.attempt);
    const events = op.events.filter((event) => event.attempt > 0 && event.event !== "offered" && event.to !== "READY" && !neverRan(event));
    for (const [event, line] of ofLatestError) {
      if (isSame(event.error, op.error)) continue;
      line.replaceWith(eventLine(event, null));
      ofLatestError.delete(event);
    }
    for (const event of events) {
      const line = attempt(event.attempt).list.appendChild(eventLine(event, op.error, isStep(op)));
      if (event.error && isSame(event.error, op.error)) ofLatestError.set(event, line);
    }
    op.logs.forEach(logs.show);
  }
  return { element, add };
}

// `source` is the run that made a result which was reused.
function about(op, details, related, source) {
  const maker = source ? h("a", { href: runLink(source, op.reused === "cache" ? null : op.operation) }, source) : "an earlier run";
  return facts([
    [op.type === "loop" ? "Loop" : op.kind === op.type ? "Type" : "Step", op.kind],
    ["Effect", op.effect && `${op.effect.status}, ${op.effect.guarantee}`],
    ...effectDetails(details),
    ["Result from", op.reused && h("span", null, op.reused === "cache" && "the cache, made by ", maker, ". It did not run here.")],
    ["Waits for", op.state === "WAITING" && op.waiting],
    ["Items", op.type === "loop" && h("span.links", null, [["All items"], ["Failed items", "FAILED"], ["Held items", "HELD"]].map(([text, state]) =>
      viewLink(toItems(op.operation, state), null, text)))],
    ["Graph", op.within && viewLink({ ...toGraph(op.within), tab: null }, null, "Open the subworkflow")],
    ["Calls and compensators", related.length > 0 && h("span.links", null, related.map((name) => viewLink(toOperation(name), null, name)))],
  ]);
}

function fileList({ files, total }, run) {
  const line = (file) => h("li.line", null, h("span", null, fileName(run, file), h("small.muted", null, ` ${file.use}`)), h("span.muted", null, size(file.size)));
  return total > 0 && titled("Files", h("ul.plain-list", null, files.map(line), total > files.length && h("li.muted", null, `and ${number(total - files.length)} more`)));
}

// Each loop, subworkflow or step that it lies in is a link.
function breadcrumbs({ operation, ancestors }) {
  const parts = operation.split("/");
  return parts.map((part, index) => (ancestors[index] ? [viewLink(toOperation(ancestors[index]), null, part), "/"] : part));
}

// One operation. Its parts are drawn apart, so that a change in one leaves the others alone. `read` updates them.
function shownOperation(page, name) {
  const [title, tools, label, error, summary, inputs, outputs, files, more] = [h("h2", null, name), ...Array.from({ length: 8 }, () => h("div"))];
  const [attempts, related] = [attemptList(), new Set()];
  let [start, readAt, details, taken, source] = [0, null, null, null, null];

  async function read(current) {
    const live = page.live;
    const op = await getOfRun(page.id, "operation", { operation: name, start });
    const stage = JSON.stringify([op.state, op.attempt, op.effect]);
    if (stage !== readAt) {
      [details, taken] = await Promise.all([
        getOfRun(page.id, "details", { operation: name }),
        getOfRun(page.id, "files", { operation: name, limit: MOST_FILES }),
      ]);
    }
    if (!current()) return true;
    [start, readAt] = [Math.max(start, op.next), stage];
    op.related.forEach((each) => related.add(each));
    source = op.cached_by ?? op.events.findLast((event) => event.event === "reused")?.source ?? source;
    const mayRunAgain = !live && may("resume") && op.state === "SUCCEEDED" && !op.effect && op.kind !== op.type;
    paint(title, op.state, () => [h("span", null, breadcrumbs(op)), pill(op.state)]);
    paint(tools, mayRunAgain, () => mayRunAgain && h("button.action", { onclick: () => resumeDialog(page, [op]) }, "Run again…"));
    paint(label, [details.name, details.description], () => stepLabel(details));
    paint(error, op.error, () => op.error && failure(op.error));
    paint(summary, [stage, op.waiting, op.within, details.sent, related.size, source], () => about(op, details, [...related], source));
    paint(inputs, details.inputs, () => titled("Inputs", values(details.inputs)));
    paint(outputs, op.outputs, () => titled("Outputs", values(op.outputs)));
    paint(files, taken, () => fileList(taken, page.id));
    attempts.add(op);
    if (op.earlier_events > 0) fill(more, h("p.muted", null, `${number(op.earlier_events)} earlier events are in \`chordal trace\`.`));
    return live;
  }

  const parts = [h("header", null, title, tools), h("div.inside", null, label, error, summary, inputs, outputs, files, attempts.element, more)];
  return { parts, read };
}

const nothingChosen = () => ({
  parts: [h("header", null, h("h2", null, "Step")), empty("Choose a node to see its inputs, attempts, logs and errors.")],
  read: () => false,
});

export function operationPanel(page) {
  const panel = h("section.panel.operation", { tabindex: -1, "aria-label": "The chosen step" });
  let shown, refresh;
  page.on("pick", (name) => {
    shown = name ? shownOperation(page, name) : nothingChosen();
    // The page keeps its length while the step loads, so that it does not scroll.
    panel.style.minHeight = name && panel.isConnected ? `${Math.min(panel.offsetHeight, innerHeight)}px` : "";
    fill(panel, shown.parts);
    refresh?.();
  });
  refresh = poll((current) => shown.read(current), 1000);
  return panel;
}
