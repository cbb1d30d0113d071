// The panel for one operation: its values and error, each attempt with its log, and a loop's iterations.

import { getOfRun, poll } from "./api.js";
import { chip, duration, empty, facts, failure, h, number, pager, paint, pill, values, word } from "./dom.js";

const FILTERS = ["", "FAILED", "HELD", "RUNNING", "WAITING", "SUCCEEDED"];
const PAGE = 40;
const ROUTINE = ["node", "operation", "attempt", "time", "worker", "task", "event", "from", "to", "error", "errorClass", "seconds", "text"];
const isGroup = (name) => name.split("/").pop().startsWith("*");
const titled = (title, body) => body && [h("h3", null, title), body];

function eventLine(event) {
  const { notes = {}, ...fields } = event;
  const details = Object.entries(fields).filter(([name, value]) => !ROUTINE.includes(name) && JSON.stringify(value) !== JSON.stringify(notes[name]));
  const shown = [...details, ...Object.entries(notes)].map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  const name = event.to ? word(event.to) : event.event;
  if (event.to === "RUNNING") shown.unshift(`on ${event.worker}`);
  if (event.to && event.seconds != null) shown.unshift(`after ${duration(event.seconds)}`);
  return h(`li.${event.to ?? (["held", "unknown", "lost"].includes(name) ? "HELD" : "PENDING")}`, null,
    h("div.line", null, h("span", null, h("b", null, name), " ", h("span.muted", null, shown.join(" · "))),
      h("time.muted", null, new Date(event.time * 1000).toLocaleTimeString())),
    name === "log" && h("pre.log", null, event.text),
    event.error && failure(event.error));
}

function attempts(events) {
  const shown = events.filter((event) => event.attempt > 0 && event.event !== "offered" && event.to !== "READY");
  return [...Map.groupBy(shown, (event) => event.attempt)].reverse().map(([attempt, own]) =>
    [h("h3", null, `Attempt ${attempt}`), h("ol.events", null, own.map(eventLine))]);
}

function about(op, page) {
  const errorIsInEvents = op.events.some((event) => event.attempt > 0 && event.error?.message === op.error?.message);
  return [
    facts([
      [op.type === "loop" ? "Loop" : op.kind === op.type ? "Type" : "Step", op.kind],
      ["Effect", op.effect && `${op.effect.status}, ${op.effect.guarantee}`],
      ["Result from", op.reused && `an earlier run (${op.reused})`],
      ["Waits for", op.state === "WAITING" && op.waiting],
      ["Graph", op.within && h("button.link", { onclick: () => page.enter(op.within) }, "Open the subworkflow")],
      ["Calls and compensators", op.related.length > 0 && op.related.map((name) => h("button.link", { onclick: () => page.pick(name) }, name))],
    ]),
    op.error && !errorIsInEvents && failure(op.error),
    titled("Outputs", values(op.outputs)),
    attempts([...op.logs.map((log) => ({ event: "log", ...log, length: undefined, tail: undefined })), ...op.events]),
    op.earlier_events > 0 && h("p.muted", null, `${number(op.earlier_events)} earlier events are in \`chordal trace\`.`),
  ];
}

function memberList(found, filter, page, change) {
  const filterChip = (state) => chip(state ? word(state) : `all ${number(found.total)}`, state === filter.state, () => change({ state, start: 0 }));
  const tile = ({ operation, state }) => h(`button.tile.${state}`, {
    title: `${operation}: ${word(state)}`, onclick: () => page.pick(operation),
  }, operation.match(/\[=?([^\]]+)\]\/[^/]*$/)?.[1] ?? operation.split("/").pop());
  return [
    h("div.chips", null, FILTERS.map(filterChip)),
    found.operations.length > 0 ? h("div.tiles", null, found.operations.map(tile)) : empty("None."),
    pager(["First", filter.start, () => change({ start: 0 })], ["Next", found.next, () => change({ start: found.next })]),
  ];
}

function breadcrumbs(name, page) {
  const parts = name.split("/");
  return parts.map((part, index) => {
    const holder = [...parts.slice(0, index), part.replace(/(#\d+)?(\[[^\]]+\])?(:undo|:call)?$/, "")].join("/");
    return index < parts.length - 1 ? [h("button.link", { onclick: () => page.pick(holder) }, part), "/"] : isGroup(part) ? "Nodes" : part;
  });
}

export function operationPanel(page) {
  const [title, members, body] = [h("h2"), h("div.members"), h("div")];
  const panel = h("section.panel.operation", null, h("header", null, title), h("div.inside", null, members, body));
  let [name, filter] = [null, {}];

  const refresh = poll(async (current) => {
    const live = page.live;
    if (!name) {
      paint(title, null, () => "Node");
      paint(body, null, () => empty("Choose a node to see its attempts, logs and errors."));
      return false;
    }
    const op = isGroup(name) ? null : await getOfRun(page.id, "operation", { operation: name });
    const found = (!op || op.type === "loop") && (await getOfRun(page.id, "members", { of: name, ...filter, limit: PAGE }));
    if (!current()) return;
    paint(title, [name, op?.state], () => [h("span", null, breadcrumbs(name, page)), op && pill(op.state)]);
    paint(members, [found, filter], () => found && memberList(found, filter, page, (changes) => (Object.assign(filter, changes), refresh())));
    paint(body, op, () => op && about(op, page));
    return live;
  }, 1500);

  page.on("pick", (operation) => {
    [name, filter] = [operation, { state: "", start: 0 }];
    refresh();
  });
  return panel;
}
