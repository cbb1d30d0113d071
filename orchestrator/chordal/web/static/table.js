// The table that every list uses: search, filters, sorting, paging, ticked rows and actions on them.
//
// A refresh updates each row where it stands. Rows come, go or change places only while nobody is working with
// them. Otherwise a row that has left the list is dimmed, and a button offers the list as it is now.

import { may, poll } from "./api.js";
import { bulkDialog } from "./bulk.js";
import { empty, fill, h, number, paint, plural } from "./dom.js";
import { listControls } from "./list_controls.js";

const keyName = (sort) => sort.replace(/^-/, "");
const heightOf = (element) => element.getBoundingClientRect().height;

// `options` has those of `listControls`, and:
//   columns   [{ title, cell(row, fate), sort, wide, kind }]. `sort` is what a first click asks for, with "-" for
//             descending. A `wide` one is left out on a phone. `kind` is "id", "number" or "muted".
//   load      ({ search, sort, from, limit, ...filters }) gives { rows, next, total }.
//   keyOf     gives a row's identity, and `labelOf` its name for people.
//   recheck   (rows, answerOf) gives, for each row that has left the page, the row as it is now or its fate as text.
//   describe  gives what the dialog of an action shows of a row, besides its label.
//   actions   as `bulkDialog` takes them. Each gets a row as it was when it was ticked. One that takes
//             the rows all at once has `open(rows)` in place of the rest. `offered()` may hide one for a time.
export function table(options) {
  const { columns, load, keyOf, labelOf = keyOf, noun, nothing, limit = 50, live = () => true, every = 2000 } = options;
  const actions = (options.actions ?? []).filter(({ action }) => !action || may(action));
  const controls = listControls(options);
  const [shown, ticked, answers, drafts] = [new Map(), new Map(), new Map(), new Map()];
  let [isFresh, isStopped, narrowedBy, lastTicked, lastDialog] = [true, false, "", null, null];

  const tickAll = h("input", { type: "checkbox", "aria-label": `Select every ${noun} on this page`, onchange: () => tick([...shown.keys()], tickAll.checked) });
  const heads = columns.map((column) => heading(column, controls));
  const [body, none] = [h("tbody"), h("div")];
  const grid = h("table.rows", null, h("thead", null, h("tr", null, actions.length > 0 && h("th.select", null, tickAll), heads)), body);
  const area = h("div", null, grid, none, controls.footer);
  const counted = h("span.muted", { "aria-live": "polite" });
  const buttons = actions.map((action) => h("button.action", { onclick: () => act(action) }, `${action.label}…`));
  const untick = h("button.link", { onclick: () => tick([...ticked.keys()], false) }, "Clear");
  const report = h("button.link", { onclick: () => lastDialog.open() });
  const catchUp = h("button.link", { onclick: () => ((isFresh = true), answers.clear(), refresh()) });
  const news = h("span.news", null, report, catchUp);
  const bar = actions.length > 0 && h("div.bulk", null, h("span.tools", null, buttons), h("span.ticked", null, counted, untick), news);
  if (!bar) controls.footer.firstChild.after(news);

  function tick(keys, isTicked) {
    for (const key of keys) {
      if (!isTicked) ticked.delete(key);
      else if (!shown.get(key).fate && !ticked.has(key)) ticked.set(key, shown.get(key).row);
    }
    showTicks();
  }

  // With Shift, it reaches back to the row that was ticked last.
  function onTick(key, { shiftKey, target }) {
    const keys = [...shown.keys()];
    const ends = [shiftKey && shown.has(lastTicked) ? lastTicked : key, key].map((each) => keys.indexOf(each));
    lastTicked = key;
    tick(keys.slice(Math.min(...ends), Math.max(...ends) + 1), target.checked);
  }

  function showTicks() {
    for (const [key, { box, fate }] of shown) [box.checked, box.disabled] = [ticked.has(key), Boolean(fate) && !ticked.has(key)];
    const open = [...shown].filter(([, { fate }]) => !fate).map(([key]) => ticked.has(key));
    tickAll.checked = open.length > 0 && open.every(Boolean);
    tickAll.indeterminate = !tickAll.checked && open.some(Boolean);
    const elsewhere = [...ticked.keys()].filter((key) => !shown.has(key)).length;
    paint(counted, [ticked.size, elsewhere], () => `${number(ticked.size)} selected${elsewhere ? `, ${number(elsewhere)} of them on other pages` : ""}`);
    untick.hidden = ticked.size === 0;
    buttons.forEach((button, index) => Object.assign(button, { disabled: ticked.size === 0, hidden: actions[index].offered?.() === false }));
  }

  function act(action) {
    const rows = [...ticked.values()];
    if (action.open) return action.open(rows);
    // The button that opened it has no rows left to act on, so the keyboard goes on from the answers.
    const onClosed = () => report.focus({ preventScroll: true });
    const dialog = bulkDialog(action, rows, { noun, labelOf, keyOf, describe: options.describe, onClosed }, (row, answer, summary) => {
      answers.set(keyOf(row), answer);
      ticked.delete(keyOf(row));
      if (shown.has(keyOf(row))) showAnswer(shown.get(keyOf(row)));
      lastDialog = dialog;
      fill(report, `${action.label}: ${summary}`);
      showTicks();
    });
    dialog.restore(drafts.get(action)?.unsent());
    drafts.set(action, dialog);
    dialog.open();
  }

  function showAnswer({ row, note }) {
    const answer = answers.get(keyOf(row));
    paint(note, answer, () => answer && h(`small.answer.${answer.state}`, null, answer.text));
  }

  function newEntry(row) {
    const box = h("input", { type: "checkbox", "aria-label": `Select ${labelOf(row)}`, onclick: (event) => onTick(keyOf(row), event) });
    const [holders, note] = [columns.map(() => h("div")), h("div")];
    const cells = columns.map((column, index) => h(`td${classesOf(column)}`, null, holders[index], index === 0 && note));
    const element = h("tr", null, actions.length > 0 && h("td.select", null, h("label", null, box)), cells);
    return { row, box, holders, note, element, drawn: [] };
  }

  // A cell that looks the same is left alone, unless a button in it must learn of the row's new state.
  function draw(entry, row, fate, keepsSize) {
    const hasChanged = JSON.stringify(row) !== JSON.stringify(entry.row);
    Object.assign(entry, { row, fate });
    entry.element.classList.toggle("gone", Boolean(fate));
    entry.holders.forEach((holder, index) => {
      const made = h("div", null, columns[index].cell(row, fate));
      const markup = made.innerHTML;
      if (!keepsSize) holder.style.height = "";
      if (markup === entry.drawn[index] && !(hasChanged && made.querySelector("button"))) return;
      if (keepsSize) holder.style.height ||= `${index === 0 ? heightOf(holder) : Math.max(...entry.holders.map(heightOf))}px`;
      const hadFocus = holder.contains(document.activeElement);
      fill(holder, [...made.childNodes]);
      if (hadFocus) holder.querySelector("a, button")?.focus();
      entry.drawn[index] = markup;
    });
    showAnswer(entry);
  }

  // A finger gives no warning of a tap, so on a touch screen rows never move by themselves.
  const isInUse = () => shown.size > 0 && (
    ticked.size > 0 || [...shown.keys()].some((key) => answers.has(key)) || area.matches(":hover") ||
    body.contains(document.activeElement) || matchMedia("(hover: none) and (pointer: coarse)").matches);

  function replaceRows(page) {
    const before = new Map(shown);
    shown.clear();
    for (const row of page.rows) {
      shown.set(keyOf(row), before.get(keyOf(row)) ?? newEntry(row));
      draw(shown.get(keyOf(row)), row, null, false);
    }
    const elements = [...shown.values()].map(({ element }) => element);
    if (elements.length !== body.children.length || elements.some((each, index) => each !== body.children[index])) fill(body, elements);
    grid.classList.remove("pinned");
    for (const head of heads) head.style.width = "";
    grid.hidden = shown.size === 0;
    paint(none, [shown.size === 0, narrowedBy], ([isEmpty]) => isEmpty && empty(narrowedBy ? `No ${noun} matches.` : nothing ?? "None."));
    controls.showPage(page, shown.size);
    paint(catchUp, false, () => null);
  }

  function updateRows(page, fates) {
    if (!grid.classList.contains("pinned")) {
      const shares = heads.map((head) => head.getBoundingClientRect().width / grid.getBoundingClientRect().width);
      heads.forEach((head, index) => (head.style.width = `${100 * shares[index]}%`));
      grid.classList.add("pinned");
    }
    const listed = new Map(page.rows.map((row) => [keyOf(row), row]));
    for (const [key, entry] of shown) {
      const now = listed.get(key) ?? fates.get(key) ?? entry.fate ?? true;
      if (typeof now === "object") draw(entry, now, null, true);
      else draw(entry, entry.row, now, true);
    }
    const added = [...listed.keys()].filter((key) => !shown.has(key)).length;
    const differs = JSON.stringify([...listed.keys()]) !== JSON.stringify([...shown.keys()]);
    paint(catchUp, differs && added, () => differs && (added > 0 ? `Show ${plural(added, `new ${noun}`)}` : "Update the list"));
  }

  async function fatesOfMissing(page) {
    const listed = new Set(page.rows.map(keyOf));
    const rows = [...shown].filter(([key, { fate }]) => !listed.has(key) && typeof fate !== "string").map(([, { row }]) => row);
    const fates = rows.length > 0 && options.recheck ? await options.recheck(rows, (row) => answers.get(keyOf(row))) : [];
    return new Map(fates.map((fate, index) => [keyOf(rows[index]), fate]));
  }

  function onQuery() {
    // Rows that a new search hides must not be acted on unseen.
    if (narrowedBy !== controls.narrowedBy()) ticked.clear();
    [isFresh, narrowedBy] = [true, controls.narrowedBy()];
    const { sort } = controls.query();
    columns.forEach((column, index) => {
      const isSorted = column.sort && keyName(column.sort) === keyName(sort);
      heads[index].ariaSort = isSorted ? (sort.startsWith("-") ? "descending" : "ascending") : null;
    });
    area.ariaBusy = "true";
    refresh?.();
  }

  let refresh;
  const unwatch = controls.watch(onQuery);
  grid.hidden = true;
  showTicks();
  refresh = poll(async (current) => {
    if (isStopped) return false;
    const again = live();
    const page = await load({ ...controls.query(), limit });
    const fates = !isFresh && isInUse() ? await fatesOfMissing(page) : new Map();
    if (!current()) return;
    if (isFresh || !isInUse()) replaceRows(page);
    else updateRows(page, fates);
    [isFresh, area.ariaBusy] = [false, null];
    showTicks();
    return again;
  }, every);
  document.addEventListener("acted", refresh);

  function stop() {
    isStopped = true;
    unwatch();
    document.removeEventListener("acted", refresh);
  }

  return { element: h("div.list", null, controls.element, h("div.panel", null, bar, area)), refresh, set: controls.set, stop };
}

const classesOf = ({ kind, wide }) => (kind ? `.${kind}` : "") + (wide ? ".wide" : "");

function heading(column, controls) {
  function onclick() {
    const { sort } = controls.query();
    const flipped = sort.startsWith("-") ? keyName(sort) : `-${sort}`;
    controls.set({ sort: keyName(sort) === keyName(column.sort) ? flipped : column.sort });
  }
  return h(`th${classesOf(column)}`, { scope: "col" }, column.sort ? h("button.link.plain", { onclick }, column.title) : column.title);
}

const collator = new Intl.Collator(undefined, { numeric: true });
const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));

// Makes a `load` for a list that is fetched whole. A row with no value to sort by comes last either way.
export const locally = (fetchRows, { text, sorts = {}, filters = {} }) => async ({ search, sort, from, limit, ...chosen }) => {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = (await fetchRows()).filter((row) => words.every((each) => text(row).toLowerCase().includes(each)) &&
    Object.entries(filters).every(([field, test]) => !chosen[field] || test(row, chosen[field])));
  const [keyOf, sign] = [Object.hasOwn(sorts, keyName(sort)) && sorts[keyName(sort)], sort.startsWith("-") ? -1 : 1];
  if (keyOf) rows.sort((a, b) => (keyOf(a) == null || keyOf(b) == null ? (keyOf(a) == null) - (keyOf(b) == null) : sign * compare(keyOf(a), keyOf(b))));
  const start = Math.max(Number(from) || 0, 0);
  return { rows: rows.slice(start, start + limit), next: start + limit < rows.length ? start + limit : null, total: rows.length };
};
