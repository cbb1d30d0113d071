// The top of a run's page: what the run is, and the buttons that change it.

import { address, may, runLink } from "./api.js";
import { duration, failedItems, h, localTime, paint, pill } from "./dom.js";
import { actionForm, showDialog, reasonField } from "./forms.js";
import { UNFINISHED } from "./run_state.js";

function controls(run) {
  function button(action, label, follows, ...more) {
    const bodyOf = (data) => ({
      reason: data.get("reason") || null,
      ...(data.has("compensate") && { compensate: true }),
      ...(action === "resume" && { only_if_paused: true }),
    });
    const onclick = () => showDialog(`${label} this run?`, actionForm(run.run, action, `${label} the run`, bodyOf, h("p", null, follows), reasonField(false), more));
    return may(action) && h("button.action", { onclick }, label);
  }
  const undo = h("label.tick", null, h("input", { type: "checkbox", name: "compensate" }), "Also undo what it has done");
  return UNFINISHED.includes(run.outcome) &&
    [
      run.outcome === "paused"
        ? button("resume", "Resume", "It is paused, and will go on from where it is.")
        : button("pause", "Pause", "No further step will start. Those that are running will finish."),
      button("cancel", "Cancel", "It will stop for good. Steps that cannot be stopped safely will finish first.", undo),
    ];
}

function heading(run) {
  const details = [
    h("a", { href: address("/runs", { workflow: run.workflow }) }, run.workflow),
    run.submitted && `${localTime(run.submitted)}${run.by ? ` by ${run.by}` : ""}`,
    run.ended && `took ${duration(run.ended - run.submitted)}`,
    run.source && ["from ", h("a", { href: runLink(run.source) }, run.source)],
    run.evidence && `evidence ${run.evidence}`,
  ];
  return [
    h("div", null, h("h1", null, h("span", null, run.run), pill(run.outcome), failedItems(run)),
      h("p.muted.told", null, details.filter(Boolean).map((part) => h("span", null, part)))),
    h("div.tools", null, controls(run)),
  ];
}

export function runHeading(page) {
  const element = h("div.heading");
  page.on("run", (run) => paint(element, [run.outcome, run.evidence, run.failed_items], () => heading(run)));
  return element;
}
