// What a run has spent, and the dialog that changes its budget.

import { getOfRun, poll } from "./api.js";
import { h } from "./dom.js";
import { actionForm, field, reasonField, showDialog } from "./forms.js";

// Amounts stay text, since a number would round them.
const grouped = (amount) => amount.replace(/^\d+/, (whole) => BigInt(whole).toLocaleString("en"));
const unitsOf = ({ budget, spent }) => [...new Set([...Object.keys(budget), ...Object.keys(spent)])].sort();
const amountOf = (amounts, unit) => (Object.hasOwn(amounts, unit) ? amounts[unit] : null);

function inWords({ budget, spent }, unit) {
  const most = amountOf(budget, unit);
  return `${grouped(amountOf(spent, unit) ?? "0")}${most ? ` of ${grouped(most)}` : ""}${unit === "cost" ? "" : ` ${unit}`}`;
}

export const hasSpending = (spending) => Boolean(spending) && unitsOf(spending).length > 0;
export const spentLine = (spending) => hasSpending(spending) && `spent ${unitsOf(spending).map((unit) => inWords(spending, unit)).join(", ")}`;

export function budgetDialog(page, spending) {
  const { budget, paused_because: why } = spending;
  const box = (unit) => field(unit, h("input", {
    name: `unit:${unit}`, value: amountOf(budget, unit), required: Object.hasOwn(budget, unit), inputmode: "decimal", autocomplete: "off",
  }), `spent ${inWords(spending, unit)}`);
  const boxes = h("fieldset", null, unitsOf(spending).map(box));
  const remove = h("input", { type: "checkbox", name: "remove", onchange: () => boxes.querySelectorAll("input").forEach((each) => (each.disabled = remove.checked)) });
  function bodyOf(data) {
    const given = [...data].filter(([name, text]) => name.startsWith("unit:") && text.trim()).map(([name, text]) => [name.slice("unit:".length), text.trim()]);
    return { budget: data.has("remove") ? null : Object.fromEntries(given), only_if: budget, reason: data.get("reason") || null };
  }
  const follows = why
    ? `It is paused, as ${why}. It goes on once each budget is more than what it has spent, unless a person has paused it too.`
    : "It pauses when it has spent this much.";
  showDialog(why ? "Raise this run's budget?" : "Change this run's budget?", actionForm(page.id, "budget", "Set the budget", bodyOf,
    h("p", null, `${follows} Give the whole budget, and not what is added to it.`), boxes,
    h("label.tick", null, remove, "Let it spend without a budget"), reasonField(false)));
}

// Emits "spending".
export function watchSpending(page) {
  const refresh = poll(async (current) => {
    const live = page.live;
    const spending = await getOfRun(page.id, "budget");
    if (current()) page.emit("spending", spending);
    return live;
  }, 2000);
  let outcome = page.run.outcome;
  page.on("run", (run) => outcome !== run.outcome && ((outcome = run.outcome), refresh()));
  document.addEventListener("acted", refresh);
}
