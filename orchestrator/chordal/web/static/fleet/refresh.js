// Keeps the Broker and Workers tabs current. It changes only what differs, and moves no link that is about to be used.

const EVERY = 2000;
const [shown, status] = ["fleet", "fleet-status"].map((id) => document.getElementById(id));

function patch(old, fresh) {
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  olds.slice(news.length).forEach((node) => node.remove());
  news.forEach((node, index) => {
    const before = olds[index];
    if (!before) old.append(node);
    else if (before.nodeType === Node.ELEMENT_NODE && before.cloneNode().isEqualNode(node.cloneNode())) patch(before, node);
    else if (!before.isEqualNode(node)) before.replaceWith(node);
  });
}

const links = (root) => [...root.querySelectorAll("a")].map((link) => link.getAttribute("href")).join(" ");

function say(text, isTrouble = false) {
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("trouble", isTrouble);
  shown.classList.toggle("stale", isTrouble);
}

async function refresh() {
  const reply = await fetch(`${location.pathname}?part=1`, { redirect: "error" });
  if (!reply.ok) throw new Error(reply.status === 401 ? "you are not signed in" : `Flower answered ${reply.status}`);
  const fresh = document.createElement("template");
  fresh.innerHTML = await reply.text();
  if (shown.querySelector("a:hover, a:focus-visible") && links(shown) !== links(fresh.content)) {
    return say("These numbers stand still while you are on a link.");
  }
  patch(shown, fresh.content);
  say("");
}

async function tick() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    say(`These numbers are out of date: ${error.message}.`, true);
  }
  setTimeout(tick, EVERY);
}

setTimeout(tick, EVERY);
