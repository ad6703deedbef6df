// Asks for the view, shows it, and asks again.

import { nodeSection } from "./cards.js";
import { fill, make } from "./dom.js";
import { count, moment, number } from "./format.js";
import { keepInUrl, queryString, readQuery } from "./query.js";
import { teamTable } from "./teams.js";
import { totalTiles } from "./totals.js";
import { reasonRow } from "./waiting.js";

const REFRESH_MS = 2500;
const TYPING_MS = 150;
const PATIENCE_MS = 15000;

const byId = (id) => document.getElementById(id);
const search = byId("search");
const show = byId("show");
const pagers = document.querySelectorAll("nav[data-turns]");

const query = readQuery([...show.options].map((option) => option.value));
let timer;
let asking; // the AbortController of the one request whose answer is wanted
let answeredAt;

function refreshIn(milliseconds) {
  asking?.abort();
  asking = undefined;
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  keepInUrl(query);
  // A hidden tab makes the server do no work.
  if (document.hidden && answeredAt) return;
  const mine = new AbortController();
  asking = mine;
  const deadline = setTimeout(() => mine.abort(), PATIENCE_MS);
  const view = await fetchView(mine.signal);
  clearTimeout(deadline);
  if (asking !== mine) return;
  refreshIn(REFRESH_MS);
  if (view) {
    answeredAt = new Date();
    render(view);
  } else {
    const since = answeredAt ? `has not answered since ${moment(answeredAt)}` : "does not answer";
    showStaleness(`gpuslice dashboard ${since}. Check that it still runs.`);
  }
}

async function fetchView(signal) {
  try {
    const reply = await fetch(`view${queryString(query)}`, { signal });
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

function showStaleness(cause) {
  fill(byId("staleness"), cause && make("p", make("strong", "Out of date: "), cause));
}

function render({ source, at, staleness, notes, totals, nodes, waiting, teams, queue_by_team }) {
  const pages = { page: nodes, waiting, teams };
  for (const [name, page] of Object.entries(pages)) query[name] = page.number;
  keepInUrl(query);
  document.title = `gpuslice: ${source}`;
  document.querySelector("main").hidden = false;
  showStaleness(staleness);
  fill(byId("source"), make("bdi", source), at && `, as of ${moment(new Date(at))}`);
  fill(byId("totals"), totalTiles(totals));
  fill(byId("notes"), notes.map((note) => make("li", withCode(note))));

  const searching = query.q.trim() !== "";
  byId("teams-section").hidden = totals.teams === 0;
  fill(byId("teams-count"), searching && matching(teams, number(totals.teams)));
  fill(byId("teams"), teams.rows.length > 0 && teamTable(teams.rows));

  byId("by-team").hidden = !queue_by_team;
  byId("waiting-section").hidden = totals.waiting === 0;
  fill(byId("waiting-count"), searching && matching(waiting, number(totals.waiting)));
  fill(byId("waiting"), waiting.rows.map(reasonRow));

  const narrowed = searching || query.show !== "all";
  fill(byId("cards-count"), narrowed && matching(nodes, count(totals.cards, "card")));
  const nothing = totals.cards ? "No card matches." : "No node has a record of any card.";
  fill(byId("nodes"), nodes.rows.length ? nodes.rows.map(nodeSection) : make("p.empty", nothing));
  for (const pager of pagers) showPager(pager, pages[pager.dataset.turns]);
}

const matching = (page, all) => `showing ${number(page.matches)} of ${all}`;

/** Notes put commands between backticks. */
const withCode = (note) => note.split("`").map((text, at) => (at % 2 ? make("code", text) : text));

function showPager(pager, page) {
  pager.hidden = page.pages === 1;
  fill(pager.querySelector("span"), `Page ${number(page.number)} of ${number(page.pages)}`);
  // Not `disabled`, which would drop the keyboard's focus.
  const [previous, next] = pager.querySelectorAll("button");
  previous.setAttribute("aria-disabled", page.number === 1);
  next.setAttribute("aria-disabled", page.number === page.pages);
}

function turnPage(pager, button) {
  if (!button || button.getAttribute("aria-disabled") === "true") return;
  query[pager.dataset.turns] += Number(button.dataset.step);
  if (pager.id === "last-pager") byId("cards-title").focus();
  refreshIn(0);
}

function narrow(milliseconds) {
  Object.assign(query, { q: search.value, show: show.value, page: 1, waiting: 1, teams: 1 });
  refreshIn(milliseconds);
}

search.value = query.q;
show.value = query.show;
search.addEventListener("input", () => narrow(TYPING_MS));
show.addEventListener("change", () => narrow(0));
for (const pager of pagers) {
  pager.addEventListener("click", (event) => turnPage(pager, event.target.closest("button")));
}
document.addEventListener("visibilitychange", () => refreshIn(0));
refresh();
