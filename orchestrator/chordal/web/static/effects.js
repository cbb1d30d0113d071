// An unsettled effect: its card, its row, and settling many at once.

import { entry, fateOf, nameCell, RESOLUTIONS, runCell, timeOf, valuesCell } from "./answers.js";
import { get, getOfRun, postToRun } from "./api.js";
import { keepHeight } from "./cards.js";
import { facts, failure, fill, h, paint, pill, values } from "./dom.js";
import { actionForm, choice, portField, portTexts, reasonField } from "./forms.js";
import { effectDetails, stepLabel } from "./step_details.js";

const LOOK_FIRST = "Look in the remote system before you answer.";
const stateOf = (effect) => (effect.status === "conflict" ? "conflict" : effect.held ? "held" : "unknown");
const inputsOf = (effect) => effect.details?.inputs ?? {};
const keyOf = (effect) => JSON.stringify([effect.run, effect.operation, effect.attempt, effect.status]);
const consequences = ({ run, operation }) => getOfRun(run, "consequences", { operation });

// Gives the form, and a function that says anew what the chosen resolution leads to.
function resolveForm(effect) {
  const { run, operation, attempt } = effect;
  if (effect.status === "conflict") {
    const bodyOf = (data) => ({ operation, attempt, reason: data.get("reason") });
    return [actionForm(run, "acknowledge", "Acknowledge", bodyOf, reasonField(true))];
  }
  const outputs = h("fieldset", { disabled: true }, effect.outputs.map((port) => portField(port)));
  const follows = h("small.follows", { "aria-live": "polite" }, LOOK_FIRST);
  let chosen;
  async function foretell() {
    const said = chosen && await consequences(effect).catch((error) => ({ [chosen]: error.message }));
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

async function fateOfConflict(conflict) {
  const { effects } = await get("/effects", { run: conflict.run, node: conflict.operation, state: "conflict" })
    .catch((error) => (error.status === 404 ? { effects: [] } : Promise.reject(error)));
  return effects.some((effect) => keyOf(effect) === keyOf(conflict)) ? null : "This conflict has been acknowledged.";
}

const whereAndWhen = (effect) => [
  ...effectDetails({ target: effect.target, sent: effect.details?.sent }),
  ["Key", h("code", null, effect.key)],
];

const effectFacts = (effect) => [
  stepLabel(effect.details ?? {}),
  values(inputsOf(effect)),
  h("p", null, effect.held ? effect.held[0].toUpperCase() + effect.held.slice(1) + "." : "The probe is still asking the remote system."),
  effect.cause && failure(effect.cause),
  facts([
    ...whereAndWhen(effect),
    ["Attempt", String(effect.attempt)],
    ["In doubt since", timeOf(effect.since)],
    ["Probe said", effect.verdicts.join(", ")],
    ["May still send", effect.senders.join(", ")],
  ]),
];

function draw(shown) {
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
}

const optionalField = (port) => portField(port, { mayBeEmpty: true });

export const RESOLVE = {
  label: "Resolve",
  action: "resolve",
  refusal: (effect) => effect.status === "conflict" && "a conflict is acknowledged, not resolved",
  fields(effects) {
    const ports = [...new Map(effects.flatMap((effect) => effect.outputs).map((port) => [port.name, port])).values()];
    const choices = Object.entries(RESOLUTIONS).map(([name, label]) => choice("resolution", name, label, { required: true }));
    return [
      h("div.choices", null, choices),
      reasonField(true),
      ports.length > 0 && h("div.outputs", null, ports.map(optionalField), h("small.muted", null, "These go to each effect that you give no value of its own.")),
    ];
  },
  ownFields: ({ outputs }) => outputs.length > 0 && h("div.outputs", null, outputs.map((port) => [optionalField(port)].flat()[0])),
  asks: ["resolution"],
  follows: (effects, data) => (data.get("resolution") ? "They are resolved one after another, in this order." : LOOK_FIRST),
  foretell: async (effect, data) => data.get("resolution") && (await consequences(effect))[data.get("resolution")],
  async run({ run, operation, attempt, outputs }, data) {
    const resolution = data.get("resolution");
    const texts = portTexts(data, resolution === "committed" ? outputs : []);
    await postToRun(run, "resolve", { operation, attempt, resolution, reason: data.get("reason"), ...texts });
    return `Resolved: ${RESOLUTIONS[resolution]}.`;
  },
};

const ACKNOWLEDGE = {
  label: "Acknowledge",
  action: "acknowledge",
  refusal: (effect) => effect.status !== "conflict" && "only a conflict is acknowledged",
  fields: () => reasonField(true),
  follows: () => "Each conflict leaves this list. It stays on record, and nothing is undone.",
  async run({ run, operation, attempt }, data) {
    await postToRun(run, "acknowledge", { operation, attempt, reason: data.get("reason") });
    return "Acknowledged.";
  },
};

export const EFFECTS = {
  path: "/effects?details=true",
  name: "effects",
  noun: "effect",
  search: "Find by run, target, input or key",
  filters: [{ field: "state", options: [["", "all"], ["held", "held"], ["unknown", "being probed"], ["conflict", "in conflict"]] }],
  orders: [["target", "By target"]],
  keyOf,
  fateOf: (effect) => (effect.status === "conflict" ? fateOfConflict : fateOf)(effect),
  draw,
  columns: [
    { title: "Effect", kind: "id", sort: "operation", cell: (effect) => nameCell(effect, effect.details?.name) },
    { title: "Run", sort: "run", wide: true, cell: runCell },
    { title: "Target", sort: "target", wide: true, cell: (effect) => effect.target },
    { title: "Inputs", cell: (effect, fate) => valuesCell(inputsOf(effect), fate) },
    { title: "State", wide: true, cell: (effect, fate) => (typeof fate === "string" ? h("span.pill.PENDING", null, "closed") : pill(stateOf(effect))) },
    { title: "In doubt since", kind: "muted", sort: "since", wide: true, cell: (effect) => timeOf(effect.since) },
  ],
  describe: (effect) => [facts(whereAndWhen(effect)), values(inputsOf(effect))],
  actions: [RESOLVE, ACKNOWLEDGE],
};
