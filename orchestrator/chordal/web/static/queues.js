// What waits for a person: unsettled effects, and decisions.

import { get, getOfRun, may, poll, runLink } from "./api.js";
import { cardList, keepHeight } from "./cards.js";
import { empty, facts, failure, fill, h, localTime, pager, paint, pill, values, word } from "./dom.js";
import { actionForm, choice, noForm, portField, portTexts, reasonField } from "./forms.js";

const PAGE = 25;
const RESOLUTIONS = { committed: "It happened", absent: "It did not happen", failed: "Give up" };

// Gives the form, and a function that says anew what the chosen resolution leads to.
function resolveForm(effect) {
  const { run, operation, attempt } = effect;
  if (effect.status === "conflict") {
    const bodyOf = (data) => ({ operation, attempt, reason: data.get("reason") });
    return [actionForm(run, "acknowledge", "Acknowledge", bodyOf, reasonField(true))];
  }
  const outputs = h("fieldset", { disabled: true }, (effect.outputs ?? []).map(portField));
  const follows = h("small.follows", { "aria-live": "polite" }, "Look in the remote system before you answer.");
  let chosen;
  async function foretell() {
    const said = chosen && await getOfRun(run, "consequences", { operation }).catch((error) => ({ [chosen]: error.message }));
    if (said?.[chosen]) paint(follows, said[chosen], (text) => text);
  }
  function onchange({ target }) {
    [chosen, outputs.disabled] = [target.value, target.value !== "committed"];
    paint(follows, "…", (text) => text);
    foretell();
  }
  const choices = Object.entries(RESOLUTIONS).filter(([name]) => name !== "absent" || effect.status === "unknown")
    .map(([name, label]) => choice("resolution", name, label, { required: true, onchange }));
  const bodyOf = (data) => ({ operation, attempt, resolution: data.get("resolution"), reason: data.get("reason"), ...portTexts(data) });
  const fields = [h("div.field", null, h("div.choices", null, choices), follows), outputs, reasonField(true)];
  return [actionForm(run, "resolve", "Resolve", bodyOf, fields), foretell];
}

async function fateOf({ run, operation, attempt }) {
  const { open, state, by, time, resolution, reason, outputs } = await getOfRun(run, "answer", { operation, attempt })
    .catch((error) => (error.status === 404 ? { state: "removed" } : Promise.reject(error)));
  if (open) return null;
  if (!by) return `Nobody answered this, and it no longer waits. The step is now ${word(state)}.`;
  const said = resolution ? `${RESOLUTIONS[resolution]} (${reason})` : Object.entries(outputs).map((pair) => pair.join(" = ")).join(", ");
  return `${by} answered on ${localTime(time)}${said && `: ${said}`}.`;
}

async function fateOfConflict(conflict) {
  const { effects } = await get("/effects", { run: conflict.run, limit: 1000 }).catch((error) => (error.status === 404 ? { effects: [] } : Promise.reject(error)));
  return effects.some((effect) => EFFECTS.keyOf(effect) === EFFECTS.keyOf(conflict)) ? null : "This conflict has been acknowledged.";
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

const stateOf = (effect) => (effect.status === "conflict" ? "conflict" : effect.held ? "held" : "unknown");

export const EFFECTS = {
  path: "/effects",
  name: "effects",
  keyOf: (effect) => JSON.stringify([effect.run, effect.operation, effect.attempt, effect.status]),
  fateOf: (effect) => (effect.status === "conflict" ? fateOfConflict : fateOf)(effect),
  draw(shown) {
    const [form, foretell] = resolveForm(shown);
    const element = entry(shown, stateOf(shown), effectFacts(shown), form);
    function update(effect) {
      foretell?.();
      if (effect.held === shown.held) return;
      shown = effect;
      const about = element.querySelector(".about");
      keepHeight(about);
      fill(about, effectFacts(effect));
      element.querySelector("header .pill").replaceWith(pill(stateOf(effect)));
    }
    return { element, update };
  },
};

function whoMayAnswer({ approvers, barred }) {
  const submitters = barred.length > 0 ? ` Whoever submitted the run (${barred.join(", ")}) may not answer it.` : "";
  return `This waits for ${approvers.join(" or ") || "somebody else"}.${submitters}`;
}

export const QUESTIONS = {
  path: "/inbox",
  name: "questions",
  keyOf: (question) => JSON.stringify([question.run, question.operation, question.shown, question.may_answer]),
  fateOf,
  draw(question) {
    const { run, operation, shown } = question;
    const bodyOf = (data) => ({ operation, shown, ...portTexts(data) });
    const form = may("decide") && !question.may_answer
      ? noForm(whoMayAnswer(question))
      : actionForm(run, "decide", "Decide", bodyOf, question.outputs.map(portField));
    return { element: entry(question, "waiting", values(question.texts) || h("p.muted", null, "This node has no inputs to show."), form) };
  },
};

function queuePage(main, queue, title, lead, nothing) {
  const [list, footer] = [h("div.stack"), h("div")];
  const cards = cardList(list);
  const tidy = h("button.action", { onclick: () => (cards.clearAnswered(), refresh()) }, "Clear answered");
  let start = 0;
  fill(main, h("div.heading", null, h("div", null, h("h1", null, title), h("p.muted", null, lead)), tidy), list, footer);
  const turnTo = (first) => () => ((start = first), cards.clear(), refresh());
  const refresh = poll(async (current) => {
    const page = await get(queue.path, { start, limit: PAGE, run: new URLSearchParams(location.search).get("run") });
    if (!current()) return;
    await cards.show(queue, page[queue.name], current);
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
