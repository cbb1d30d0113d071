// A backfill: first the list of a span's times, and then their runs. As the command does, the page starts them.

import { get, post, runLink } from "./api.js";
import { fill, h, number, pill, plural } from "./dom.js";
import { field } from "./forms.js";
import { UNFINISHED } from "./run_state.js";
import { locally, table } from "./table.js";

const PAUSE = 700;

export function backfillView(name) {
  let [found, list, isRunning] = [null, null, false];
  const listed = h("div");
  const [from, to] = ["start", "end"].map((each) => h("input", { name: each, required: true, autocomplete: "off", placeholder: "2030-01-31" }));
  const places = h("input", { type: "number", min: 1, max: 500, value: 1, required: true });
  const span = h("fieldset.span", null, field("From", from), field("To", to, "included"), field("Runs at once", places));
  const [look, said] = [h("button.action", null, "List the times"), h("div.said", { role: "status" })];
  const confirm = h("button.action.main", { type: "button", disabled: true, onclick: carryOut }, "Start the runs");
  const stop = h("button.action", { type: "button", disabled: true, onclick: () => ((isRunning = false), (stop.disabled = true)) }, "Stop");
  const missing = () => found.runs.filter(({ outcome }) => !outcome).length;
  const warn = (event) => event.preventDefault();

  const newList = () => table({
    name: "backfill",
    noun: "time",
    nothing: "No times are listed.",
    columns: [
      { title: "Time", cell: ({ time }) => time },
      { title: "Run", kind: "id", cell: ({ run, outcome }) => (outcome ? h("a", { href: runLink(run) }, run) : h("span.muted", null, run)) },
      { title: "Outcome", cell: ({ outcome }) => (outcome ? pill(outcome) : h("span.pill.PENDING", null, "not started")) },
    ],
    keyOf: ({ run }) => run,
    load: locally(async () => found.runs, {}),
    live: () => false,
  });

  function show(lead) {
    const counts = [...Map.groupBy(found.runs, ({ outcome }) => outcome ?? "not started")].map(([outcome, runs]) => `${number(runs.length)} ${outcome}`);
    fill(said, h("p", null, counts.length > 0 && h("b", null, `${plural(found.runs.length, "time")}: ${counts.join(", ")}. `), lead));
    list.refresh();
  }

  async function onsubmit(event) {
    event.preventDefault();
    const asked = { name, start: from.value, end: to.value };
    const answer = await get("/schedules/backfill", asked).catch((error) => error);
    if (asked.start !== from.value || asked.end !== to.value) return;
    if (answer instanceof Error) return void fill(said, h("p.problem", null, answer.message));
    list?.stop();
    found = answer;
    list = newList();
    fill(listed, list.element);
    confirm.disabled = missing() === 0;
    show(found.runs.length === 0 ? "The schedule has no time in that span that has come yet."
      : missing() === 0 ? "Each has its run, so there is nothing to start."
        : `${plural(missing(), "run")} will start, oldest first, while this page stays open. A time that has a run gets no other.`);
  }

  // It names the first and the last time that were listed, so a time that has come since gets no run.
  async function carryOut() {
    if (!places.reportValidity()) return;
    const body = { name, version: found.version, start: found.runs[0].at, end: found.runs.at(-1).at, max_active: Number(places.value) };
    [isRunning, span.disabled, look.disabled, confirm.disabled, stop.disabled] = [true, true, true, true, false];
    stop.focus();
    addEventListener("beforeunload", warn);
    try {
      while (isRunning) {
        found = await post("/schedules/backfill", body);
        if (missing() === 0) removeEventListener("beforeunload", warn);
        if (!found.runs.some(({ outcome }) => !outcome || UNFINISHED.includes(outcome))) break;
        show(missing() > 0 ? "Keep this page open, since it starts the runs." : "All have been started.");
        await new Promise((resolve) => setTimeout(resolve, PAUSE));
      }
      show(isRunning ? "The backfill is complete." : "You stopped it. The runs that were started go on.");
    } catch (error) {
      show(h("span.problem", null, `The backfill has stopped: ${error.message}. List the times again to carry on.`));
    }
    removeEventListener("beforeunload", warn);
    [isRunning, span.disabled, look.disabled, stop.disabled] = [false, false, false, true];
  }

  const oninput = ({ target }) => target !== places && (confirm.disabled = true);
  const lead = h("p.muted", null, "This starts the runs that the schedule would have had. Give dates, or times such as 2030-01-31T06:30, in the schedule's zone.");
  return h("div", null, h("form.act.backfill", { onsubmit, oninput }, lead, span, h("div.buttons", null, look, confirm, stop), said), listed);
}
