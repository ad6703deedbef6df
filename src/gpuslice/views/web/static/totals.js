// The whole cluster's figures. A search does not change them.

import { make } from "./dom.js";
import { count, duration, number, size } from "./format.js";

const NO_BREAK = "\u00a0";

export function totalTiles(totals) {
  const { bookable, booked, used, longest_wait_seconds: longest } = totals;
  const problems = Object.entries(totals.problems).map(([name, cards]) =>
    `${number(cards)} ${name}`.replaceAll(" ", NO_BREAK),
  );
  return [
    tile("div", "Cards", number(totals.cards), `on ${count(totals.nodes, "node")}`),
    tile(
      "div",
      "Booked",
      figure(booked, totals.in_doubt),
      bookable.known_mib === null ? "bookable unknown" : `of ${figure(bookable)} bookable`,
      gap("size", bookable),
      gap("booking", booked),
      totals.in_doubt && "part is unknown; see the note",
    ),
    tile("div", "Used", figure(used), "by all processes", gap("usage", used)),
    tile(
      "div",
      "Waiting",
      number(totals.waiting),
      longest !== null && `for up to ${duration(longest)}`,
    ),
    tile(
      totals.troubled_cards ? "div.troubled" : "div",
      "Cards with problems",
      number(totals.troubled_cards),
      problems.join(", "),
    ),
  ];
}

function tile(tag, title, value, ...details) {
  const lines = details.filter(Boolean).map((detail) => make("dd", detail));
  return make(tag, make("dt", title), make("dd.figure", value), lines);
}

function figure({ known_mib: known, unknown_cards: unknown }, inDoubt = false) {
  return (unknown || inDoubt) && known !== null ? `≥ ${size(known)}` : size(known);
}

function gap(what, sum) {
  return sum.unknown_cards > 0 && `${what} of ${count(sum.unknown_cards, "card")} unknown`;
}
