// The dialog of an action on many rows. It lists them, says what will follow, and then gives each one's answer.
// Each row is a request of its own, so the server checks the role, the approvers and the state row by row.

import { fill, h, number, plural, sentence } from "./dom.js";

const WORDS = { SUCCEEDED: "done", FAILED: "refused", UNKNOWN: "with no answer", SKIPPED: "left out" };

// An action has a `label`, and:
//   refusal(row, rows)    says why a row is left out, if it is.
//   fields(rows)          gives the form's fields, and `ownFields(row)` those in which one row may differ.
//   follows(rows, data)   says what will follow, and `foretell(row, data)` asks the server the same of one row.
//   asks                  names the fields that what follows depends on.
//   run(row, data)        acts, and says what was done. It throws if that was refused.
// `onAnswer` is given each row, its { state, text }, and a count of the answers so far.
export function bulkDialog(action, rows, { noun, labelOf, keyOf, describe, onClosed }, onAnswer) {
  const entries = rows.map((row) => newEntry(row, action.refusal?.(row, rows)));
  let chosen = entries.filter(({ refusal }) => !refusal);
  let [isRunning, isStopping, isBegun, asked, foretelling] = [false, false, false, null, 0];
  const chosenRows = () => chosen.map(({ row }) => row);

  function newEntry(row, refusal) {
    const own = !refusal && action.ownFields?.(row);
    const ownForm = own && h("form.own", { onsubmit: (event) => event.preventDefault() }, own);
    const answer = refusal ? { state: "SKIPPED", text: `Left out. ${sentence(refusal)}` } : null;
    const [foretold, said] = [h("small.answer.SKIPPED"), h("small.answer.SKIPPED", null, answer?.text)];
    return { row, refusal, answer, ownForm, foretold, said, element: h("li", null, h("b", null, labelOf(row)), describe?.(row), ownForm, foretold, said) };
  }

  const follows = h("div.follows", { "aria-live": "polite" });
  const fields = h("fieldset", null, chosen.length > 0 && action.fields?.(chosenRows()));
  const form = h("form.act", { id: "bulk-form", onsubmit, onchange: foretell }, fields, follows);
  const progress = h("span", { role: "status" });
  const confirm = h("button.action.main", { disabled: true, form: form.id, onclick: (event) => event.detail > 1 && event.preventDefault() }, `${action.label} ${plural(chosen.length, noun)}`);
  const close = h("button.action", { onclick: () => (isRunning ? (isStopping = true) : dialog.close()) }, "Close");
  const dialog = h("dialog.panel.many", { "aria-label": action.label, oncancel: (event) => isRunning && event.preventDefault(), onclose },
    h("header", null, h("h2", null, `${action.label}: ${plural(rows.length, noun)} selected`)),
    h("div.parts", null, form, h("ol", { tabindex: 0, "aria-label": `The selected ${noun}s` }, entries.map(({ element }) => element))),
    h("footer", null, progress, close, confirm));

  function onclose() {
    isStopping = isRunning;
    dialog.remove();
    if (isBegun) onClosed();
  }

  // Nothing can be confirmed until what follows is on the screen.
  async function foretell() {
    const data = new FormData(form);
    const question = JSON.stringify((action.asks ?? [...data.keys()].filter((name) => name !== "reason")).map((name) => data.getAll(name)));
    if (question === asked) return;
    const mine = ++foretelling;
    [asked, confirm.disabled] = [question, true];
    if (chosen.length === 0) return void fill(follows, !isBegun && `None of these ${noun}s can be acted on in this way.`);
    const general = h("p", null, action.follows?.(chosenRows(), data));
    fill(follows, general, action.foretell && h("p.muted", null, "…"));
    const texts = await Promise.all(chosenRows().map((row) => action.foretell?.(row, data).catch((error) => sentence(error.message))));
    if (mine !== foretelling) return;
    const groups = [...Map.groupBy(texts.filter(Boolean), (text) => text)];
    fill(follows, general, groups.map(([text, same]) => h("p", null, h("b", null, `${plural(same.length, noun)}: `), text)));
    chosen.forEach(({ foretold }, index) => fill(foretold, groups.length > 1 && texts[index]));
    confirm.disabled = false;
  }

  async function attempt({ row, ownForm }, shared) {
    if (isStopping) return { state: "SKIPPED", text: "Left out. You stopped before this one." };
    const data = new FormData();
    for (const [name, value] of shared) data.append(name, value);
    for (const [name, value] of ownForm ? new FormData(ownForm) : []) if (value !== "") data.set(name, value);
    try {
      return { state: "SUCCEEDED", text: await action.run(row, data) };
    } catch (error) {
      if (error.status < 500) return { state: "FAILED", text: `Refused. ${sentence(error.message)}` };
      return { state: "UNKNOWN", text: `No answer came, so it may or may not have been done. ${sentence(error.message)}` };
    }
  }

  function summary() {
    const counts = Map.groupBy(entries, ({ answer }) => answer?.state);
    return Object.keys(WORDS).filter((state) => counts.has(state)).map((state) => `${number(counts.get(state).length)} ${WORDS[state]}`).join(", ");
  }

  function lock(isLocked) {
    for (const each of [form, ...chosen.map(({ ownForm }) => ownForm)]) if (each) each.inert = isLocked;
  }

  // Those that were not done can be tried again, with what was typed, against the same state as before.
  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.disabled) return;
    const shared = new FormData(form);
    [isRunning, isStopping, isBegun, confirm.disabled, close.textContent] = [true, false, true, true, "Stop"];
    lock(true);
    close.focus();
    for (const entry of chosen) entry.answer = null;
    for (const entry of entries.filter((each) => each.refusal || !each.answer)) {
      entry.answer ??= await attempt(entry, shared);
      fill(entry.foretold);
      fill(entry.said, entry.answer.text).className = `answer ${entry.answer.state}`;
      fill(progress, summary());
      onAnswer(entry.row, entry.answer, summary());
    }
    chosen = chosen.filter(({ answer }) => answer.state !== "SUCCEEDED");
    lock(chosen.length === 0);
    [isRunning, close.textContent, asked] = [false, "Close", null];
    if (chosen.length > 0) fill(confirm, `Try ${number(chosen.length)} again`);
    foretell();
    document.dispatchEvent(new Event("acted"));
  }

  function open() {
    document.body.appendChild(dialog).showModal();
    ((!isBegun && form.querySelector("input, textarea")) || close).focus();
    if (isRunning) return;
    asked = null;
    foretell();
  }

  // What was typed into a dialog that was closed unconfirmed. It comes back only if one of its rows does.
  const unsent = () => !isBegun && {
    shared: new FormData(form),
    own: new Map(entries.map(({ row, ownForm }) => [keyOf(row), ownForm && new FormData(ownForm)])),
  };

  function restore(typed) {
    if (!typed || !rows.some((row) => typed.own.has(keyOf(row)))) return;
    refill(form, typed.shared);
    for (const { row, ownForm } of entries) refill(ownForm, typed.own.get(keyOf(row)));
  }

  return { open, unsent, restore };
}

function refill(form, data) {
  for (const control of form && data ? form.querySelectorAll("input, textarea") : []) {
    if (["radio", "checkbox"].includes(control.type)) control.checked = data.getAll(control.name).includes(control.value);
    else control.value = data.get(control.name) ?? "";
  }
}
