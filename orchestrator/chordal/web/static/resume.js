// Carries an ended run on: its family, and the dialog that shows the forecast before anything starts.

import { getOfRun, poll, postToRun, runLink } from "./api.js";
import { card, fill, h, number, paint, pill, plural } from "./dom.js";
import { actionForm, reasonField, showDialog } from "./forms.js";

// What the forecast lists, as [name, heading, tone]. Those with no tone are folded away.
const PARTS = [
  ["conflict", "in conflict with what was done", "FAILED"],
  ["fail", "will fail", "FAILED"],
  ["hold", "will be held", "HELD"],
  ["run", "will run", "RUNNING"],
  ["wait", "will wait", "WAITING"],
  ["look", "will list files"],
  ["follow", "may run after those"],
  ["drop", "will be left out"],
  ["leave", "made earlier will not be reached, and will stay as they are"],
  ["keep", "made earlier will not be repeated"],
  ["reuse", "will be reused"],
];

function forecastPart(forecast, [name, heading, tone]) {
  const [count, entries] = [forecast.counts[name], forecast[name]];
  const line = ({ operation, why }) => h("li", null, h("code", null, operation), " ", h("span.muted", null, why));
  const unless = name === "run" && forecast.may_be_cached > 0 && ` at most, as the cache may have ${number(forecast.may_be_cached)} of them`;
  return (count > 0 || name === "run") && h(`details.${tone ?? "PENDING"}`, { open: Boolean(tone) },
    h("summary", null, h("span.key", null, h("b", null, number(count)), ` ${heading}`, unless)),
    h("ul", null, entries.map(line), count > entries.length && h("li.muted", null, `and ${number(count - entries.length)} more`)));
}

// `chosen` are the { operation, state } to run again. What did not succeed runs again whether chosen or not.
export async function resumeDialog(page, chosen = []) {
  const rerun = chosen.filter(({ state }) => state === "SUCCEEDED").map(({ operation }) => operation);
  const lead = `This run stays as it is, and a new one carries it on. All that did not succeed runs again${
    rerun.length > 0 ? `, with the ${plural(rerun.length, "chosen step")} that did` : chosen.length > 0 ? ", chosen or not" : ""}. No effect is repeated.`;
  const shown = h("div.forecast", { tabindex: 0, "aria-label": "Forecast", "aria-live": "polite" }, h("p.muted", null, "Working out what would run…"));
  let forecast;
  const bodyOf = (data) => ({ rerun, after: forecast.after, reason: data.get("reason") || null });
  const form = actionForm(page.id, "resume", "Start the new run", bodyOf, h("p", null, lead), shown, reasonField(false));
  const start = form.querySelector("button.main");
  start.disabled = true;
  form.addEventListener("submit", () => form.sending.then(({ run }) => location.assign(runLink(run)), () => {}));
  showDialog(chosen.length > 0 ? "Run these again?" : "Resume this run?", form);
  try {
    forecast = await postToRun(page.id, "forecast", { rerun });
  } catch (error) {
    return fill(shown, h("p.problem", { role: "alert" }, error.message));
  }
  const from = forecast.after !== page.id && h("p", null, "It goes on from ", h("a", { href: runLink(forecast.after) }, forecast.after), ", the latest run of this family.");
  fill(shown, from, PARTS.map((part) => forecastPart(forecast, part)));
  start.disabled = forecast.counts.conflict > 0;
}

function memberList({ members, left_out: leftOut }, id) {
  const line = ({ run, outcome, kind, source, by }) => h("li.line", { "aria-current": run === id && "true" },
    h("span", null, run === id ? h("b", null, run) : h("a", { href: runLink(run) }, run),
      h("small.muted", null, kind && `${kind} of ${source}`, kind && by && ", ", by && `by ${by}`)),
    pill(outcome));
  const more = leftOut > 0 && h("li.muted", null, `${plural(leftOut, "earlier run")} not shown`);
  return members.length > 1 && card("Family", h("ol.inside.scrolls.family", null, members.map(line), more));
}

// Emits "family". It keeps asking after the run has ended, since that is when others join.
export function familyPanel(page) {
  const element = h("div");
  const refresh = poll(async (current) => {
    const family = await getOfRun(page.id, "family");
    if (!current()) return;
    page.emit("family", family);
    paint(element, family, () => memberList(family, page.id));
  }, 5000);
  let wasLive = page.live;
  page.on("run", () => wasLive !== page.live && ((wasLive = page.live), refresh()));
  document.addEventListener("acted", refresh);
  return element;
}
