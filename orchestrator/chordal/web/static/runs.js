// The list of runs, and pausing, resuming or cancelling many at once.

import { get, getOfRun, postToRun, runLink } from "./api.js";
import { failedItems, fill, h, localTime, meter, number, outcomePill, plural } from "./dom.js";
import { reasonField } from "./forms.js";
import { table } from "./table.js";

const OUTCOMES = ["", "running", "held", "paused", "succeeded", "failed", "compensated", "cancelled"];
const isUnfinished = (run) => ["running", "held", "paused"].includes(run.outcome);
const stateOf = (run) => (run.cancelling ? "cancelling" : run.outcome);
const reasonOf = (data) => data.get("reason") || null;
const unless = (...states) => (run) => !states.includes(stateOf(run)) && `this run is listed as ${stateOf(run)}`;

const PAUSE = {
  label: "Pause",
  action: "pause",
  refusal: unless("running", "held"),
  fields: () => reasonField(false),
  follows: () => "Each run starts no more steps until it is resumed. The steps that are running finish.",
  run: (run, data) => postToRun(run.run, "pause", { reason: reasonOf(data), seen: run.outcome }).then(() => "Paused."),
};

const FORECAST = { reuse: "reused", run: "run", wait: "waiting", hold: "held", fail: "failing", conflict: "in conflict", follow: "to follow" };

async function forecastOf({ run, outcome }) {
  if (outcome === "paused") return "It goes on from where it was paused.";
  const { after, counts } = await postToRun(run, "forecast", {});
  if (after !== run) return "A later run has carried it on already, so it will be refused.";
  const parts = Object.entries(FORECAST).filter(([name]) => counts[name] > 0).map(([name, fate]) => `${number(counts[name])} ${fate}`);
  return `A new run carries it on. Its steps: ${parts.join(", ") || "none"}.`;
}

const RESUME = {
  label: "Resume",
  action: "resume",
  refusal: unless("paused", "failed", "cancelled", "compensated"),
  fields: () => reasonField(false),
  foretell: forecastOf,
  async run({ run, outcome }, data) {
    const seen = outcome === "paused" ? { only_if_paused: true } : { after: run };
    const next = await postToRun(run, "resume", { reason: reasonOf(data), ...seen });
    return next.run === run ? "Resumed." : `Carried on as ${next.run}.`;
  },
};

const CANCEL = {
  label: "Cancel",
  action: "cancel",
  refusal: unless("running", "held", "paused"),
  fields: () => [reasonField(false), h("label.tick", null, h("input", { type: "checkbox", name: "compensate" }), "Undo what has a compensator")],
  follows: (runs, data) => "Each run stops for good. A step that cannot be stopped safely finishes first, and an effect in doubt must still be settled. " +
    (data.has("compensate") ? "The compensators of the steps that succeeded are then run." : "Nothing is undone."),
  async run(run, data) {
    const { outcome } = await postToRun(run.run, "cancel", { reason: reasonOf(data), compensate: data.has("compensate"), seen: run.outcome });
    return isUnfinished({ outcome }) ? "The cancellation has begun." : "Cancelled.";
  },
};

async function load({ from, ...query }) {
  const { runs, next, progress } = await get("/runs", { ...query, before: from, progress: true });
  return { rows: runs.map((run) => ({ ...run, reached: Object.hasOwn(progress, run.run) && progress[run.run] })), next };
}

const progressCell = ({ reached }) => h("div.run-reached", null, reached && [
  h("small.under", null, `${number(reached.done)} of ${plural(reached.total, reached.unit)}`),
  meter({ SUCCEEDED: reached.done, FAILED: reached.failed }, reached.total),
]);

async function asItIsNow(run) {
  if (!isUnfinished(run)) return run;
  const { outcome, cancelling, failed_items } = await getOfRun(run.run, "overview").catch(() => run);
  return { ...run, outcome, cancelling, failed_items, reached: false };
}

export function runsPage(main) {
  const list = table({
    noun: "run",
    nothing: "No runs yet. Start one with `chordal run`.",
    search: "Find a run by id or workflow",
    filters: [
      { field: "outcome", options: OUTCOMES.map((each) => [each, each || "all"]) },
      { field: "failed_items", label: "with failed items" },
      { field: "workflow" },
    ],
    sort: "-submitted",
    columns: [
      { title: "Run", kind: "id", sort: "run", cell: (run) => h("a", { href: runLink(run.run) }, run.run) },
      { title: "Workflow", sort: "workflow", wide: true, cell: ({ workflow }) => h("button.link.plain", { onclick: () => list.set({ workflow }) }, workflow) },
      { title: "Outcome", cell: (run) => h("span.pills", { title: run.problem }, outcomePill(run), failedItems(run)) },
      { title: "Progress", wide: true, cell: progressCell },
      { title: "By", kind: "muted", wide: true, cell: (run) => String(run.by ?? "") },
      { title: "Submitted", kind: "muted", sort: "-submitted", wide: true, cell: (run) => localTime(run.submitted) },
    ],
    keyOf: (run) => run.run,
    load,
    recheck: (runs) => Promise.all(runs.map(asItIsNow)),
    describe: (run) => h("div.pills", null, h("span.muted", null, run.workflow), outcomePill(run)),
    actions: [PAUSE, RESUME, CANCEL],
  });
  fill(main, h("div.heading", null, h("h1", null, "Runs")), list.element);
}
