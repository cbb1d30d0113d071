// Controls that save something of a run as a file. The browser streams it to disk.

import { download, may } from "./api.js";
import { h } from "./dom.js";
import { showDialog } from "./forms.js";

export const save = (run, what, query) =>
  download(run, what, query).catch((error) => showDialog("Nothing was downloaded", h("p.act.problem", { role: "alert" }, error.message)));

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  const text = power ? `${(bytes / 1000 ** power).toFixed(1)} ${["kB", "MB", "GB", "TB"][power - 1]}` : `${bytes} B`;
  return h("span", { title: `${bytes.toLocaleString("en")} bytes` }, text);
}

// A file's name, which downloads it if it is in the store and the user's role allows.
export function fileName(run, { name, kind, digest, operation, place }) {
  const text = kind === "folder" ? `${name}/` : name;
  if (place || !may("file")) return h("span", { title: digest }, text);
  return h("button.link", { title: digest, "aria-label": `Download ${text}`, onclick: () => save(run, "file", { name, digest, operation }) }, text);
}
