// What the cards and the rows of questions and effects share.

import { getOfRun, runLink } from "./api.js";
import { h, localTime, pill, word } from "./dom.js";
import { viewLink } from "./view.js";

export const RESOLUTIONS = { committed: "It happened", absent: "It did not happen", failed: "Give up" };
const LONGEST_LINE = 300;

// Says who answered what, or gives nothing if it is still open.
export async function fateOf({ run, operation, attempt }) {
  const { open, state, by, time, resolution, reason, outputs } = await getOfRun(run, "answer", { operation, attempt })
    .catch((error) => (error.status === 404 ? { state: "removed" } : Promise.reject(error)));
  if (open) return null;
  if (!by) return `Nobody answered this, and it no longer waits. The step is now ${word(state)}.`;
  const said = resolution ? `${RESOLUTIONS[resolution]} (${reason})` : Object.entries(outputs).map((pair) => pair.join(" = ")).join(", ");
  return `${by} answered on ${localTime(time)}${said && `: ${said}`}.`;
}

export function entry(item, state, about, form) {
  const heading = h("header", null,
    h("h2", null, h("a", { href: runLink(item.run, item.operation) }, item.operation), pill(state)),
    h("a.muted.run", { href: runLink(item.run) }, [item.workflow, item.run].filter(Boolean).join(" · ")));
  return h("article.panel.entry", null, heading, h("div.halves", null, h("div.about", null, about), form));
}

export const timeOf = (iso) => iso && localTime(Date.parse(iso) / 1000);

// The first cell of a row. Its link opens the card.
export const nameCell = ({ run, operation }, name) => [
  viewLink({ as: null, search: null, from: null, run, node: operation }, null, operation),
  name && h("small.under", null, name),
];

export const runCell = ({ run, workflow }) => [h("a", { href: runLink(run) }, run), workflow && h("small.under", null, workflow)];

// Values in brief, or what became of the row.
export function valuesCell(texts, fate) {
  const short = (text) => text.slice(0, LONGEST_LINE).replace(/\s+/g, " ");
  const parts = Object.entries(texts).map(([name, text]) => [h("span.muted", null, `${name} `), short(text), " "]);
  return typeof fate === "string" ? h("span.brief", { title: fate }, fate) : h("span.brief", null, parts);
}
