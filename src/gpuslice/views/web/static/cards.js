// A node, and each of its cards.

import { bar, hasUnsizedTenant, keptMib } from "./bar.js";
import { make } from "./dom.js";
import { count, mib, number, percent } from "./format.js";
import { tenantTable } from "./tenants.js";

const MILD_PROBLEMS = ["cordoned", "lingering"];

export function nodeSection({ name, cards, card_count: all }) {
  const shown = cards.length < all ? `${number(cards.length)} of ` : "";
  return make(
    "section.node",
    make("h3", make("bdi", name), make("span.quiet", ` ${shown}${count(all, "card")}`)),
    cards.map(cardRow),
  );
}

function cardRow(row) {
  const { card, problems } = row;
  const tags = problems.map((problem) =>
    make(MILD_PROBLEMS.includes(problem) ? "span.tag.warn" : "span.tag.bad", problem),
  );
  if (card.mig) tags.push(make("span.tag", `${card.mig} MIG`));
  const place = [card.numa !== null && `NUMA ${card.numa}`, card.uuid].filter(Boolean);
  const title = make(
    "div.title",
    make("h4", `Card ${card.index} `, make("bdi.model", card.model)),
    tags,
    make("bdi.uuid.quiet", place.join(" · ")),
  );
  const fault = card.fault !== null && make("p.fault", "Fault: ", make("bdi", card.fault));
  const figures = make("ul.figures", cardFigures(row).map((text) => make("li", text)));
  return make("div.card", make("div", title, bar(row), figures, fault), tenantTable(row));
}

function keptFigure({ owner, memory_mib: amount, hold }) {
  const lead = `${amount === null ? "room" : mib(amount)} ${hold ? "held" : "kept"} for `;
  return make("span.kept-for", lead, make("bdi", owner));
}

function cardFigures({ card, tenants }) {
  const unsized = hasUnsizedTenant(tenants) && card.booked_mib !== null;
  const booked = `${unsized ? "≥ " : ""}${number(card.booked_mib)}`;
  const free = card.free_mib >= 0 && mib(Math.max(0, card.free_mib - keptMib(card)));
  const compute = [
    card.booked_compute > 0 && `${percent(card.booked_compute)} booked`,
    card.used_compute !== null && `${percent(card.used_compute)} used`,
  ].filter(Boolean);
  return [
    card.bookable_mib === null
      ? `${mib(card.booked_mib)} booked, size unknown`
      : `${booked} of ${mib(card.bookable_mib)} booked`,
    card.used_mib === null ? "usage unknown" : `${mib(card.used_mib)} used`,
    card.free_mib < 0 && make("strong", `oversold by ${mib(-card.free_mib)}`),
    card.in_doubt && make("strong", "more may be booked"),
    card.free_mib !== null && free && !unsized && `${free} free`,
    ...card.kept.map(keptFigure),
    card.unmanaged_mib > 0 && `${mib(card.unmanaged_mib)} unmanaged`,
    compute.length > 0 && `compute ${compute.join(", ")}`,
  ].filter(Boolean);
}
