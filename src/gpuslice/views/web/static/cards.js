// A node, and each of its cards.

import { bar, hasUnsizedTenant, keptMib } from "./bar.js";
import { keyed, make } from "./dom.js";
import { atLeast, count, mib, number, percent } from "./format.js";
import { query } from "./query.js";
import { tenantTable } from "./tenants.js";

const MILD_PROBLEMS = ["cordoned", "node cordoned", "lingering"];

/** By room, each row has one card, and the cards of a node need not be together. */
export function cardList(rows) {
  if (query.sort === "name") return rows.map(nodeSection);
  return make("div.node.ranked", rows.map(({ cards, labels }) => rankedCard(cards[0], labels)));
}

function nodeSection({ name, cards, card_count: all, labels }) {
  const shown = cards.length < all ? `${number(cards.length)} of ` : "";
  const section = make(
    "section.node",
    make("h3", make("bdi", name), make("span.quiet", ` ${shown}${count(all, "card")}`)),
    labelList(labels),
    cards.map((row) => cardRow(row, make("h4", `Card\u00a0${row.card.index} `, model(row.card)))),
  );
  return keyed(name, section);
}

function rankedCard(row, labels) {
  const { card, room } = row;
  const heading = make("h3", make("bdi", card.node), `, card\u00a0${card.index} `, model(card));
  const fits = make("p.room", room ? `Room for ${mib(room.memory_mib)}` : "No room");
  return cardRow(row, heading, fits, labelList(labels));
}

const model = (card) => make("bdi.model", card.model);

const labelList = (labels) =>
  labels.length > 0 && make("ul.labels", labels.map((text) => make("li", make("mark", text))));

function cardRow(row, heading, ...underTitle) {
  const { card, problems } = row;
  heading.tabIndex = -1; // a link to the card moves the focus here
  const tags = problems.map((problem) =>
    make(MILD_PROBLEMS.includes(problem) ? "span.tag.warn" : "span.tag.bad", problem),
  );
  if (card.mig) tags.push(make("span.tag", `${card.mig} MIG`));
  const place = [card.numa !== null && `NUMA ${card.numa}`, card.uuid].filter(Boolean);
  const title = make("div.title", heading, tags, make("bdi.uuid.quiet", place.join(" · ")));
  const fault = card.fault !== null && make("p.fault", "Fault: ", make("bdi", card.fault));
  const figures = make("ul.figures", cardFigures(row).map((text) => make("li", text)));
  const summary = make("div", title, underTitle, bar(row), figures, fault);
  const drawn = make("div.card", summary, tenantTable(row));
  drawn.classList.toggle("pointed", card.node === query.node && `${card.index}` === query.card);
  return keyed(`${card.node} ${card.index}`, drawn);
}

function keptFigure({ owner, memory_mib: amount, hold }) {
  const lead = `${amount === null ? "room" : mib(amount)} ${hold ? "held" : "kept"} for `;
  return make("span.kept-for", lead, make("bdi", owner));
}

/** What is not booked, and what a new pod could have of it if that is less. */
function restFigures({ card, room, out_of_service: outOfService }) {
  if (outOfService) {
    const idle = card.bookable_mib - card.booked_mib;
    return [idle > 0 && `${mib(idle)} out of service`];
  }
  if (card.free_mib === null || card.free_mib < 0) return [];
  const free = Math.max(0, card.free_mib - keptMib(card));
  const fits = room?.memory_mib ?? 0;
  const less = fits ? `room for ${mib(fits)}` : "no room for a new pod";
  return [`${mib(free)} free`, room?.profile ? `room for a ${room.profile}` : fits < free && less];
}

function cardFigures(row) {
  const { card, tenants } = row;
  const unsized = hasUnsizedTenant(tenants) && card.booked_mib !== null;
  const booked = unsized ? atLeast(number(card.booked_mib)) : number(card.booked_mib);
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
    ...(unsized ? [] : restFigures(row)),
    ...card.kept.map(keptFigure),
    card.unmanaged_mib > 0 && `${mib(card.unmanaged_mib)} unmanaged`,
    compute.length > 0 && `compute ${compute.join(", ")}`,
  ].filter(Boolean);
}
