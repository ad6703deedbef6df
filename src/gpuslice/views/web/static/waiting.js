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

function pod({ owner, seconds }) {
  const waited = seconds !== null && make("span.quiet", ` for ${duration(seconds)}`);
  return make("li", make("bdi", owner), waited);
}
