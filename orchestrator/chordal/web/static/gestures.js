// Turns a mouse, a wheel, fingers and keys into panning and zooming.

import { h } from "./dom.js";

const [DRAG_FROM, KEY_STEP, ZOOM_STEP] = [5, 90, 1.5];
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

// `pan(dx, dy)` moves the picture by so many pixels. `zoom(factor, point)` keeps a point of the window still, or else the middle.
// `fit()` shows it all. The wheel zooms with Ctrl, or by itself if `takesWheel(isInward)`, and otherwise scrolls as usual.
export function followGestures(element, { pan, zoom, fit, takesWheel, isFlat = false }) {
  const pointers = new Map();
  let dragged = false;
  const pointOf = (event) => ({ x: event.clientX, y: event.clientY });

  function grip() {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: Math.hypot(a.x - b.x, a.y - b.y) };
  }

  element.addEventListener("pointerdown", (event) => {
    if (event.isPrimary) (pointers.clear(), (dragged = false));
    if (event.button === 0) pointers.set(event.pointerId, pointOf(event));
  });
  element.addEventListener("pointermove", (event) => {
    const from = pointers.get(event.pointerId);
    if (!from || event.buttons === 0) return;
    if (!dragged && Math.hypot(event.clientX - from.x, event.clientY - from.y) < DRAG_FROM) return;
    dragged = true;
    element.setPointerCapture(event.pointerId);
    const before = grip();
    pointers.set(event.pointerId, pointOf(event));
    const after = grip();
    pan(after.x - before.x, after.y - before.y);
    if (before.spread > 0 && after.spread > 0) zoom(after.spread / before.spread, after);
  });
  for (const name of ["pointerup", "pointercancel"]) element.addEventListener(name, (event) => pointers.delete(event.pointerId));
  // The end of a drag is not a click on what happens to lie under it. A key's click has no `detail`.
  element.addEventListener("click", (event) => dragged && event.detail > 0 && event.stopPropagation(), { capture: true });

  element.addEventListener("wheel", (event) => {
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!(event.ctrlKey || event.metaKey || isSideways || takesWheel(event.deltaY < 0))) return;
    event.preventDefault();
    if (isSideways) pan(-event.deltaX * unit, 0);
    else zoom(Math.exp(-Math.max(-0.4, Math.min(0.4, event.deltaY * unit * (event.ctrlKey ? 0.01 : 0.003)))), pointOf(event));
  }, { passive: false });

  element.addEventListener("keydown", (event) => {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
    const arrow = ARROWS[event.key];
    if (arrow && !(isFlat && arrow[1])) pan(arrow[0] * KEY_STEP, arrow[1] * KEY_STEP);
    else if (["+", "="].includes(event.key)) zoom(ZOOM_STEP);
    else if (event.key === "-") zoom(1 / ZOOM_STEP);
    else if (event.key === "0") fit();
    else return;
    event.preventDefault();
  });
}

export const zoomButtons = ({ zoom, fit }) => h("div.zoom", null,
  h("button", { "aria-label": "Zoom out", title: "Zoom out (-)", onclick: () => zoom(1 / ZOOM_STEP) }, "−"),
  h("button", { "aria-label": "Zoom in", title: "Zoom in (+)", onclick: () => zoom(ZOOM_STEP) }, "+"),
  h("button", { title: "Show it all (0)", onclick: () => fit() }, "Fit"));

export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
