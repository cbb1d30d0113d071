// The tab that lists a run's files, folders and artifacts.

import { getOfRun, may, role } from "./api.js";
import { h } from "./dom.js";
import { fileName, size } from "./downloads.js";
import { stepLink } from "./run_tabs.js";
import { table } from "./table.js";

const USES = { input: "input", made: "made", output: "output", read: "read" };

export function filesPanel(page) {
  const list = table({
    name: "files",
    noun: "file",
    nothing: "This run has no files.",
    search: "Find a file",
    limit: 25,
    every: 5000,
    sort: "name",
    filters: [{ field: "use", options: [["", "all"], ["output", "outputs"], ["made", "made on the way"], ["input", "inputs"]] }],
    columns: [
      { title: "Name", sort: "name", kind: "id", cell: (file) => [fileName(page.id, file), file.place && h("small.muted.place", null, file.place)] },
      { title: "Size", sort: "-size", kind: "number", cell: (file) => file.size != null && size(file.size) },
      { title: "Use", wide: true, kind: "muted", cell: (file) => (file.kind === "artifact" ? `artifact, ${file.use}` : USES[file.use]) },
      { title: "Step", sort: "operation", wide: true, cell: (file) => file.operation && stepLink(file.operation) },
    ],
    keyOf: (file) => JSON.stringify([file.operation, file.name, file.digest, file.use, file.place]),
    live: () => page.live && page.tab === "files",
    async load({ from, ...query }) {
      const { files, ...rest } = await getOfRun(page.id, "files", { ...query, start: from });
      return { rows: files, ...rest };
    },
  });
  page.on("tab", (tab) => tab === "files" && list.refresh());
  const note = may("file")
    ? "Choose a name to download it. A file that shows a path lies outside the store, and Flower does not read it."
    : `Your role, ${role}, cannot download files.`;
  return h("div", null, list.element, h("p.muted.note", null, note));
}
