// What a run waits for: its unsettled effects, its questions, and anything else.

import { address, get, getOfRun, poll } from "./api.js";
import { cardList } from "./cards.js";
import { h, paint } from "./dom.js";
import { EFFECTS, QUESTIONS } from "./queues.js";

const MOST_ENTRIES = 3;

// What the run waits for is asked only once the graph is drawn, as it takes the whole plan to say.
export function attentionPanel(page) {
  const [reasons, list] = [h("div"), h("div.stack")];
  const cards = cardList(list);
  const refresh = poll(async (current) => {
    const live = page.live;
    const [{ waiting_for: waits }, ...found] = await Promise.all([
      live && (page.drawn || page.tab !== "graph") ? getOfRun(page.id, "waiting") : { waiting_for: [] },
      ...[EFFECTS, QUESTIONS].map((queue) => get(queue.path, { run: page.id, limit: MOST_ENTRIES })),
    ]);
    if (!current()) return;
    await Promise.all([EFFECTS, QUESTIONS].map((queue, index) => cards.show(queue, found[index][queue.name], current)));
    const others = waits.filter((reason) => !reason.startsWith("a person"));
    const more = [["effects", found[0].next], ["inbox", found[1].next]].filter(([, next]) => next).map(([tab]) => tab);
    paint(reasons, [others, more], () => [
      others.map((reason) => h("p.notice.WAITING", null, `Waiting for ${reason}`)),
      more.map((tab) => h("p.notice.HELD", null, h("a", { href: address(`/${tab}`, { run: page.id }) }, `See all of this run's ${tab}`))),
    ]);
    return live;
  }, 2000);
  page.on("drawn", refresh);
  document.addEventListener("acted", refresh);
  return h("div.stack", null, list, reasons);
}
