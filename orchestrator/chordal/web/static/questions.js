// A question that waits for a person: its card, its row, and answering many at once.

import { entry, fateOf, nameCell, runCell, timeOf, valuesCell } from "./answers.js";
import { may, postToRun } from "./api.js";
import { facts, h, values } from "./dom.js";
import { actionForm, noForm, portField, portTexts } from "./forms.js";
import { stepLabel } from "./step_details.js";

const portFields = (question) => question.outputs.map((port) => portField(port));
const asksFor = (question) => JSON.stringify(question.outputs.map(({ name, type }) => [name, type]));
const approversOf = ({ approvers, barred }) => (approvers.join(", ") || "anybody") + (barred.length > 0 ? `, but not ${barred.join(" or ")}` : "");

function whoMayAnswer({ approvers, barred }) {
  const submitters = barred.length > 0 ? ` Whoever submitted the run (${barred.join(", ")}) may not answer it.` : "";
  return `This waits for ${approvers.join(" or ") || "somebody else"}.${submitters}`;
}

const terms = (question) => facts([
  ["Asked", timeOf(question.since)],
  ["Who may answer", approversOf(question)],
  ...question.escalations.map(({ at, approvers }) => ["Escalates", timeOf(at) + (approvers.length > 0 ? `, to ${approvers.join(", ")}` : "")]),
  ["Deadline", timeOf(question.deadline)],
]);

function draw(question) {
  const { run, operation, shown } = question;
  const bodyOf = (data) => ({ operation, shown, ...portTexts(data) });
  const form = may("decide") && !question.may_answer
    ? noForm(whoMayAnswer(question))
    : actionForm(run, "decide", "Decide", bodyOf, portFields(question));
  const inputs = values(question.texts) || h("p.muted", null, "This node has no inputs to show.");
  return { element: entry(question, "waiting", [stepLabel(question), inputs, h("div.terms", null, terms(question))], form) };
}

const DECIDE = {
  label: "Answer",
  action: "decide",
  refusal(question, all) {
    if (!question.may_answer) return whoMayAnswer(question);
    return asksFor(question) !== asksFor(all.find((each) => each.may_answer)) && "it asks for other values than the first one does";
  },
  fields: ([first]) => portFields(first),
  asks: [],
  follows: () => "Each question gets this same answer, in your name, and its run goes on with it. An answer cannot be taken back.",
  async run(question, data) {
    const [{ run, operation, shown }, given] = [question, portTexts(data)];
    await postToRun(run, "decide", { operation, shown, ...given }).catch(async (error) => {
      const fate = error.status === 409 && await fateOf(question).catch(() => null);
      throw fate ? Object.assign(error, { message: `this no longer waits: ${fate}` }) : error;
    });
    const said = Object.entries({ ...given.texts, ...given.json_texts }).map((pair) => pair.join(" = ")).join(", ");
    return `Answered${said && `: ${said}`}.`;
  },
};

export const QUESTIONS = {
  path: "/inbox",
  name: "questions",
  noun: "question",
  search: "Find by run, name, input or approver",
  filters: may("decide") ? [{ field: "mine", label: "that I may answer" }] : [],
  orders: [["deadline", "Nearest deadline first"]],
  keyOf: (question) => JSON.stringify([question.run, question.operation, question.shown, question.may_answer]),
  fateOf,
  draw,
  columns: [
    { title: "Question", kind: "id", sort: "operation", cell: (question) => nameCell(question, question.name) },
    { title: "Run", sort: "run", wide: true, cell: runCell },
    { title: "Inputs", cell: (question, fate) => valuesCell(question.texts, fate) },
    { title: "Who may answer", wide: true, cell: (question) => h("span.brief", null, approversOf(question)) },
    { title: "Asked", kind: "muted", sort: "since", wide: true, cell: (question) => timeOf(question.since) },
    { title: "Deadline", kind: "muted", sort: "deadline", wide: true, cell: (question) => timeOf(question.deadline) },
  ],
  describe: (question) => [stepLabel(question), values(question.texts)],
  actions: [DECIDE],
};
