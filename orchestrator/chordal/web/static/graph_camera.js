// Which part of a picture is in sight: the point in the middle, and the scale.

import { clamp } from "./gestures.js";

const [MARGIN, CLOSEST] = [26, 2];

// `picture` is a rectangle: `left`, `top`, `right` and `bottom`. The camera is not `isAimed` until it is first told to look.
export function camera(viewport, picture) {
  const own = { x: 0, y: 0, scale: 1, isAimed: false };
  const half = (scale) => [viewport.clientWidth / 2 / scale, viewport.clientHeight / 2 / scale];

  own.scaleFor = ({ left, top, right, bottom }) =>
    Math.min(1, (viewport.clientWidth - 2 * MARGIN) / (right - left), (viewport.clientHeight - 2 * MARGIN) / (bottom - top));

  own.look = (x, y, scale) => Object.assign(own, {
    x: clamp(x, picture.left, picture.right), y: clamp(y, picture.top, picture.bottom), isAimed: true,
    scale: clamp(scale, 0.8 * own.scaleFor(picture), CLOSEST),
  });

  // Looks at the middle of a rectangle, but no further past the picture's edges than it must.
  own.frame = ({ left, top, right, bottom }, scale) => {
    const within = (middle, low, high, reach) => (high - low <= 2 * reach ? (low + high) / 2 : clamp(middle, low + reach, high - reach));
    const [across, down] = half(scale).map((reach) => reach - MARGIN / scale);
    own.look(within((left + right) / 2, picture.left, picture.right, across), within((top + bottom) / 2, picture.top, picture.bottom, down), scale);
  };

  own.sight = () => {
    const [across, down] = half(own.scale);
    return { left: own.x - across, top: own.y - down, right: own.x + across, bottom: own.y + down };
  };

  own.sees = ({ left, top, right, bottom }) => {
    const sight = own.sight();
    return own.isAimed && left >= sight.left && top >= sight.top && right <= sight.right && bottom <= sight.bottom;
  };

  // The point of the picture that lies under a point of the window.
  own.under = ({ x, y }) => {
    const [corner, sight] = [viewport.getBoundingClientRect(), own.sight()];
    return { x: sight.left + (x - corner.left) / own.scale, y: sight.top + (y - corner.top) / own.scale };
  };

  own.pan = (dx, dy) => own.look(own.x - dx / own.scale, own.y - dy / own.scale, own.scale);

  own.zoom = (factor, point) => {
    const [still, before] = [point ? own.under(point) : { x: own.x, y: own.y }, own.scale];
    own.look(own.x, own.y, before * factor);
    own.look(still.x + ((own.x - still.x) * before) / own.scale, still.y + ((own.y - still.y) * before) / own.scale, own.scale);
  };

  return own;
}
