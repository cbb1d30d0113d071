// A list of cards that people answer. No refresh moves a card, resizes one, or takes away what was typed:
// a new card goes at the end, and one that has been answered stays in its place and says by whom.

import { fill, h } from "./dom.js";

// A queue gives `keyOf(item)`, `draw(item)` and `fateOf(item)`. `draw` gives the card's `element`, and may
// give `update(item)`. `fateOf` says what became of an item, or gives nothing if it is still open.
export function cardList(element) {
  const [open, putAside] = [new Map(), new Map()];
  element.addEventListener("input", ({ target }) => target.closest("article").classList.add("begun"));

  function close(key, fate) {
    const card = open.get(key).element;
    open.delete(key);
    putAside.delete(key);
    keepHeight(card);
    card.classList.replace("entry", "answered");
    card.querySelector("header .pill").replaceWith(h("span.pill.PENDING", null, "closed"));
    for (const control of card.querySelectorAll("input, textarea, button")) {
      control[control.matches("textarea, input:not([type])") ? "readOnly" : "disabled"] = true;
    }
    const form = card.querySelector(".act");
    const lead = { recorded: "Your answer is recorded. ", refused: "Your answer was not recorded. " }[form.dataset.sent];
    fill(form.querySelector(".reply") ?? form, h("span", { role: "status" }, lead && h("b", null, lead), fate));
  }

  // An item that is not among `items` may only have moved to another page, so it is asked after.
  async function show(queue, items, isCurrent) {
    const listed = new Map(items.map((item) => [queue.keyOf(item), item]));
    const missing = [...open].filter(([key, card]) => card.queue === queue && !listed.has(key));
    const isReplaced = ({ run, operation }) => items.some((item) => item.run === run && item.operation === operation);
    const fates = await Promise.all(missing.map(async ([, { item }]) =>
      (await queue.fateOf(item)) ?? (isReplaced(item) && "This has changed since it was shown, and has a new card below.")));
    // A card can say whose answer counted only once its own has come back.
    await Promise.allSettled(missing.map(([, card]) => card.element.querySelector(".act").sending));
    if (!isCurrent()) return;
    missing.forEach(([key], index) => fates[index] && close(key, fates[index]));
    for (const [key, item] of listed) {
      if (open.has(key)) open.get(key).update?.(item);
      else element.append(open.set(key, putAside.get(key) ?? { queue, item, ...queue.draw(item) }).get(key).element);
    }
  }

  // A card that has been typed into comes back as it was, whenever it is listed again.
  function clear() {
    for (const [key, card] of open) if (card.element.matches(".begun")) putAside.set(key, card);
    open.clear();
    fill(element);
  }

  return {
    show,
    clear,
    clearAnswered: () => element.querySelectorAll(".answered").forEach((card) => card.remove()),
  };
}

export const keepHeight = (element) =>
  Object.assign(element.style, { height: `${element.getBoundingClientRect().height}px`, overflowY: "auto" });
