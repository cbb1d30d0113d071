// Keeps what a page shows in the query of its address, so that every view can be linked to, reloaded and left by Back.
// A control only changes the address. Whatever shows a field watches it, and so follows Back and Forward too.

import { h } from "./dom.js";

const watchers = new Set();
const tell = () => [...watchers].forEach((watcher) => watcher());
addEventListener("popstate", tell);

// The fields of the view, as text. One that is not set is undefined.
export const view = () => Object.fromEntries(new URLSearchParams(location.search));

// This page's address with some fields changed. Null, undefined, false and "" remove a field.
export function viewAddress(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === false || value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  return url;
}

function change(method, changes) {
  const url = viewAddress(changes);
  if (url.href === viewAddress({}).href) return;
  history[method](null, "", url);
  tell();
}

// Opens something, such as an item, a tab or a subworkflow. Back closes it again.
export const go = (changes) => change("pushState", changes);

// Adjusts what is open, such as a search, a sort or a zoom. Back does not stop at it.
export const adjust = (changes) => change("replaceState", changes);

// Calls `show` with the view, now and whenever one of these fields changes. Returns a function that ends that.
export function watch(names, show) {
  let shown;
  function watcher() {
    const now = view();
    const key = JSON.stringify(names.map((name) => now[name]));
    if (key === shown) return;
    shown = key;
    show(now);
  }
  watchers.add(watcher);
  watcher();
  return () => watchers.delete(watcher);
}

// A link that calls `go`, and can also be copied or opened in another tab.
export function viewLink(changes, attributes, ...children) {
  const renew = (event) => (event.currentTarget.href = viewAddress(changes));
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(changes);
  }
  return h("a", { href: viewAddress(changes), onclick, onfocus: renew, onpointerenter: renew, ...attributes }, children);
}

// The changes that open one operation of a run. The graph then shows the subworkflow that it lies in.
export const toOperation = (operation) => ({ operation, within: null, at: null });

// The changes that open a subworkflow's graph, given the prefix of its operations.
export const toGraph = (within) => ({ within, operation: null, at: null, near: null, find: null, tab: null });
