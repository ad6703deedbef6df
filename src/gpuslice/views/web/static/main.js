// Asks for the view, shows it, and asks again.

import { cardList } from "./cards.js";
import { fill, make, withCode } from "./dom.js";
import { count, moment, number, unbroken } from "./format.js";
import { MOST_OPENED, advance, amend, link, notePlace } from "./query.js";
import { query, queryString, read, returnTo } from "./query.js";
import { teamTable } from "./teams.js";
import { totalTiles } from "./totals.js";
import { reasonRow } from "./waiting.js";

const REFRESH_MS = 2500;
const PENDING_MS = 500;
const TYPING_MS = 150;
const PATIENCE_MS = 15000;
const ANY_NODE = { node: "", card: "", page: 1 };

const byId = (id) => document.getElementById(id);
const [search, show, sort, banner] = ["search", "show", "sort", "staleness"].map(byId);
const pagers = document.querySelectorAll("nav[data-turns]");

let timer;
let asking; // the AbortController of the one request whose answer is wanted
let answeredAt;
let shown; // the last answer
let onceShown; // what to do when the answer to a new query is on the screen
let isTyping = false; // the current entry of the history is a search that is not finished

function refreshIn(milliseconds) {
  asking?.abort();
  asking = undefined;
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  amend({});
  // A hidden tab makes the server do no work.
  if (document.hidden && answeredAt) return;
  const mine = new AbortController();
  asking = mine;
  const deadline = setTimeout(() => mine.abort(), PATIENCE_MS);
  const view = await fetchView(mine.signal);
  clearTimeout(deadline);
  if (asking !== mine) return;
  const cases = view?.waiting.rows.flatMap((row) => row.cases) ?? [];
  refreshIn(cases.some((each) => each.advice?.progress === "pending") ? PENDING_MS : REFRESH_MS);
  if (view) {
    [answeredAt, shown] = [new Date(), view];
    amend({ page: view.nodes.number, waiting: view.waiting.number, teams: view.teams.number });
    showStaleness(view.staleness);
    keepingFocus(() => render(view));
    onceShown?.();
    onceShown = undefined;
  } else {
    const since = answeredAt ? `has not answered since ${moment(answeredAt)}` : "does not answer";
    showStaleness(`gpuslice dashboard ${since}. Check that it still runs.`);
  }
}

async function fetchView(signal) {
  try {
    const reply = await fetch(`view${queryString()}`, { signal });
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

function showStaleness(cause) {
  // A screen reader is told of the change, and not of every second that the cause counts.
  if (Boolean(cause) !== banner.hasChildNodes()) {
    fill(byId("announcer"), cause ? `Out of date: ${cause}` : "The figures are current again.");
  }
  fill(banner, cause && make("p", make("strong", "Out of date: "), cause));
  document.documentElement.style.scrollPaddingTop = `${banner.offsetHeight}px`;
}

/** If what had the focus is gone, the keyboard goes on from the nearest heading. */
function keepingFocus(change) {
  const focused = document.activeElement;
  const heading = focused.closest("main > section")?.querySelector("h2");
  change();
  const isDrawn = (element) => element?.getClientRects().length > 0;
  const heir = [focused, heading, byId("cards-title")].find(isDrawn);
  if (heir !== document.activeElement) heir?.focus({ preventScroll: true });
}

function render({ source, at, notes, totals, nodes, waiting, teams, queue_by_team }) {
  document.title = `gpuslice: ${source}`;
  document.querySelector("main").hidden = false;
  fill(byId("source"), make("bdi", source), at && `, as of ${moment(new Date(at))}`);
  fill(byId("totals"), totalTiles(totals));
  fill(byId("notes"), notes.map((note) => make("li", withCode(unbroken(note)))));

  const searching = query.q.trim() !== "";
  byId("teams-section").hidden = totals.teams === 0;
  fill(byId("teams-count"), searching && matching(teams, number(totals.teams)));
  fill(byId("teams"), teams.rows.length > 0 && teamTable(teams.rows));

  byId("by-team").hidden = !queue_by_team;
  byId("waiting-section").hidden = totals.waiting === 0;
  fill(byId("waiting-count"), searching && matching(waiting, number(totals.waiting)));
  fill(byId("waiting"), waiting.rows.map(reasonRow));

  const narrowed = searching || query.show !== "all" || query.node;
  fill(byId("cards-count"), narrowed && matching(nodes, count(totals.cards, "card")));
  fill(byId("other-nodes"), query.node && link(ANY_NODE, "Show the other nodes"));
  fill(byId("nodes"), nodes.rows.length ? cardList(nodes.rows) : make("p.empty", nothing(totals)));
  const pages = { page: nodes, waiting, teams };
  for (const pager of pagers) showPager(pager, pages[pager.dataset.turns]);
}

const matching = (page, all) => `showing ${number(page.matches)} of ${all}`;

function nothing(totals) {
  if (query.node) return ["No node named ", make("bdi", query.node), " has cards."];
  return totals.cards ? "No card matches." : "No node has a record of any card.";
}

function showPager(pager, page) {
  pager.hidden = page.pages === 1;
  fill(pager.querySelector("span"), `Page ${number(page.number)} of ${number(page.pages)}`);
  // Not `disabled`, which would drop the keyboard's focus.
  const [previous, next] = pager.querySelectorAll("button");
  previous.setAttribute("aria-disabled", page.number === 1);
  next.setAttribute("aria-disabled", page.number === page.pages);
}

function go(changes, then) {
  advance(changes);
  [isTyping, onceShown] = [false, then];
  refreshIn(0);
}

/** Follows the address: at the start, and after Back or Forward. */
function arrive() {
  Object.assign(query, read(location.search));
  [search.value, show.value, sort.value] = [query.q, query.show, query.sort];
  const place = history.state;
  go({}, place ? () => returnTo(place) : query.node ? pointAtCards : undefined);
}

function pointAtCards() {
  const card = document.querySelector(".pointed");
  (card ?? byId("cards-title")).scrollIntoView({ block: card ? "center" : "start" });
  (card?.querySelector("[tabindex]") ?? byId("cards-title")).focus({ preventScroll: true });
}

function turnPage(pager, button) {
  if (!button || button.getAttribute("aria-disabled") === "true") return;
  const name = pager.dataset.turns;
  const why = name === "waiting" ? [] : query.why;
  go({ [name]: query[name] + Number(button.dataset.step), why });
  if (pager.id === "last-pager") byId("cards-title").focus();
}

function toggleRemedies(owner) {
  const others = query.why.filter((each) => each !== owner);
  amend({ why: query.why.includes(owner) ? others : [...others, owner].slice(-MOST_OPENED) });
  keepingFocus(() => render(shown));
  refreshIn(0);
}

/** One search makes one entry in the history, however many keys it takes. */
function type() {
  const changes = { ...ANY_NODE, q: search.value, waiting: 1, teams: 1 };
  if (isTyping) Object.assign(query, changes);
  else advance(changes);
  [isTyping, onceShown] = [true, undefined];
  refreshIn(TYPING_MS);
}

function endSearch() {
  amend({});
  isTyping = false;
}

search.addEventListener("input", type);
search.addEventListener("change", endSearch);
search.addEventListener("beforeinput", (event) => {
  const selected = search.selectionEnd - search.selectionStart;
  if (selected > 0 && selected === search.value.length && !event.isComposing) endSearch();
});
show.addEventListener("change", () => go({ ...ANY_NODE, show: show.value }));
sort.addEventListener("change", () => go({ sort: sort.value, page: 1 }));
for (const pager of pagers) {
  pager.addEventListener("click", (event) => turnPage(pager, event.target.closest("button")));
}
document.querySelector("main").addEventListener("click", (event) => {
  const clicked = event.target.closest("a, [data-why]");
  const wantsNewTab = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (clicked?.dataset.why) toggleRemedies(clicked.dataset.why);
  else if (clicked && !wantsNewTab) {
    event.preventDefault();
    go(read(clicked.search), pointAtCards);
  }
});
document.addEventListener("visibilitychange", () => refreshIn(0));
addEventListener("scrollend", () => onceShown || notePlace());
addEventListener("popstate", arrive);
history.scrollRestoration = "manual";
arrive();
