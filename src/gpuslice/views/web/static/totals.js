// The whole cluster's figures. A search does not change them.

import { keyed, make } from "./dom.js";
import { atLeast, count, duration, mib, number, size } from "./format.js";
import { placeLink } from "./query.js";

const NO_BREAK = "\u00a0";

export function totalTiles(totals) {
  const { bookable, booked, used, longest_wait_seconds: longest } = totals;
  const problems = Object.entries(totals.problems).map(([name, cards]) =>
    `${number(cards)} ${name}`.replaceAll(" ", NO_BREAK),
  );
  return [
    tile("div", "Cards", number(totals.cards), `on ${count(totals.nodes, "node")}`),
    tile(
      "div.booked",
      "Booked",
      figure(booked, totals.in_doubt),
      bookable.known_mib === null ? "bookable unknown" : `of ${figure(bookable)} bookable`,
      totals.out_of_service_mib > 0 && `${size(totals.out_of_service_mib)} out of service`,
      gap("size", bookable),
      gap("booking", booked),
      totals.in_doubt && "part is unknown; see the note",
    ),
    tile("div", "Used", figure(used), "by all processes", gap("usage", used)),
    largestTile(totals),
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

/** In exact MiB, since a rounded size might not fit. */
function largestTile({ largest_share: share, largest_instance: instance }) {
  const where = (room) => [
    "on ",
    placeLink(room),
    room.taints.length > 0 && make("bdi", ` (tainted ${room.taints.join(", ")})`),
  ];
  return tile(
    "div.largest",
    "Largest share that fits",
    share ? mib(share.memory_mib) : "none",
    share && [...where(share), computeLeft(share)],
    instance && [`MIG ${instance.profile}: ${mib(instance.memory_mib)} `, ...where(instance)],
  );
}

function computeLeft({ compute }) {
  if (compute === 0) return ", for a pod that books no compute";
  return compute < 100 && `, with up to ${compute}% compute`;
}

function tile(tag, title, value, ...details) {
  const lines = details.filter(Boolean).map((detail) => make("dd", detail));
  return keyed(title, make(tag, make("dt", title), make("dd.figure", value), lines));
}

function figure({ known_mib: known, unknown_cards: unknown }, inDoubt = false) {
  return (unknown || inDoubt) && known !== null ? atLeast(size(known)) : size(known);
}

function gap(what, sum) {
  return sum.unknown_cards > 0 && `${what} of ${count(sum.unknown_cards, "card")} unknown`;
}
