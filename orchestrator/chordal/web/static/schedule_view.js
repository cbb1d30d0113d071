// One schedule: its times, its inputs and its recent runs, or the form that the address opens.

import { address, get, may, poll, role, runLink } from "./api.js";
import { backfillView } from "./backfill.js";
import { card, duration, empty, facts, failedItems, fill, h, paint, pill } from "./dom.js";
import { CHANGES, confirmChange, timesChange } from "./schedule_changes.js";
import { startForm } from "./start_form.js";
import { locally, table } from "./table.js";
import { viewLink, watch } from "./view.js";

const TONES = { active: "SUCCEEDED", late: "HELD", paused: "PAUSED" };
const OVERLAP = { wait: "The new run waits for it.", skip: "The new time gets no run.", allow: "Both runs go on at once." };
const MISSED = { all: "Each gets a run later.", latest: "Only the latest gets a run.", skip: "They get no run." };
const FORMS = {
  start: { label: "Start a run", action: "start_schedule", make: startForm },
  backfill: { label: "Backfill", action: "backfill_schedule", make: backfillView },
};

// A form is kept once it has been opened, so that leaving it loses no text and stops no backfill.
const opened = new Map();

export const statePill = ({ state, problem }) => h(`span.pill.${TONES[state]}`, { title: problem }, state);

const relative = (seconds) => (Math.abs(seconds) < 120 ? (seconds < 0 ? "due" : "within 2 min") : seconds < 0 ? `due ${duration(-seconds)} ago` : `in ${duration(seconds)}`);
export const nextTime = (next) => [next.time, h("small.under", null, relative(next.in))];

const timingFacts = (schedule) => facts([
  ["When", schedule.timing],
  ["Time zone", schedule.zone],
  ["Cron", h("code", null, schedule.cron)],
  ["If the last run has not ended", OVERLAP[schedule.overlap]],
  ["Missed times", MISSED[schedule.missed]],
  ["Group", schedule.group],
  ["Set by", schedule.by],
]);

const inputFacts = ({ inputs, time_inputs: times }) => facts([
  ...Object.entries(times).map(([name, format]) => [name, h("span.muted", null, `the scheduled time${format ? `, as ${format}` : ""}`)]),
  ...Object.entries(inputs).map(([name, text]) => [name, h("pre.value", null, text)]),
]) || h("p.muted", null, "It gives its runs no inputs.");

const comingList = (coming) => (coming.length === 0 ? h("p.muted", null, "No time is coming.")
  : coming.map(([time, when]) => h("div.line", null, h("span", null, time), h("span.muted", null, when))));

function standing({ state, problem, paused_by: by }) {
  if (state === "late") return `Its next run is late: ${problem}.`;
  return state === "paused" ? `It was paused${by ? ` by ${by}` : ""}.` : "";
}

export function scheduleView(name) {
  document.title = `${name} · Schedules · Chordal`;
  let [schedule, isStopped] = [null, false];
  const [state, about, tools, body] = [h("span"), h("p.muted.told"), h("div.tools"), h("div.stack")];
  const [timing, coming, inputs] = [h("div.inside"), h("div.inside.coming"), h("div.inside")];
  const [answer, situation] = [h("b", { role: "status" }), h("span")];

  const recent = table({
    name: "recent",
    noun: "time",
    nothing: "It has not run yet.",
    columns: [
      { title: "Time", cell: ({ time, note }) => [time, note && h("small.under", null, note)] },
      { title: "Run", kind: "id", cell: ({ run }) => run && h("a", { href: runLink(run) }, run) },
      { title: "Outcome", cell: (row) => [row.run ? pill(row.outcome) : h("span.pill.SKIPPED", null, row.outcome), " ", failedItems(row)] },
    ],
    keyOf: ({ run, time, outcome }) => run ?? `${time} ${outcome}`,
    load: locally(async () => schedule?.recent ?? [], {}),
  });
  const overview = h("div.columns", null,
    h("div.stack", null, card("Times", timing), card("Next runs", coming), card("Inputs", inputs)),
    card("Recent runs", recent.element, h("a", { href: address("/runs", { search: `${name}-` }) }, "All its runs")));

  // A button keeps its place, and acts on the schedule as it is shown at the click.
  const button = (label, action, changeOf) => may(action) &&
    h("button.action", { onclick: () => confirmChange(changeOf(), schedule, (done) => fill(answer, done)) }, label);
  const toggleChange = () => CHANGES[schedule.state === "paused" ? "resume" : "pause"];
  const toggle = button("Pause", "pause_schedule", toggleChange);
  toggle?.classList?.add("toggle");
  const controls = [
    Object.entries(FORMS).map(([open, { label, action }]) => may(action) && viewLink({ open }, { class: "action" }, label)),
    toggle,
    button("Change times", "change_schedule_times", () => timesChange(schedule)),
    button("Remove", "remove_schedule", () => CHANGES.remove),
  ];

  function show({ open }) {
    if (!Object.hasOwn(FORMS, open ?? "")) return fill(body, overview);
    const [key, { label, action, make }] = [JSON.stringify([name, open]), FORMS[open]];
    if (!opened.has(key)) opened.set(key, may(action) ? make(name) : empty(`Your role, ${role}, cannot do this.`));
    fill(body, h("div.narrow", null, card(label, opened.get(key), viewLink({ open: null }, null, "Back to the schedule"))));
  }
  const unwatch = watch(["open"], show);

  const refresh = poll(async (current) => {
    if (isStopped) return false;
    const found = await get("/schedules/details", { name }).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    if (!current()) return;
    if (!found) {
      for (const control of tools.children) control.inert = true;
      paint(state, null, () => schedule && h("span.pill.SKIPPED", null, "removed"));
      fill(situation, schedule ? "This schedule has been removed." : "There is no schedule of this name.");
      return void (body.hidden = !schedule);
    }
    if (!schedule) fill(tools, controls);
    [schedule, body.hidden] = [found, false];
    for (const control of tools.children) control.inert = false;
    paint(toggle || h("span"), toggleChange().label, (label) => label);
    paint(state, [found.state, found.problem], () => statePill(found));
    paint(situation, standing(found), (text) => text);
    paint(about, [found.workflow, found.timing, found.zone], (parts) =>
      [h("a", { href: address("/runs", { workflow: parts[0] }) }, parts[0]), parts[1], parts[2]].map((part) => h("span", null, part)));
    paint(timing, [found.version, found.by], () => timingFacts(found));
    paint(inputs, found.version, () => inputFacts(found));
    paint(coming, found.coming.map((next) => [next.time, relative(next.in)]), comingList);
    recent.refresh();
  }, 2000);
  document.addEventListener("acted", refresh);

  function stop() {
    isStopped = true;
    unwatch();
    recent.stop();
    document.removeEventListener("acted", refresh);
  }

  const back = viewLink({ schedule: null, open: null }, null, "Schedules");
  const title = h("div", null, h("h1", null, back, h("span.muted", null, "/"), h("span", null, name), state), about);
  return { element: h("div.schedule", null, h("div.heading", null, title, tools), h("p.standing", null, answer, " ", situation), body), stop };
}
