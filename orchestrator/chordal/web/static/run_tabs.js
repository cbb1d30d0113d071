// The views of a run. Each is built when it is first shown, and keeps its state while another is.

import { h } from "./dom.js";
import { toOperation, viewLink, watch } from "./view.js";

// `tabs` are { name, title, build(page) }. The first is shown unless the address names another.
export function runTabs(page, tabs) {
  const links = tabs.map(({ name, title }, index) => viewLink({ tab: index > 0 && name }, null, title));
  const holders = tabs.map(({ name }) => h(`div.view.${name}-view`));
  const bar = h("nav.view-bar", { "aria-label": "Views of this run" }, links);
  watch(["tab"], ({ tab }) => {
    if (bar.getBoundingClientRect().top < 0) bar.scrollIntoView();
    const chosen = Math.max(tabs.findIndex(({ name }) => name === tab), 0);
    page.tab = tabs[chosen].name;
    holders.forEach((holder, index) => {
      holder.hidden = index !== chosen;
      links[index].ariaCurrent = index === chosen ? "page" : null;
    });
    if (holders[chosen].firstChild) page.emit("tab", page.tab);
    else holders[chosen].append(tabs[chosen].build(page));
  });
  return [bar, holders];
}

// While the pointer is over `element`, the view above it keeps its height, so that a list which changes moves no form.
export function heldStill(element) {
  element.addEventListener("pointermove", () => {
    const shown = document.querySelector(".view:not([hidden], .still)");
    if (!shown?.querySelector(".panel") || shown.querySelector("[aria-busy=true]")) return;
    shown.style.height = `${shown.getBoundingClientRect().height}px`;
    shown.classList.add("still");
  });
  element.addEventListener("pointerleave", () => document.querySelectorAll(".view.still").forEach((shown) => {
    shown.style.height = "";
    shown.classList.remove("still");
  }));
  return element;
}

// A link that opens an operation in the step's panel, which a long list may have pushed out of sight.
export function stepLink(operation, text = operation) {
  const link = viewLink(toOperation(operation), null, text);
  link.addEventListener("click", (event) => event.defaultPrevented && showStepPanel());
  return link;
}

function showStepPanel() {
  const panel = document.querySelector(".operation");
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight - 200) panel.scrollIntoView();
  panel.focus({ preventScroll: true });
}
