// The tracks of a timeline, with the critical path above them and the time under them.

import { duration, fill, h, plural, word } from "./dom.js";

const [TICK_SPACING, LABELLED_FROM, MANY_TRACKS] = [110, 44, 16];
const STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200];
const DAY = 86_400;

// A time since the start, exact to `step` seconds: "0.25 s", "4:05.5" or "26:00:00".
export function sinceStart(seconds, step = 0.001) {
  const digits = Math.max(0, -Math.floor(Math.log10(step)));
  const [whole, fraction] = seconds.toFixed(digits).split(".");
  const [hours, minutes, rest] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60, whole % 60];
  const [two, tail] = [(part) => String(part).padStart(2, "0"), fraction ? `.${fraction}` : ""];
  return whole < 60 ? `${whole}${tail} s` : `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(rest)}${tail}`;
}

// `onOpen` gets a bar that was activated.
export function timelineChart(onOpen) {
  const [tracks, axis] = [h("div.tracks"), h("div.ticks")];
  const element = h("div.timeline", { tabindex: 0, role: "group", "aria-label": "Timeline. Left and right move it, and + and - zoom." },
    tracks, h("div.axis", null, h("span"), axis));
  let [bars, elements, shape] = [new Map(), [], null];

  // The tracks are rebuilt only if the slots change, and a bar that stays keeps its element.
  function setTracks({ path, tracks: rows }) {
    const wanted = JSON.stringify(rows.map((row) => row.slot));
    if (wanted !== shape) {
      [shape, elements] = [wanted, [{ slot: "The critical path" }, ...rows].map(({ slot }) => h("div.slot", { title: slot }))];
      const workers = Map.groupBy(elements.slice(1), (_, at) => rows[at].worker);
      fill(tracks, h("b", null, "Critical path"), h("div.slots.path", null, elements[0]),
        [...workers].map(([worker, own]) => [h("span.worker", { title: worker }, worker), h("div.slots", null, own)]));
      tracks.classList.toggle("thin", rows.length > MANY_TRACKS);
    }
    const before = bars;
    bars = new Map();
    [path, ...rows].forEach((track, at) => track.bars.forEach((bar) => {
      const key = [at, bar.operation, bar.attempt].join(" ");
      const entry = before.get(key) ?? { button: h("button", { tabindex: -1, onclick: () => onOpen(entry.bar) }) };
      const name = bar.count > 1 ? `${plural(bar.count, "step")}, such as ${bar.operation}` : `${bar.operation}, attempt ${bar.attempt}`;
      entry.button.className = ["bar", bar.state, bar.count > 1 && "merged", bar.critical && at > 0 && "critical", bar.is_wait && "wait"].filter(Boolean).join(" ");
      entry.button.title = `${name}: ${word(bar.state)}, ${duration(bar.end - bar.start)}`;
      if (entry.button.parentNode !== elements[at]) elements[at].append(entry.button);
      bars.set(key, Object.assign(entry, { bar }));
    }));
    for (const [key, { button }] of before) if (!bars.has(key)) button.remove();
  }

  function place([from, to], operation) {
    const share = (seconds) => (seconds - from) / (to - from);
    const pixels = axis.clientWidth;
    for (const { bar, button } of bars.values()) {
      const [left, right] = [Math.max(share(bar.start), 0), Math.min(share(bar.end), 1)];
      const label = (right - left) * pixels < LABELLED_FROM ? "" : bar.count > 1 ? plural(bar.count, "step") : bar.label;
      button.hidden = right < left;
      Object.assign(button.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
      // A brief bar is drawn wider than it is, so it lies under the longer ones.
      button.classList.toggle("sliver", (right - left) * pixels < 3);
      button.classList.toggle("chosen", bar.count === 1 && bar.operation === operation);
      if (button.textContent !== label) button.textContent = label;
    }
    const least = ((to - from) * TICK_SPACING) / Math.max(pixels, TICK_SPACING);
    const step = STEPS.find((each) => each >= least) ?? DAY * Math.ceil(least / DAY);
    const first = Math.ceil(from / step);
    const times = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
    fill(axis, times.map((time) => share(time) < 0.95 && h("span", { style: { left: `${100 * share(time)}%` } }, sinceStart(time, step))));
  }

  // How far along the time axis a point of the window lies, from 0 to 1.
  const shareAt = ({ x }) => (x - axis.getBoundingClientRect().left) / axis.clientWidth;

  return { element, setTracks, place, shareAt, width: () => axis.clientWidth };
}
