// Forms that change a run. Their fields come from a node's ports; the server reads each by its port's type.

import { may, postToRun, role } from "./api.js";
import { h } from "./dom.js";

const HINTS = { date: "2030-01-31", dateTime: "2030-01-31T09:00:00Z", binary: "base64", decimal: "12.50", time: "09:30", timedelta: "PT1H30M" };
const ONE_LINE = new Set(["integer", "number", "date", "dateTime", "decimal", "time", "timedelta", "uuid"]);
const isJson = (type) => /^(json|array|map)(<|$)/.test(type ?? "");
export const isOneLine = (type) => ONE_LINE.has(type);
export const exampleOf = (type) => (isJson(type) ? "JSON" : type ? HINTS[type] : "text");

export const choice = (name, value, label, options) =>
  h("label.choice", null, h("input", { type: "radio", name, value, ...options }), h("span", null, label));

export const field = (label, control, hint) =>
  h("label.field", null, h("span", null, label, hint && h("small", null, hint)), control);

export const reasonField = (required) => field("Reason", h("input", { name: "reason", required, autocomplete: "off" }), "goes on record");

export function portField(port, { mayBeEmpty = false } = {}) {
  const isNeeded = port.required !== false && !port.default;
  const [name, required] = [`port:${port.name}`, isNeeded && !mayBeEmpty];
  const hint = [port.type, !isNeeded && "optional", port.description].filter(Boolean).join(" · ");
  if (port.type === "boolean") {
    return h("div.field", { role: "radiogroup", "aria-label": port.name }, h("span", null, port.name, h("small", null, hint)),
      h("div.choices", null, choice(name, "true", "Yes", { required }), choice(name, "false", "No", { required })));
  }
  const placeholder = exampleOf(port.type);
  // An input would join the lines that are pasted into it.
  const box = field(port.name, h(isOneLine(port.type) ? "input" : "textarea", { name, required, placeholder, autocomplete: "off" }), hint);
  return port.type ? box : [box, h("label.tick", null, h("input", { type: "checkbox", name: "json", value: port.name }), "Read as JSON")];
}

// What was typed for the ports, as the API takes it. With `ports`, only for those.
export function portTexts(data, ports) {
  const given = [...data].filter(([name, text]) => name.startsWith("port:") && text !== "")
    .map(([name, text]) => [name.slice("port:".length), text]).filter(([name]) => ports?.some((port) => port.name === name) ?? true);
  const only = (asJson) => Object.fromEntries(given.filter(([name]) => data.getAll("json").includes(name) === asJson));
  return { texts: only(false), json_texts: only(true) };
}

export const noForm = (why) => h("p.act.muted", null, why);

// `bodyOf` turns the form's data into the request.
export function actionForm(run, action, label, bodyOf, ...fields) {
  if (!may(action)) return noForm(`Your role, ${role}, cannot ${action} this.`);
  const [problem, button] = [h("p.problem", { role: "alert" }), h("button.action.main", null, label)];
  async function onsubmit(event) {
    event.preventDefault();
    const form = event.target;
    const body = bodyOf(new FormData(form));
    [button.disabled, problem.textContent] = [true, ""];
    try {
      form.sending = postToRun(run, action, body);
      await form.sending;
      form.dataset.sent = "recorded";
      form.closest("dialog")?.close();
    } catch (error) {
      // With no answer, or a 503, the change may have been made all the same.
      if (error.status < 500) form.dataset.sent = "refused";
      [button.disabled, problem.textContent] = [false, error.message];
    }
    document.dispatchEvent(new Event("acted"));
  }
  return h("form.act", { onsubmit }, fields, h("div.reply", null, button, problem));
}

export function showDialog(title, form) {
  const close = h("button.link.plain", { "aria-label": "Close", onclick: () => dialog.close() }, "✕");
  const dialog = h("dialog.panel", { onclose: () => dialog.remove() }, h("header", null, h("h2", null, title), close), form);
  document.body.appendChild(dialog).showModal();
  (form.querySelector("input, textarea") ?? close).focus();
}
