// The box that finds nodes in a graph, with its list of the best matches.

import { fill, h, number, paint, word } from "./dom.js";
import { adjust, watch } from "./view.js";

const LISTED = 8;

// The nodes that match, best first. Each has a `hint` that says why, and `isInside` if the match is a node that it holds.
function search(nodes, text) {
  const wanted = text.trim().toLowerCase();
  const has = (words) => words?.toLowerCase().includes(wanted);
  const inner = new Map([...new Set(nodes.map((node) => node.sort))].map((sort) => [sort, sort.holds.find(has)]));
  const ranks = [[], [], [], [], []];
  for (const node of nodes) {
    const [id, held] = [node.id.toLowerCase(), inner.get(node.sort)];
    const rank = [id === wanted, id.startsWith(wanted), id.includes(wanted) || has(node.name), held, has(node.sort.kind) || word(node.state) === wanted].findIndex(Boolean);
    if (rank >= 0) ranks[rank].push({ node, isInside: rank === 3, hint: rank === 3 ? `holds ${held}` : node.name ?? node.sort.kind });
  }
  return ranks.flat();
}

// It calls `onFound` with the nodes that match, or null if nothing is typed, and `onChoose` with the match that was chosen.
export function nodeSearch({ onFound, onChoose }) {
  let [nodes, matches, active] = [[], [], 0];
  const [list, count] = [h("ul", { id: "found-nodes", role: "listbox", "aria-label": "Matching nodes", hidden: true }), h("span.muted", { role: "status" })];
  const input = h("input", {
    type: "search", placeholder: "Find a node", "aria-label": "Find a node", role: "combobox", "aria-controls": list.id, "aria-expanded": "false",
    autocomplete: "off", spellcheck: "false", onkeydown,
    oninput: () => ((active = 0), adjust({ find: input.value }), show(true)), onfocus: () => show(true), onblur: () => show(false),
  });

  function show(isOpen) {
    const listed = matches.slice(0, LISTED);
    list.hidden = !isOpen || listed.length === 0;
    input.ariaExpanded = !list.hidden;
    input.setAttribute("aria-activedescendant", list.hidden ? "" : `found-node-${active}`);
    paint(list, [active, listed.map(({ node, hint }) => [node.id, node.state, hint])], () => listed.map((match, at) => h("li", {
      id: `found-node-${at}`, role: "option", "aria-selected": String(at === active),
      onpointerdown: (event) => event.preventDefault(), onclick: () => choose(matches[at]),
    }, h(`span.key.${match.node.state}`, null, match.node.id), h("small.muted", null, match.hint))));
  }

  const choose = (match) => match && (show(false), onChoose(match));

  function onkeydown(event) {
    const [step, listed] = [{ ArrowDown: 1, ArrowUp: -1 }[event.key], Math.min(matches.length, LISTED)];
    if (step && listed > 0) ((active = list.hidden ? active : (active + step + listed) % listed), show(true));
    else if (event.key === "Enter") choose(matches[active]);
    else if (event.key === "Escape" && !list.hidden) show(false);
    else return;
    event.preventDefault();
  }

  function find() {
    const isAsked = input.value.trim() !== "";
    matches = isAsked ? search(nodes, input.value) : [];
    active = Math.min(active, Math.max(matches.length - 1, 0));
    fill(count, isAsked && (matches.length > 0 ? `${number(matches.length)} found` : "None found"));
    onFound(isAsked ? matches.map((match) => match.node) : null);
    show(!list.hidden);
  }

  watch(["find"], ({ find: text = "" }) => {
    if (input.value !== text) input.value = text;
    find();
  });
  return { element: h("div.find", null, count, input, list), among: (some) => ((nodes = some), find()), best: () => matches[0]?.node };
}
