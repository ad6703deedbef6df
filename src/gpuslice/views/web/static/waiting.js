// Pods that wait for the same reason share a row, with the remedies of the first.

import { keyed, make, withCode } from "./dom.js";
import { count, duration, number, unbroken } from "./format.js";
import { placeLink, query } from "./query.js";

const FAILED = "gpuslice failed to work this out; its terminal says where.";
const NOT_FOR_ROOM = "Room is not what it waits for. The reason above says what is.";
const EARLIER = "This is from earlier figures, and is being worked out again.";

export function reasonRow({ reason, places, count: all, first, cases }) {
  const more = all - first.length;
  const pods = make(
    "ul.pods",
    first.map(pod),
    more > 0 && make("li.quiet", `and ${number(more)} more`),
  );
  const said = make("p.reason", unbroken(reason));
  const why = make("div", said, links("p", places), cases.map(remedies));
  return keyed((cases[0] ?? first[0]).owner, make("li", pods, why));
}

function pod({ owner, seconds, position, priority }) {
  const place = position !== null && make("span.place", `#${number(position)} `);
  const facts = [
    priority !== null && `priority ${number(priority)}`,
    seconds !== null && `for ${duration(seconds)}`,
  ].filter(Boolean);
  const item = make("li", place, make("bdi", owner), " ", make("span.quiet", facts.join(", ")));
  return keyed(owner, item);
}

function links(tag, places) {
  const each = places.map((place) => keyed(`${place.node} ${place.card}`, placeLink(place)));
  return each.length > 0 && make(`${tag}.places`, "See", each.flatMap((link) => [" ", link]));
}

function remedies({ owner, is_member: isMember, advice }) {
  const isOpen = query.why.includes(owner);
  const button = make("button", "What would make ", make("bdi", owner), " fit?");
  button.dataset.why = owner;
  button.setAttribute("aria-expanded", isOpen);
  const opened = isOpen && make("div.advice", told(advice, isMember));
  return keyed(owner, make("div.case", button, opened));
}

function told(advice, isMember) {
  if (!advice || advice.progress === "pending") return make("p.quiet", "Working it out…");
  if (advice.progress === "failed") return make("p", FAILED);
  const { obstacles, remedies: found, fits_when_idle: fitsWhenIdle } = advice;
  const unfit = isMember
    ? "its gang does not fit even when all nodes are idle"
    : "it fits no node even when that is idle";
  const inTheWay = obstacles.map((each) => `${count(each.count, each.of)} ${each.reason}`);
  const none = fitsWhenIdle === null ? NOT_FOR_ROOM : "No change was found that makes it fit.";
  return [
    found.length > 1 && make("p.lead", "Any one of these is enough."),
    found.length ? make("ul.remedies", found.map(remedy)) : make("p.none", none),
    fitsWhenIdle === false && make("p.never", `Waiting will not help: as it is, ${unfit}.`),
    inTheWay.length > 0 && make("p.obstacles.quiet", `In its way: ${inTheWay.join(", ")}.`),
    advice.progress === "earlier" && make("p.earlier.quiet", EARLIER),
  ];
}

function remedy({ text, places }) {
  const item = make("li", make("span.remedy", withCode(text)), " ", links("span", places));
  return keyed(text.replace(/\d+/g, ""), item); // with other amounts, it is still that remedy
}
