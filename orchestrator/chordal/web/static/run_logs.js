// The tab that follows all of a run's logs.

import { getOfRun, poll } from "./api.js";
import { empty, fill, h, localTime, number, paint } from "./dom.js";
import { listControls } from "./list_controls.js";
import { following, logSet } from "./logs.js";
import { stepLink } from "./run_tabs.js";

const MOST_BLOCKS = 500;

// The logs that match one search. `read` adds those that have come since it was last called.
function stream(page, search) {
  const element = h("div.log-stream", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Logs" });
  const logOf = new WeakMap();
  let [start, above, isFirst] = [0, null, true];
  const logs = logSet((log, text) => {
    const head = h("div.line", null, h("span", null, stepLink(log.operation), log.attempt > 1 && h("span.muted", null, ` attempt ${log.attempt}`)),
      h("time.muted", null, localTime(log.time)));
    const block = h("article", null, head, text);
    logOf.set(block, log);
    following(element, () => element.insertBefore(block, above));
    return element;
  });

  // A button that stands for the logs between two writes.
  function gap({ left_out: count, before }, from) {
    async function onclick() {
      button.disabled = true;
      const found = await getOfRun(page.id, "latest-logs", { search, start: from, before }).finally(() => (button.disabled = false));
      const fromEnd = element.scrollHeight - element.scrollTop;
      above = button;
      add(found, from);
      above = null;
      button.remove();
      element.scrollTop = element.scrollHeight - fromEnd;
      element.focus({ preventScroll: true });
    }
    const button = h("button.link.earlier", { onclick }, `Show earlier logs (${number(count)})`);
    return button;
  }

  function add(found, from) {
    if (found.left_out > 0) following(element, () => element.insertBefore(gap(found, from), above));
    found.logs.forEach(logs.show);
  }

  function trim() {
    const dropped = [...element.children].slice(0, -MOST_BLOCKS / 2);
    for (const block of dropped) if (logOf.has(block)) logs.forget(logOf.get(block));
    dropped.forEach((block) => block.remove());
    element.prepend(h("p.muted.earlier", null, "Earlier logs have scrolled away. Search for one, or open its step."));
  }

  async function read(current) {
    // The page cannot hold every log. While the reader is further up, the rest wait.
    if (element.childElementCount > MOST_BLOCKS) following(element, (follows) => follows && trim());
    if (element.childElementCount > MOST_BLOCKS) return true;
    const live = page.live;
    const found = await getOfRun(page.id, "latest-logs", { search, start });
    if (!current()) return true;
    add(found, start);
    [start, isFirst] = [Math.max(start, found.next), false];
    return live;
  }

  return { element, read, isEmpty: () => !isFirst && element.childElementCount === 0 };
}

export function logsPanel(page) {
  const controls = listControls({ name: "logs", search: "Search the logs" });
  const [holder, none] = [h("div"), h("div")];
  let shown, refresh;
  controls.watch(() => {
    fill(holder, (shown = stream(page, controls.query().search)).element);
    refresh?.();
  });
  refresh = poll(async (current) => {
    if (page.tab !== "logs") return false;
    const again = await shown.read(current);
    const { search } = controls.query();
    paint(none, [shown.isEmpty(), search], ([isEmpty]) => isEmpty && empty(search ? "No log matches." : "No step has printed or logged anything."));
    return again;
  }, 1000);
  page.on("tab", refresh);
  const toEnd = () => (getSelection().removeAllRanges(), (shown.element.scrollTop = shown.element.scrollHeight));
  controls.element.append(h("button.action.last", { onclick: toEnd }, "Go to the end"));
  return h("div", null, controls.element, h("div.panel", null, holder, none));
}
