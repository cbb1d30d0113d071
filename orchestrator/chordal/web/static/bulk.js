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
export function bulkDialog(action, rows, { noun, labelOf, describe }, onAnswer) {
  const entries = rows.map((row) => newEntry(row, action.refusal?.(row, rows)));
  const chosen = entries.filter(({ refusal }) => !refusal);
  const chosenRows = chosen.map(({ row }) => row);
  let [isRunning, isStopping, asked, foretelling] = [false, false, null, 0];

  function newEntry(row, refusal) {
    const own = !refusal && action.ownFields?.(row);
    const ownForm = own && h("form.own", { onsubmit: (event) => event.preventDefault() }, own);
    const said = h("small.answer.SKIPPED", null, refusal && `Left out. ${sentence(refusal)}`);
    return { row, refusal, ownForm, said, element: h("li", null, h("b", null, labelOf(row)), describe?.(row), ownForm, said) };
  }

  const follows = h("div.follows", { "aria-live": "polite" });
  const fields = h("fieldset", null, chosen.length > 0 && action.fields?.(chosenRows));
  const form = h("form.act", { onsubmit, onchange: foretell }, fields, follows);
  const progress = h("span", { role: "status" });
  const confirm = h("button.action.main", { disabled: true, onclick: () => form.requestSubmit() }, `${action.label} ${plural(chosen.length, noun)}`);
  const close = h("button.action", { onclick: () => (isRunning ? (isStopping = true) : dialog.close()) }, "Close");
  const dialog = h("dialog.panel.many", { "aria-label": action.label, oncancel: (event) => isRunning && event.preventDefault(), onclose },
    h("header", null, h("h2", null, `${action.label}: ${plural(rows.length, noun)} selected`)),
    h("div.parts", null, form, h("ol", { tabindex: 0, "aria-label": `The selected ${noun}s` }, entries.map(({ element }) => element))),
    h("footer", null, progress, close, confirm));

  function onclose() {
    isStopping = isRunning;
    dialog.remove();
  }

  // Nothing can be confirmed until what follows is on the screen.
  async function foretell() {
    const data = new FormData(form);
    const question = JSON.stringify((action.asks ?? [...data.keys()].filter((name) => name !== "reason")).map((name) => data.getAll(name)));
    if (question === asked) return;
    const mine = ++foretelling;
    [asked, confirm.disabled] = [question, true];
    if (chosen.length === 0) return void fill(follows, `None of these ${noun}s can be acted on in this way.`);
    const general = h("p", null, action.follows?.(chosenRows, data));
    fill(follows, general, action.foretell && h("p.muted", null, "…"));
    const texts = await Promise.all(chosenRows.map((row) => action.foretell?.(row, data).catch((error) => sentence(error.message))));
    if (mine !== foretelling) return;
    const groups = [...Map.groupBy(texts.filter(Boolean), (text) => text)];
    fill(follows, general, groups.map(([text, same]) => h("p", null, h("b", null, `${plural(same.length, noun)}: `), text)));
    chosen.forEach(({ said }, index) => fill(said, groups.length > 1 && texts[index]));
    confirm.disabled = false;
  }

  async function attempt({ row, refusal, ownForm }, shared) {
    if (refusal) return { state: "SKIPPED", text: `Left out. ${sentence(refusal)}` };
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

  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.disabled) return;
    const [shared, counts] = [new FormData(form), {}];
    [isRunning, confirm.disabled, close.textContent, form.inert] = [true, true, "Stop", true];
    for (const { ownForm } of chosen) if (ownForm) ownForm.inert = true;
    close.focus();
    for (const entry of entries) {
      const answer = await attempt(entry, shared);
      counts[answer.state] = (counts[answer.state] ?? 0) + 1;
      const summary = Object.keys(WORDS).filter((state) => counts[state]).map((state) => `${number(counts[state])} ${WORDS[state]}`).join(", ");
      fill(entry.said, answer.text).className = `answer ${answer.state}`;
      fill(progress, summary);
      onAnswer(entry.row, answer, summary);
    }
    [isRunning, close.textContent] = [false, "Close"];
    document.dispatchEvent(new Event("acted"));
  }

  const reopen = () => document.body.appendChild(dialog).showModal();
  reopen();
  (form.querySelector("input, textarea") ?? close).focus();
  foretell();
  return { reopen };
}
