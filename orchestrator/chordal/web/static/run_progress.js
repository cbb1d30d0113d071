// How far a run has come, and the record of its cancellation. It keeps its height, so that nothing below it moves.

import { getOfRun, poll } from "./api.js";
import { duration, facts, h, localTime, meter, number, ordered, paint, plural, word } from "./dom.js";
import { UNFINISHED } from "./run_state.js";

const MOST_NAMED = 5;
const key = (state, count, label = word(state)) => count > 0 && h(`span.key.${state}`, null, h("b", null, number(count)), ` ${label}`);
const leftOf = (loop) => loop.total - loop.done - loop.failed - loop.cancelled;

function ofItems(loop) {
  const { done, failed, cancelled, total, state, seconds_left: seconds } = loop;
  return [
    h("div.counts", null,
      h("span", null, h("b", null, `${number(done)} of ${plural(total, "item")} done`), h("span.muted", null, ` in ${loop.loop}`)),
      key("FAILED", failed), key("CANCELLED", cancelled), state !== "RUNNING" && key("PENDING", leftOf(loop), "not started"),
      seconds !== null && h("span.left", null, `about ${duration(Math.max(seconds, 1))} left`)),
    meter({ SUCCEEDED: done, FAILED: failed, CANCELLED: cancelled }, total),
  ];
}

function ofNodes({ SUCCEEDED: succeeded = 0, PENDING: pending, ...others }, outcome) {
  const total = Object.values(others).reduce((sum, count) => sum + count, succeeded + (pending ?? 0));
  return [
    h("div.counts", null, h("b", null, `${number(succeeded)} of ${plural(total, "node")} succeeded`),
      ordered(others).filter(([state]) => !["RUNNING", "READY"].includes(state)).map(([state, count]) => key(state, count)),
      key("PENDING", pending, UNFINISHED.includes(outcome) ? "to come" : "not reached")),
    meter({ ...others, SUCCEEDED: succeeded, RUNNING: 0, READY: 0 }, total),
  ];
}

const ofOperations = ({ total, done, failed }) => [
  h("div.counts", null, h("b", null, `${number(done)} of ${plural(total, "node")} done`), key("FAILED", failed)),
  meter({ SUCCEEDED: done, FAILED: failed }, total),
];

function bar(found) {
  if (found.main_loop) return ofItems(found.main_loop);
  return found.nodes ? ofNodes(found.nodes, found.outcome) : ofOperations(found.operations);
}

function steps(found) {
  const { running, ready, waiting, held } = found.operations;
  const others = found.loops.filter(({ loop }) => loop !== found.main_loop?.loop).slice(0, MOST_NAMED);
  return h("div.counts", null,
    key("RUNNING", running, running === 1 ? "step running" : "steps running"), key("READY", ready, "waiting for a slot"),
    key("WAITING", waiting, found.outcome === "paused" ? "paused or waiting" : "waiting"), key("HELD", held),
    others.map((loop) => h("span.muted", null,
      `${loop.loop}: ${number(loop.done)} of ${number(loop.total)} done${loop.failed ? `, ${number(loop.failed)} failed` : ""}`)));
}

function named(operations, count) {
  const more = count - Math.min(operations.length, MOST_NAMED);
  return count > 0 && operations.slice(0, MOST_NAMED).join(", ") + (more > 0 ? ` and ${number(more)} more` : "");
}

function awaited({ running, held }, { cleanup }) {
  if (held) return `${plural(held, "held effect")} to be resolved`;
  if (running) return `${plural(running, "step")} to finish`;
  return cleanup.outcome === "under way" ? "its steps to be undone" : "its steps to be stopped";
}

function cancellation({ cancellation: record, operations }, isOpen) {
  const { by, reason, requested_at: asked, ended_at: ended, counts, cleanup } = record;
  const summary = [
    !ended && h("b", null, `Waiting for ${awaited(operations, record)}. `),
    ended ? "Cancelled" : "Being cancelled", by && ` by ${by}`, asked && `, ${localTime(asked)}`, reason && `: ${reason}`,
  ];
  return h("details.cancellation", { open: isOpen }, h("summary", null, summary), facts([
    ["Reason", reason],
    ["Ended", ended ? localTime(ended) : "not yet"],
    ["Stopped", named(record.stopped, counts.stopped)],
    ["Told to stop, with no answer", named(record.unconfirmed, counts.unconfirmed)],
    ["Took effect", named(record.committed, counts.committed)],
    ["May have taken effect", named(record.unknown, counts.unknown)],
    ["Clean-up", cleanup.outcome],
    ["Undone", named(cleanup.undone, counts.undone)],
    ["Not undone", named(cleanup.left, counts.left)],
    ["Safe to run again", `${record.safe_to_rerun ? "Yes" : "No"}: ${record.why}`],
  ]));
}

export function progressLine(page) {
  const [top, bottom] = [h("div.reached"), h("div.now")];
  const refresh = poll(async (current) => {
    const found = await getOfRun(page.id, "progress");
    if (!current()) return;
    paint(top, found, bar);
    if (!found.cancellation) paint(bottom, found, steps);
    else paint(bottom, [found.cancellation, found.operations], () => cancellation(found, bottom.firstChild?.open));
    return UNFINISHED.includes(found.outcome);
  });
  let known;
  page.on("run", ({ outcome, cancelling }) => {
    if (known && known !== `${outcome} ${cancelling}`) refresh();
    known = `${outcome} ${cancelling}`;
  });
  return h("section.run-progress", { "aria-label": "Progress" }, top, bottom);
}
