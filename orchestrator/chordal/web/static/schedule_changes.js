// The changes that people make to a schedule. Each is refused unless the schedule is still as it was shown.

import { get, post } from "./api.js";
import { fill, h } from "./dom.js";
import { field, showDialog } from "./forms.js";

function change(label, done, follows, refusal) {
  const verb = label.toLowerCase();
  const run = async ({ name, version }) => (await post(`/schedules/${verb}`, { name, version }), done);
  return { label, action: `${verb}_schedule`, follows: () => follows, refusal, run };
}

// These have the form that a table's actions have.
export const CHANGES = {
  pause: change("Pause", "Paused.", "No more runs will start until it is resumed, and the times that pass get none. Runs that are under way carry on.",
    ({ state }) => state === "paused" && "it is paused already"),
  resume: change("Resume", "Resumed.", "It will go on from its next time. The times that passed while it was paused are not made up.",
    ({ state }) => state !== "paused" && "it is not paused"),
  remove: change("Remove", "Removed.", "No more runs will start. Its runs are kept, and those under way carry on. Only the command line or the client can add it again."),
};

export function timesChange(schedule) {
  const [cron, zone] = ["cron", "zone"].map((name) => h("input", { name, value: schedule[name], required: true, autocomplete: "off", oninput: foretell }));
  const follows = h("div.follows.times", { "aria-live": "polite" });
  let foretold;

  async function foretell() {
    const asked = { name: schedule.name, cron: cron.value, zone: zone.value };
    const { timing, coming = [], problem } = await get("/schedules/times", asked).catch((error) => ({ problem: error.message }));
    if (asked.cron !== cron.value || asked.zone !== zone.value) return;
    foretold = asked;
    fill(follows, h("p.problem", null, problem), h("b", null, timing), coming.slice(0, 3).map(({ time }) => h("div.muted", null, time)));
  }

  async function run({ version }) {
    if (foretold?.cron !== cron.value || foretold.zone !== zone.value) throw new Error("Look at the new times first, and then confirm them.");
    await post("/schedules/times", { ...foretold, version });
    return "Its times are changed.";
  }

  foretell();
  return {
    label: "Change the times of",
    confirm: "Change the times",
    follows: () => "The new times take over where the old ones left off. Its workflow and its inputs stay as they are.",
    fields: [field("Cron expression", cron, "minute hour day month weekday"), field("Time zone", zone, "such as Europe/Paris"), follows],
    run,
  };
}

// Asks before it makes a change to one schedule. `onDone` is given what was done.
export function confirmChange({ label, confirm = `${label} the schedule`, follows, fields, run }, schedule, onDone) {
  const [problem, button] = [h("p.problem", { role: "alert" }), h("button.action.main", null, confirm)];
  async function onsubmit(event) {
    event.preventDefault();
    [button.disabled, problem.textContent] = [true, ""];
    try {
      onDone(await run(schedule));
      form.closest("dialog")?.close();
    } catch (error) {
      [button.disabled, problem.textContent] = [false, error.message];
    }
    document.dispatchEvent(new Event("acted"));
  }
  const form = h("form.act", { onsubmit }, h("p", null, follows()), fields, h("div.reply", null, button, problem));
  showDialog(`${label} ${schedule.name}?`, form);
}
