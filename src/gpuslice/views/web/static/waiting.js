// Pods that wait for the same reason share a row.

import { make } from "./dom.js";
import { duration, number } from "./format.js";

export function reasonRow({ reason, count, first }) {
  const more = count - first.length;
  const pods = make(
    "ul.pods",
    first.map(pod),
    more > 0 && make("li.quiet", `and ${number(more)} more`),
  );
  return make("li", pods, make("p.reason", reason));
}

function pod({ owner, seconds, position, priority }) {
  const place = position !== null && make("span.place", `#${number(position)} `);
  const facts = [
    priority !== null && `priority ${number(priority)}`,
    seconds !== null && `for ${duration(seconds)}`,
  ].filter(Boolean);
  return make("li", place, make("bdi", owner), " ", make("span.quiet", facts.join(", ")));
}
