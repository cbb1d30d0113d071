// Shows on Flower's own pages how much waits for a person, so that the tabs stand where they do on ours.

import { get } from "../api.js";
import { showBadges } from "../badges.js";

const EVERY = 3000;

async function tick() {
  // The page itself says when Flower cannot be reached.
  if (!document.hidden) await get("/session").then(showBadges, () => {});
  setTimeout(tick, EVERY);
}

tick();
