// The counts on the Effects and Inbox tabs.

import { h, number, paint } from "./dom.js";

export function showBadges({ effects, questions }) {
  for (const [tab, count] of [["effects", effects], ["inbox", questions]]) {
    const link = document.getElementById(`tab-${tab}`);
    const holder = link.querySelector("span") ?? link.appendChild(h("span"));
    paint(holder, count, () => count > 0 && h("span.count", null, number(count)));
  }
}
