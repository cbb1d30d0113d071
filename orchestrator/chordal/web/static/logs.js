// Logs that grow. Text is only ever added at the end, so the reader keeps their place and their selection.

import { h, number } from "./dom.js";

const OPENING = 200;
const MOST_KEPT = 1_000_000;

const isSelectedIn = (element) => !getSelection().isCollapsed && getSelection().containsNode(element, true);
const isAtEnd = ({ scrollHeight, scrollTop, clientHeight }) => scrollHeight - scrollTop - clientHeight < 8;

// Makes a change, and then scrolls to the end, unless the reader has scrolled back or has selected something.
export function following(scroller, change) {
  const follows = isAtEnd(scroller) && !isSelectedIn(scroller);
  change(follows);
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

// What `log` has beyond `shown`. A long log keeps only its two ends.
function addition(shown, log) {
  if (log.text.startsWith(shown.text)) return log.text.slice(shown.text.length);
  const added = log.length - shown.length;
  const end = [...log.text].slice(-Math.min(added, log.tail)).join("");
  return added > log.tail ? `\n[${number(added - log.tail)} characters left out]\n${end}` : end;
}

function grow(text, shown, log, mayTrim) {
  text.append(addition(shown, log));
  if (mayTrim && text.textContent.length > MOST_KEPT) text.replaceChildren(log.text);
}

// Keeps one element for each log. `place(log, text)` is given each new one, and gives the element that scrolls it.
export function logSet(place) {
  const byAttempt = new Map();
  const keyOf = (log) => JSON.stringify([log.operation, log.attempt]);

  function show(log) {
    const known = byAttempt.get(keyOf(log)) ?? byAttempt.set(keyOf(log), []).get(keyOf(log));
    // An attempt shares its number with its probes.
    let entry = known.find(({ shown }) => log.text.startsWith(shown.text.slice(0, OPENING)));
    if (!entry) {
      const text = h("pre.log");
      known.push((entry = { text, shown: { text: "", length: 0 }, scroller: place(log, text) }));
    }
    if (log.length <= entry.shown.length) return;
    following(entry.scroller, (follows) => grow(entry.text, entry.shown, log, follows));
    entry.shown = log;
  }

  return { show, forget: (log) => byAttempt.delete(keyOf(log)) };
}
