// Talks to the JSON API. The token is kept in localStorage, which, unlike a cookie, other ports cannot read.

import { fill, h } from "./dom.js";

const TOKEN = "chordal-token";
export const { prefix, user, role } = document.body.dataset;

// Whether the user's role allows an action. The server decides; this only hides what it would refuse.
export const may = (action) => document.body.dataset.allowed.split(" ").includes(action);

export function takeToken() {
  const url = new URL(location);
  if (!url.searchParams.has("token")) return;
  localStorage.setItem(TOKEN, url.searchParams.get("token"));
  url.searchParams.delete("token");
  history.replaceState(null, "", url);
}

export function address(path, query = {}) {
  const url = new URL(prefix + path, location.origin);
  for (const [name, value] of Object.entries(query)) if (value != null && value !== "") url.searchParams.set(name, value);
  return url;
}

// A browser would tidy away a run called "." or "..", so those are named in the query.
const runPath = (id, rest = "") => (/^\.\.?$/.test(id) ? `/runs/-${rest}?id=${id}` : `/runs/${encodeURIComponent(id)}${rest}`);
export const runLink = (id, operation) => address(runPath(id), { operation });

// A whole number that is too long for JavaScript keeps its digits, which JSON.stringify then shows.
const keepDigits = (_, value, { source } = {}) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? JSON.rawJSON(source) : value;
// Looking at each value makes parsing many times slower, so it is done only if there may be such a number.
const parse = (text) => JSON.parse(text, /(?<![\d.])\d{16}/.test(text) ? keepDigits : undefined);

async function call(path, query, body) {
  const token = localStorage.getItem(TOKEN);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers };
  const reply = await fetch(address("/api/v1" + path, query), options);
  if (token && reply.headers.get("WWW-Authenticate")?.startsWith("Basic")) {
    localStorage.removeItem(TOKEN); // From before this Flower had a login.
    return call(path, query, body);
  }
  const answer = parse(await reply.text());
  if (!reply.ok) throw Object.assign(new Error(answer.error.message), { status: reply.status, code: answer.error.code, fields: answer.error.fields });
  return answer;
}

export const get = (path, query) => call(path, query);
export const post = (path, body) => call(path, {}, body);
export const getOfRun = (id, what, query) => call(runPath(id, `/${what}`), query);
export const postToRun = (id, what, body) => call(runPath(id, `/${what}`), {}, body);

// A browser adds no header to a download, so its address carries a signature made with the token.
async function signed(url, token) {
  const bytes = (text) => new TextEncoder().encode(text);
  const key = await crypto.subtle.importKey("raw", bytes(token), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const mac = new Uint8Array(await crypto.subtle.sign("HMAC", key, bytes(url.pathname + url.search)));
  return `${url}${url.search ? "&" : "?"}signature=${[...mac].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

// Has the browser save something of a run. It throws, with the reason, if the server would refuse.
export async function download(id, what, query) {
  const { name } = await getOfRun(id, what, { ...query, check: true });
  const [url, token] = [address("/api/v1" + runPath(id, `/${what}`), query), localStorage.getItem(TOKEN)];
  h("a", { href: token ? await signed(url, token) : url, download: name }).click();
}

const errors = new Map();

// Signing in opens another tab, so that what has been typed here stays.
function explained({ status, message }) {
  if (status === 401) return [`You are not signed in: ${message}. `, h("a", { href: address("/login"), target: "_blank" }, "Sign in")];
  return status ? message : `Flower cannot be reached: ${message}`;
}

function report(source, error) {
  if (error) errors.set(source, error);
  else errors.delete(source);
  const notice = document.getElementById("trouble");
  const [first] = errors.values();
  if (notice.dataset.message !== first?.message) fill(notice, first && explained(first));
  notice.dataset.message = first?.message;
  notice.hidden = errors.size === 0;
}

// Calls `refresh` until it returns false, more slowly when it is slow. Returns a function that calls it at once.
export function poll(refresh, every = 1000) {
  let timer;
  let latest = 0;
  async function tick() {
    clearTimeout(timer);
    const [mine, began] = [++latest, performance.now()];
    let again = true;
    try {
      if (mine === 1 || !document.hidden) again = (await refresh(() => mine === latest)) !== false;
      report(refresh);
    } catch (error) {
      report(refresh, error);
      again = error.status !== 404;
    }
    if (again && mine === latest) timer = setTimeout(tick, Math.max(every, 5 * (performance.now() - began)));
  }
  tick();
  return tick;
}
