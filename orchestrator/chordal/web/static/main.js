import { get, poll, prefix, role, takeToken, user } from "./api.js";
import { h, number, paint } from "./dom.js";
import { effectsPage, inboxPage } from "./queues.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { schedulesPage } from "./schedules.js";

function badge(tab, count) {
  const link = document.getElementById(`tab-${tab}`);
  const holder = link.querySelector("span") ?? link.appendChild(h("span"));
  paint(holder, count, () => count > 0 && h("span.count", null, number(count)));
}

// The first click of a double click may open or close something. The second must not confirm what that uncovers.
let firstClicked;
addEventListener("click", (event) => {
  const button = event.target.closest?.("button.main");
  if (event.detail < 2) firstClicked = button;
  else if (button && button !== firstClicked) event.preventDefault(), event.stopPropagation();
}, true);

takeToken();
const main = document.getElementById("main-content");
const [, tab, id] = location.pathname.slice(prefix.length).split("/");
if (id) runPage(main, new URLSearchParams(location.search).get("id") ?? decodeURIComponent(id));
else ({ runs: runsPage, effects: effectsPage, inbox: inboxPage, schedules: schedulesPage })[tab](main);

const refreshBadges = poll(async () => {
  const session = await get("/session");
  if (session.user !== user || session.role !== role) location.reload();
  badge("effects", session.effects);
  badge("inbox", session.questions);
}, 3000);
document.addEventListener("acted", refreshBadges);
