// What a person needs to judge a step, as `/details` gives it: the same in its panel and on a card.

import { h, localTime } from "./dom.js";

export const stepLabel = ({ name, description }) =>
  (name || description) && h("div.step-label", null, name && h("b", null, name), description && h("p.muted", null, description));

export const effectDetails = ({ target, sent }) => [["Target", target], ["Sent", sent && localTime(sent)]];
