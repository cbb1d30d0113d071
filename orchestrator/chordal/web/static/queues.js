// What waits for a person: unsettled effects, and decisions.

import { get, may, poll, runLink } from "./api.js";
import { empty, facts, failure, fill, h, localTime, pager, paint, pill, updateList, values } from "./dom.js";
import { actionForm, choice, noForm, portField, portTexts, reasonField } from "./forms.js";

const PAGE = 25;
const RESOLUTIONS = [
  ["committed", "It happened", "The step succeeds with the outputs below, and is not run again."],
  ["absent", "It did not happen", "The request may be sent again, so be sure that the first can no longer land."],
  ["failed", "Give up", "The step fails, and is recorded as possibly applied."],
];

function resolveForm(effect) {
  const { run, operation, attempt } = effect;
  if (effect.status === "conflict") {
    const bodyOf = (data) => ({ operation, attempt, reason: data.get("reason") });
    return actionForm(run, "acknowledge", "Acknowledge", bodyOf, reasonField(true));
  }
  const outputs = h("fieldset", { disabled: true }, (effect.outputs ?? []).map(portField));
  const meaning = h("small.muted", null, "Look in the remote system before you answer.");
  const choices = RESOLUTIONS.filter(([name]) => name !== "absent" || effect.status === "unknown").map(([name, label, text]) =>
    choice("resolution", name, label, {
      required: true, onchange: () => ([outputs.disabled, meaning.textContent] = [name !== "committed", text]),
    }));
  const bodyOf = (data) => ({ operation, attempt, resolution: data.get("resolution"), reason: data.get("reason"), texts: portTexts(data) });
  return actionForm(run, "resolve", "Resolve", bodyOf, h("div.field", null, h("div.choices", null, choices), meaning), outputs, reasonField(true));
}

function entry(item, state, about, form) {
  const heading = h("header", null,
    h("h2", null, h("a", { href: runLink(item.run, item.operation) }, item.operation), pill(state)),
    h("a.muted.run", { href: runLink(item.run) }, item.run));
  return h("article.panel.entry", null, heading, h("div.halves", null, h("div.about", null, about), form));
}

const effectFacts = (effect) => [
  h("p", null, effect.held ? effect.held[0].toUpperCase() + effect.held.slice(1) + "." : "The probe is still asking the remote system."),
  effect.cause && failure(effect.cause),
  facts([
    ["Target", effect.target],
    ["Key", h("code", null, effect.key)],
    ["Attempt", String(effect.attempt)],
    ["In doubt since", effect.age != null && localTime(Date.now() / 1000 - effect.age)],
    ["Probe said", effect.verdicts.join(", ")],
    ["May still send", effect.senders.join(", ")],
  ]),
];

export const EFFECTS = {
  path: "/effects",
  name: "effects",
  keyOf: (effect) => JSON.stringify([effect.run, effect.operation, effect.attempt, effect.status, effect.held]),
  draw: (effect) => entry(effect, effect.status === "conflict" ? "conflict" : effect.held ? "held" : "unknown", effectFacts(effect), resolveForm(effect)),
};

function whoMayAnswer({ approvers, barred }) {
  const submitters = barred.length > 0 ? ` Whoever submitted the run (${barred.join(", ")}) may not answer it.` : "";
  return `This waits for ${approvers.join(" or ") || "somebody else"}.${submitters}`;
}

export const QUESTIONS = {
  path: "/inbox",
  name: "questions",
  keyOf: (question) => JSON.stringify([question.run, question.operation, question.shown, question.may_answer]),
  draw(question) {
    const { run, operation, shown } = question;
    const bodyOf = (data) => ({ operation, shown, texts: portTexts(data) });
    const form = may("decide") && !question.may_answer
      ? noForm(whoMayAnswer(question))
      : actionForm(run, "decide", "Decide", bodyOf, question.outputs.map(portField));
    return entry(question, "waiting", values(question.texts) || h("p.muted", null, "This node has no inputs to show."), form);
  },
};

function queuePage(main, queue, title, lead, nothing) {
  const [list, footer] = [h("div.stack"), h("div")];
  let start = 0;
  fill(main, h("div.heading", null, h("div", null, h("h1", null, title), h("p.muted", null, lead))), list, footer);
  const turnTo = (first) => () => ((start = first), refresh());
  const refresh = poll(async (current) => {
    const page = await get(queue.path, { start, limit: PAGE, run: new URLSearchParams(location.search).get("run") });
    if (!current()) return;
    updateList(list, page[queue.name], queue.keyOf, queue.draw);
    paint(footer, [list.children.length === 0, start, page.next], ([none]) => [
      none && start === 0 && h("div.panel", null, empty(nothing)),
      pager(["Previous", start, turnTo(start - PAGE)], ["Next", page.next, turnTo(page.next)]),
    ]);
  }, 2000);
  document.addEventListener("acted", refresh);
}

export const effectsPage = (main) =>
  queuePage(main, EFFECTS, "Unsettled effects", "Requests that may or may not have reached the outside world.", "Every effect is settled.");
export const inboxPage = (main) => queuePage(main, QUESTIONS, "Inbox", "Decisions that runs are waiting for.", "Nothing waits for a decision.");
