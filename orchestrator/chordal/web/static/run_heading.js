// The top of a run's page: what the run is, and the buttons that change it.

import { address, may, runLink } from "./api.js";
import { budgetDialog, hasSpending, spentLine } from "./budget.js";
import { duration, failedItems, h, localTime, outcomePill, paint } from "./dom.js";
import { save } from "./downloads.js";
import { actionForm, showDialog, reasonField } from "./forms.js";
import { resumeDialog } from "./resume.js";
import { UNFINISHED } from "./run_state.js";

function liveControls(page, run, isOut, spending) {
  function button(action, label, follows, ...more) {
    const bodyOf = (data) => ({
      reason: data.get("reason") || null,
      ...(data.has("compensate") && { compensate: true }),
      ...(action === "resume" ? { only_if_paused: true } : { seen: run.outcome }),
    });
    const onclick = () => showDialog(`${label} this run?`, actionForm(run.run, action, `${label} the run`, bodyOf, h("p", null, follows), reasonField(false), more));
    return may(action) && h("button.action", { onclick }, label);
  }
  const undo = h("label.tick", null, h("input", { type: "checkbox", name: "compensate" }), "Also undo what it has done");
  return [
    may("budget") && hasSpending(spending()) &&
      h(`button.action${isOut ? ".main" : ""}`, { onclick: () => budgetDialog(page, spending()) }, isOut ? "Raise the budget" : "Change the budget"),
    run.outcome === "paused"
      ? !isOut && button("resume", "Resume", "It is paused, and will go on from where it is.")
      : button("pause", "Pause", "No further step will start. Those that are running will finish."),
    button("cancel", "Cancel", "It will stop for good. Steps that cannot be stopped safely will finish first.", undo),
  ];
}

function endedControls(page, run) {
  const hasWorkLeft = run.outcome !== "succeeded" || run.failed_items > 0 || run.progress.failed > 0;
  return run.evidence !== "removed" && [
    may("export") && h("button.action", { onclick: () => save(run.run, "export"), title: "The run's bundle, with its files, as a zip archive" }, "Export"),
    may("resume") && hasWorkLeft && h("button.action", { onclick: () => resumeDialog(page) }, "Resume"),
  ];
}

function summary(run, spending, { members = [] } = {}) {
  const link = (id) => h("a", { href: runLink(id) }, id);
  const [own, latest] = [members.find((member) => member.run === run.run), members.at(-1)];
  const details = [
    h("a", { href: address("/runs", { workflow: run.workflow }) }, run.workflow),
    run.submitted && `${localTime(run.submitted)}${run.by ? ` by ${run.by}` : ""}`,
    run.ended && `took ${duration(run.ended - run.submitted)}`,
    spentLine(spending),
    run.source && [own?.kind ? `${own.kind} of ` : "from ", link(run.source)],
    latest && latest !== own && ["carried on by ", link(latest.run), ` (${latest.outcome})`],
    run.evidence && `evidence ${run.evidence}`,
  ];
  return details.filter(Boolean).map((part) => h("span", null, part));
}

export function runHeading(page) {
  const [title, told, tools] = [h("h1"), h("p.muted.told"), h("div.tools")];
  let spending, family;
  function show() {
    const { run } = page;
    const isOut = run.outcome === "paused" && Boolean(spending?.paused_because);
    const isLive = UNFINISHED.includes(run.outcome);
    paint(title, [run.outcome, run.cancelling, run.failed_items, isOut], () =>
      [h("span", null, run.run), outcomePill(run), isOut && h("span.pill.HELD", null, "budget spent"), failedItems(run)]);
    paint(told, [run.outcome, run.evidence, spending, family], () => summary(run, spending, family));
    paint(tools, [run.outcome, run.cancelling, run.evidence, isOut, hasSpending(spending)], () =>
      (isLive ? !run.cancelling && liveControls(page, run, isOut, () => spending) : endedControls(page, run)));
  }
  page.on("run", show);
  page.on("spending", (now) => ((spending = now), show()));
  page.on("family", (now) => ((family = now), show()));
  return h("div.heading.run-heading", null, h("div", null, title, told), tools);
}
