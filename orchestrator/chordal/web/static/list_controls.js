// The search box, filters, order and paging of a list. Their state is in the address, under the list's name.

import { chip, fill, h, number, paint } from "./dom.js";
import { adjust, view, watch } from "./view.js";

const TYPING_PAUSE = 150;

// `filters` are { field, options } to choose one, { field, label } to switch one on, or { field } alone for one
// that something else sets. `orders`, as [sort, label], are for a list that has no column to click.
export function listControls({ name, search, filters = [], orders, sort = "" }) {
  const narrowing = ["search", ...filters.map(({ field }) => field)];
  const fields = [...narrowing, "sort", "from"];
  const inAddress = (field) => (name ? `${name}.${field}` : field);
  const earlier = [];
  let typing;

  function query() {
    const now = view();
    const given = Object.fromEntries(fields.map((field) => [field, now[inAddress(field)] ?? ""]));
    return { ...given, sort: given.sort || sort };
  }

  function set(changes) {
    if (!("from" in changes)) earlier.length = 0;
    adjust(Object.fromEntries(Object.entries({ from: "", ...changes }).map(([field, value]) => [inAddress(field), value])));
  }

  const searchNow = () => (clearTimeout(typing), (typing = null), set({ search: box.value }));
  const box = search && h("input", {
    type: "search", placeholder: search, "aria-label": search, maxlength: 200,
    oninput: () => (clearTimeout(typing), (typing = setTimeout(searchNow, TYPING_PAUSE))),
    onkeydown: (event) => event.key === "Enter" && searchNow(),
  });
  const order = orders && h("select", { "aria-label": "Order", onchange: () => set({ sort: order.value }) },
    orders.map(([value, label]) => h("option", { value }, label)));
  const parts = filters.map((filter) => filterControl(filter, query, set));

  function show(now) {
    if (box && !typing) box.value = now.search;
    if (order && ![...order.options].some(({ value }) => value === now.sort)) order.append(h("option", { value: now.sort }, `By ${now.sort.replace(/^-(.*)/, "$1, reversed")}`));
    if (order) order.value = now.sort;
    parts.forEach((part) => part.show(now[part.field]));
  }

  // The buttons stay where they are, so that a second click turns another page and the keyboard keeps its place.
  const [summary, buttons] = [h("span.muted"), h("span.tools")];
  const back = h("button.action", { onclick: () => set({ from: earlier.pop() ?? "" }) });
  const forward = h("button.action", { onclick: () => following && turnTo(following) }, "Next");
  let following;

  function turnTo(from) {
    following = null;
    earlier.push(query().from);
    set({ from });
  }

  function showPage({ next, total }, count) {
    const { from } = query();
    following = next;
    [back.disabled, forward.disabled, buttons.hidden] = [!from, !next, !from && !next];
    fill(back, from && earlier.length === 0 ? "First" : "Previous");
    fill(summary, total > count && `${number(count)} of ${number(total)}`);
  }

  return {
    element: h("div.filters", null, box, parts.map((part) => part.element), order),
    footer: h("footer.pages", null, summary, Object.assign(fill(buttons, back, forward), { hidden: true })),
    query,
    set,
    showPage,
    // What narrows the list, or "" if nothing does.
    narrowedBy: () => (narrowing.some((field) => query()[field]) ? JSON.stringify(narrowing.map((field) => query()[field])) : ""),
    watch: (changed) => watch(fields.map(inAddress), () => (show(query()), changed())),
  };
}

function filterControl({ field, options, label }, query, set) {
  const element = h("div.chips");
  if (!options && !label) {
    const removable = (value) => value && chip(`${field}: ${value} ×`, true, () => set({ [field]: "" }));
    return { field, element, show: (value) => paint(element, value, removable) };
  }
  const choices = options ?? [["true", label]];
  const chips = choices.map(([value, text]) => chip(text, false, () => set({ [field]: !options && query()[field] ? "" : value })));
  const show = (value) => chips.forEach((each, index) => each.setAttribute("aria-pressed", choices[index][0] === value));
  return { field, element: fill(element, chips), show };
}
