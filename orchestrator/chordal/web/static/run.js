// One run. Each part asks for its own data, so a slow one holds up no other.

import { address, get, getOfRun, may, poll, runLink } from "./api.js";
import { cardList } from "./cards.js";
import { card, duration, empty, failedItems, failure, fill, h, meter, localTime, number, ordered, paint, pill, values, word } from "./dom.js";
import { actionForm, showDialog, reasonField } from "./forms.js";
import { drawGraph } from "./graph.js";
import { operationPanel } from "./operation.js";
import { EFFECTS, QUESTIONS } from "./queues.js";
import { drawTimeline } from "./timeline.js";

const LARGE = 5000;
const MOST_ENTRIES = 3;
const UNFINISHED = ["running", "paused", "held"];

function controls(run) {
  function button(action, label, follows, ...more) {
    const bodyOf = (data) => ({
      reason: data.get("reason") || null,
      ...(data.has("compensate") && { compensate: true }),
      ...(action === "resume" && { only_if_paused: true }),
    });
    const onclick = () => showDialog(`${label} this run?`, actionForm(run.run, action, `${label} the run`, bodyOf, h("p", null, follows), reasonField(false), more));
    return may(action) && h("button.action", { onclick }, label);
  }
  const undo = h("label.tick", null, h("input", { type: "checkbox", name: "compensate" }), "Also undo what it has done");
  return UNFINISHED.includes(run.outcome) &&
    [
      run.outcome === "paused"
        ? button("resume", "Resume", "It is paused, and will go on from where it is.")
        : button("pause", "Pause", "No further step will start. Those that are running will finish."),
      button("cancel", "Cancel", "It will stop for good. Steps that cannot be stopped safely will finish first.", undo),
    ];
}

function heading(run) {
  const details = [
    h("a", { href: address("/runs", { workflow: run.workflow }) }, run.workflow),
    run.submitted && `${localTime(run.submitted)}${run.by ? ` by ${run.by}` : ""}`,
    run.ended && `took ${duration(run.ended - run.submitted)}`,
    run.source && ["from ", h("a", { href: runLink(run.source) }, run.source)],
    run.evidence && `evidence ${run.evidence}`,
  ];
  return [
    h("div", null, h("h1", null, h("span", null, run.run), pill(run.outcome), failedItems(run)),
      h("p.muted.told", null, details.filter(Boolean).map((part) => h("span", null, part)))),
    h("div.tools", null, controls(run)),
  ];
}

// `done` counts what will never start too, which is much of a run that did not succeed.
function progress([{ total, done, failed, held, running, waiting, ready }, outcome]) {
  const cutShort = !UNFINISHED.includes(outcome) && outcome !== "succeeded";
  const label = (state) => (state === "ENDED" && cutShort ? "finished or not reached" : word(state));
  const counts = { ENDED: done, FAILED: failed, HELD: held, RUNNING: running, WAITING: waiting, READY: ready };
  const legend = ordered(counts).map(([state, count]) => h(`span.key.${state}`, null, h("b", null, number(count)), ` ${label(state)}`));
  return total > 0 && [legend, h("span.muted", null, `of ${number(total)}`), meter(counts, total)];
}

function errorList({ errors, more_errors: more }, page) {
  const link = (error) => h("button.link", { onclick: () => page.pick(error.operation) }, error.operation);
  const rows = errors.map((error) => failure({ ...error, traceback: null }, link(error)));
  return errors.length > 0 && card("Errors", h("div.inside.scrolls", null, rows, more > 0 && empty(`And ${number(more)} more.`)));
}

function valueList({ inputs, outputs }) {
  const parts = [["Inputs", values(inputs)], ["Outputs", values(outputs)]].filter(([, list]) => list);
  return parts.map(([title, list]) => card(title, h("div.inside", null, list)));
}

function graphPanel(holder, title, page) {
  let [prefix, graph, picked] = ["", null, null];
  const refresh = poll(async (current) => {
    const live = page.live;
    if (!graph) {
      const drawing = await getOfRun(page.id, "graph", { within: prefix });
      if (!current()) return;
      graph = drawGraph(holder, drawing, prefix, page.pick);
      graph.mark(picked);
      fill(title, prefix ? [h("button.link", { onclick: () => page.enter("") }, "Graph"), `/ ${prefix.slice(0, -1)}`] : "Graph");
    }
    const states = await getOfRun(page.id, "states", { within: prefix });
    if (!current()) return;
    graph.colour(states);
    graph.mark(picked);
    if (!page.drawn) {
      page.drawn = true;
      page.refreshAttention?.();
    }
    return live;
  }, 700);
  return {
    enter: (within) => (([prefix, graph] = [within, null]), refresh()),
    mark: (operation) => ((picked = operation), graph?.mark(picked)),
  };
}

function timelinePanel(holder, page, total) {
  const start = () => poll(async () => {
    const live = page.live;
    paint(holder, await getOfRun(page.id, "timeline"), (found) => drawTimeline(found, page.pick));
    return live;
  }, 1500);
  if (total <= LARGE) return start();
  const onclick = () => (fill(holder, empty("Reading the log…")), start());
  fill(holder, h("p.empty", null, h("button.action", { onclick }, "Draw the timeline")));
}

// What the run waits for is asked only once the graph is drawn, as it takes the whole plan to say.
function attentionPanel(holder, page) {
  const [reasons, list] = [h("div"), h("div.stack")];
  const cards = cardList(list);
  fill(holder, list, reasons);
  return poll(async (current) => {
    const live = page.live;
    const [{ waiting_for: waits }, ...found] = await Promise.all([
      live && page.drawn ? getOfRun(page.id, "waiting") : { waiting_for: [] },
      ...[EFFECTS, QUESTIONS].map((queue) => get(queue.path, { run: page.id, limit: MOST_ENTRIES })),
    ]);
    if (!current()) return;
    await Promise.all([EFFECTS, QUESTIONS].map((queue, index) => cards.show(queue, found[index][queue.name], current)));
    const others = waits.filter((reason) => !reason.startsWith("a person"));
    const more = [["effects", found[0].next], ["inbox", found[1].next]].filter(([, next]) => next).map(([tab]) => tab);
    paint(reasons, [others, more], () => [
      others.map((reason) => h("p.notice.WAITING", null, `Waiting for ${reason}`)),
      more.map((tab) => h("p.notice.HELD", null, h("a", { href: address(`/${tab}`, { run: page.id }) }, `See all of this run's ${tab}`))),
    ]);
    return live;
  }, 2000);
}

export function runPage(main, id) {
  document.title = `${id} · Chordal`;
  const [head, counts, errors, ports] = [h("div.heading"), h("div.progress-line"), h("div"), h("div.stack")];
  const [drawn, drawnTitle, timeline, attention, panel] = [h("div.graph"), h("span", null, "Graph"), h("div"), h("div.stack"), h("section.panel.operation")];
  const page = { id, live: true, enter: (within) => graph.enter(within) };
  page.pick = (operation) => {
    history.replaceState(null, "", runLink(id, operation));
    graph.mark(operation);
    show(operation);
  };
  const [graph, show] = [graphPanel(drawn, drawnTitle, page), operationPanel(panel, page)];

  function open(run) {
    fill(main, head);
    if (run.evidence === "removed") return main.append(h("div.panel", null, empty("Only this run's outcome is kept: `chordal gc` removed its evidence.")));
    main.append(h("div.stack", null, card(drawnTitle, drawn, counts),
      h("div.columns", null, panel, h("div.stack", null, attention, card("Timeline", timeline), errors, ports))));
    timelinePanel(timeline, page, run.progress.total);
    page.refreshAttention = attentionPanel(attention, page);
    const first = new URLSearchParams(location.search).get("operation") ?? run.errors[0]?.operation;
    if (first) page.pick(first);
  }

  const refresh = poll(async () => {
    const run = await getOfRun(id, "overview");
    page.live = UNFINISHED.includes(run.outcome);
    if (!head.isConnected) open(run);
    paint(head, [run.outcome, run.evidence, run.failed_items], () => heading(run));
    paint(counts, [run.progress, run.outcome], progress);
    paint(errors, [run.errors, run.more_errors], () => errorList(run, page));
    paint(ports, [run.inputs, run.outputs], () => valueList(run));
    return page.live;
  }, 700);
  document.addEventListener("acted", () => (refresh(), page.refreshAttention?.()));
}
