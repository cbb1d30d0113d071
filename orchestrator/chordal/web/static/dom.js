// Builds elements. Text is only ever added as text: nothing here parses markup.

export const h = (tag, attributes, ...children) => build(document.createElement.bind(document), tag, attributes, children);
export const svg = (tag, attributes, ...children) =>
  build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, attributes, children);

// A tag may carry classes, as in "div.card.wide".
function build(create, tag, attributes, children) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "style") Object.assign(element.style, value);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child));
  return element;
}

const painted = new WeakMap();

// Redraws only if the data has changed, so that a refresh keeps a selection or an open traceback.
export function paint(element, data, draw) {
  const text = JSON.stringify(data);
  if (painted.get(element) !== text) fill(element, draw(data));
  painted.set(element, text);
}

const WORDS = { UNKNOWN: "effect unknown" };
export const word = (state) => WORDS[state] ?? state.toLowerCase();
export const pill = (state) => h(`span.pill.${state.toUpperCase()}`, null, word(state));
// A run that has been cancelled keeps its outcome until what cannot be stopped has ended.
export const outcomePill = ({ outcome, cancelling }) =>
  [!(cancelling && outcome === "running") && pill(outcome), cancelling && h("span.pill.RETRYING", null, "cancelling")];
export const number = (count) => count.toLocaleString("en");
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const failedItems = (run) => run.failed_items > 0 && h("span.pill.FAILED", null, `${plural(run.failed_items, "item")} failed`);
export const localTime = (seconds) => new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const empty = (text) => h("p.empty", null, text);
export const card = (title, body, ...tools) => h("section.panel", null, h("header", null, h("h2", null, title), tools), body);
export const chip = (label, pressed, onclick) => h("button.chip", { "aria-pressed": String(Boolean(pressed)), onclick }, label);

// Each of `buttons` is [label, enabled, onclick]. There is no footer if none is enabled.
export const pager = (...buttons) => buttons.some(([, enabled]) => enabled) &&
  h("footer", null, buttons.map(([label, enabled, onclick]) => h("button.action", { disabled: !enabled, onclick }, label)));

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${Math.round(seconds / size)} ${unit}`;
  }
  return seconds < 1 ? `${Number((Math.max(seconds, 0) * 1000).toPrecision(3))} ms` : `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return known.length > 0 && h("dl.facts", null, known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

export const values = (texts) => facts(Object.entries(texts).map(([name, text]) => [name, h("pre.value", null, text)]));

const ORDER = ["SUCCEEDED", "COMPENSATED", "SKIPPED", "CANCELLED", "FAILED", "HELD", "RETRYING", "RUNNING", "WAITING", "READY"];
export const ordered = (counts) => ORDER.filter((state) => counts[state] > 0).map((state) => [state, counts[state]]);

export function meter(counts, total) {
  const parts = ordered(counts);
  const label = parts.map(([state, count]) => `${number(count)} ${word(state)}`).join(", ");
  const widths = parts.map(([state, count]) => h(`i.${state}`, { style: { width: `${(100 * count) / total}%` } }));
  return h("span.meter", { title: label }, widths);
}

export function failure(error, ...heading) {
  return h("div.failure", null,
    h("div", null, heading, h("code", null, error.code), h("span.muted", null, error.class ?? "internal")),
    h("p", null, error.message),
    error.traceback && h("details", null, h("summary", null, "Traceback"), h("pre", null, error.traceback)));
}
