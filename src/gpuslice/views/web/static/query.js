// What the reader asks to see. It lives in the URL, so that it can be reloaded, passed on and
// gone back to.

import { make } from "./dom.js";

const DEFAULTS = {
  q: "",
  show: "all",
  sort: "room",
  node: "",
  card: "", // the index of the one to point out on that node
  why: [], // the pods whose remedies are open
  page: 1,
  waiting: 1,
  teams: 1,
};
const MOST_PAGES = 1e6;
const MOST_LETTERS = 500;
export const MOST_OPENED = 10;

export const query = read(location.search);

export function read(search) {
  const given = new URLSearchParams(search);
  const text = (name) => (given.get(name) ?? "").slice(0, MOST_LETTERS);
  const page = (name) => Math.min(MOST_PAGES, Math.max(1, parseInt(given.get(name), 10) || 1));
  const choice = (name) => {
    const choices = [...document.getElementById(name).options].map((option) => option.value);
    return choices.includes(given.get(name)) ? given.get(name) : DEFAULTS[name];
  };
  return {
    q: text("q"),
    show: choice("show"),
    sort: choice("sort"),
    node: text("node"),
    card: text("card"),
    why: given.getAll("why").slice(-MOST_OPENED),
    page: page("page"),
    waiting: page("waiting"),
    teams: page("teams"),
  };
}

export function queryString(changes = {}) {
  const unusual = Object.entries({ ...query, ...changes })
    .filter(([name, value]) => value !== DEFAULTS[name])
    .flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return unusual.length ? `?${new URLSearchParams(unusual)}` : "";
}

const address = (changes) => location.pathname + queryString(changes);

/** Changes the query, and the current entry of the history with it. */
export function amend(changes) {
  Object.assign(query, changes);
  if (queryString() !== location.search) history.replaceState(history.state, "", address());
}

/** Changes the query in a new entry of the history. */
export function advance(changes) {
  if (queryString(changes) === queryString()) return;
  notePlace();
  Object.assign(query, changes);
  history.pushState({ scrolled: scrollY }, "", address());
}

/** The browser would restore the place before the answer has come, when the page is too short. */
export function notePlace() {
  history.replaceState({ scrolled: scrollY, link: document.activeElement.href }, "");
}

export function returnTo({ scrolled, link }) {
  [...document.links].find((each) => each.href === link)?.focus({ preventScroll: true });
  scrollTo(0, scrolled);
}

export function link(changes, ...children) {
  const made = make("a", ...children);
  made.href = address(changes);
  return made;
}

/** A link to a card, or to a node if `card` is null. */
export function placeLink({ node, card }) {
  const changes = { node, card: String(card ?? ""), page: 1 };
  return link(changes, make("bdi", node), card !== null && `, card\u00a0${card}`);
}
