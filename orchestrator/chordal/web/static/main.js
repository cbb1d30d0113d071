import { get, poll, prefix, role, takeToken, user } from "./api.js";
import { showBadges } from "./badges.js";
import { effectsPage, inboxPage } from "./queues.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { schedulesPage } from "./schedules.js";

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
  showBadges(session);
}, 3000);
document.addEventListener("acted", refreshBadges);
