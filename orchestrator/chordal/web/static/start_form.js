// The form that starts a schedule's workflow now. Only the fields that were changed are sent, and the times.

import { get, post, runLink } from "./api.js";
import { fill, h, plural, sentence } from "./dom.js";
import { choice, exampleOf, isOneLine } from "./forms.js";

const CHANGED = "CH-5065";
const newKey = () => Array.from(crypto.getRandomValues(new Uint8Array(5)), (byte) => byte.toString(16).padStart(2, "0")).join("");

// Gives a field's control, and the ways to read and to write its text.
function controlOf(field, attributes) {
  const { type, text, options, if_empty: ifEmpty } = field;
  if (type === "boolean" && !options) {
    const answers = [["true", "Yes"], ["false", "No"], ...(ifEmpty === "no value" ? [["", "No value"]] : [])];
    const control = h("div.choices", { role: "radiogroup", ...attributes },
      answers.map(([value, label]) => choice(attributes.id, value, label, { checked: value === text, disabled: Boolean(field.fixed) })));
    const write = (value) => control.querySelectorAll("input").forEach((input) => (input.checked = input.value === value));
    return { control, read: () => control.querySelector(":checked")?.value ?? "", write };
  }
  const control = options
    ? h("select", { ...attributes, disabled: Boolean(field.fixed) },
      [...(ifEmpty === "no value" ? [""] : []), ...options].map((value) => h("option", { value }, value || "No value")))
    : h(isOneLine(type) ? "input" : "textarea", {
      ...attributes, readonly: Boolean(field.fixed), autocomplete: "off", spellcheck: "false", rows: Math.min(text.split("\n").length, 10),
      placeholder: ifEmpty ? `Empty: ${ifEmpty}` : exampleOf(type),
    });
  control.value = text;
  return { control, read: () => control.value, write: (value) => (control.value = value) };
}

function inputField(field, index) {
  const id = `input-${index}`;
  const { control, read, write } = controlOf(field, { id, "aria-labelledby": `${id}-name`, "aria-describedby": `${id}-about ${id}-problem` });
  const json = field.is_json != null && !field.fixed && h("input", { type: "checkbox", checked: field.is_json });
  const problem = h("small.problem", { id: `${id}-problem` });
  const hint = [field.type ?? "text", field.default != null ? `default: ${field.default.slice(0, 60) || "empty"}` : field.if_empty && "optional"];
  const about = [
    field.description,
    field.parts.length > 0 && ["JSON with the fields ", h("code", null, field.parts.join(", "))],
    field.is_time && "The schedule gives this its time. It has been filled in from the time now.",
    field.fixed && `This ${field.fixed}.`,
  ];
  const element = h("div.field", null,
    h("span", null, h("label", { for: id, id: `${id}-name` }, field.name), h("small", null, hint.filter(Boolean).join(" · "))),
    h("div.about-input", { id: `${id}-about` }, about.filter(Boolean).map((part) => h("div", null, part))),
    control, json && h("label.tick", null, json, "Read as JSON"), problem);
  const state = () => ({ text: read(), isJson: Boolean(json?.checked) });
  const first = JSON.stringify(state());
  return {
    name: field.name,
    element,
    state,
    isSent: () => !field.fixed && (field.is_time || JSON.stringify(state()) !== first),
    restore: ({ text, isJson }) => !field.fixed && (write(text), json && (json.checked = isJson)),
    focus: () => (control.querySelector("input") ?? control).focus(),
    blame(message) {
      control.ariaInvalid = message ? "true" : null;
      fill(problem, message && sentence(message.replace(`input '${field.name}': `, "")));
    },
  };
}

export function startForm(name) {
  let [fields, version, key] = [[], null, newKey()];
  const [list, reply] = [h("fieldset"), h("div.said", { role: "status" })];
  const button = h("button.action.main", { disabled: true }, "Start the run");
  const follows = h("p.muted", null, "This starts one more run now, in your name, even if another is under way. " +
    "It makes its effects anew, even with the inputs of an earlier run. The schedule's own runs go on as before.");

  // What has been typed is carried over, if the schedule has changed meanwhile.
  async function load() {
    const found = await get("/schedules/start", { name });
    const typed = new Map(fields.filter((field) => field.isSent()).map((field) => [field.name, field.state()]));
    [fields, version] = [found.fields.map(inputField), found.version];
    for (const field of fields) if (typed.has(field.name)) field.restore(typed.get(field.name));
    fill(list, fields.length > 0 ? fields.map(({ element }) => element) : h("p", null, "This workflow has no inputs."));
    button.disabled = false;
  }

  function another() {
    [key, list.disabled, button.disabled] = [newKey(), false, false];
    reply.querySelector("button").remove();
    (fields[0] ?? button).focus();
  }

  function started({ run, first }) {
    const link = h("a", { href: runLink(run) }, run);
    list.disabled = true;
    fill(reply, h("p", null, first ? ["Started ", link, "."] : ["An earlier click had started ", link, ", with the values as they were then."]),
      h("button.link", { type: "button", onclick: another }, "Start another"));
    link.focus();
  }

  async function refused(error) {
    const wrong = fields.filter((field) => Object.hasOwn(error.fields ?? {}, field.name));
    for (const field of wrong) field.blame(error.fields[field.name]);
    const said = wrong.length > 0 ? `Nothing was started. Put ${plural(wrong.length, "field")} right.`
      : error.status < 500 ? sentence(error.message)
        : `No answer came: ${error.message}. Try again, which cannot start a second run.`;
    fill(reply, h("p.problem", null, said, error.code === CHANGED && " Look over the form, which now shows it as it is."));
    if (error.code === CHANGED) await load().catch(() => null);
    button.disabled = false;
    (wrong[0] ?? button).focus();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (button.disabled) return;
    const sent = fields.filter((field) => field.isSent()).map((field) => [field.name, field.state()]);
    const only = (asJson) => Object.fromEntries(sent.filter(([, { isJson }]) => isJson === asJson).map(([port, { text }]) => [port, text]));
    button.disabled = true;
    const outcome = post("/schedules/start", { name, version, key, texts: only(false), json_texts: only(true) });
    await outcome.finally(() => fields.forEach((field) => field.blame())).then(started, refused);
    document.dispatchEvent(new Event("acted"));
  }

  load().catch((error) => fill(reply, h("p.problem", null, sentence(error.message))));
  return h("form.act.start", { onsubmit }, list, follows, h("div.reply", null, button, reply));
}
