// What each team may have, has and waits for, as a table.

import { header, keyed, make } from "./dom.js";
import { count, number, size } from "./format.js";

const orNone = (mib) => (mib ? size(mib) : "none");

// A title, the text of a team's cell, and whether the column needs guarantees or weights.
const COLUMNS = [
  ["Guarantee", (team) => orNone(team.guaranteed_mib), true],
  ["Memory limit", (team) => (team.limit_mib === null ? "none" : size(team.limit_mib))],
  ["Booked", (team) => orNone(team.booked_mib)],
  ["Borrowed", (team) => orNone(team.borrowed_mib), true],
  ["Waiting", waiting],
  ["Weight", (team) => number(team.weight), true],
];

export function teamTable(teams) {
  const columns = COLUMNS.filter(([, , needsTerms]) => !needsTerms || teams[0].weight !== null);
  const cell = (text) => make(text === "none" ? "td.quiet" : "td", text);
  const row = (team) =>
    make(
      "tr",
      header("row", make("bdi", team.namespace)),
      columns.map(([, text]) => cell(text(team))),
    );
  const titles = ["Team", ...columns.map(([title]) => title)];
  return make(
    "table",
    make("thead", make("tr", titles.map((title) => header("col", title)))),
    make("tbody", teams.map((team) => keyed(team.namespace, row(team)))),
  );
}

function waiting({ waiting_pods: pods, waiting_mib: mib }) {
  if (!pods) return "none";
  return mib ? `${count(pods, "pod")}, ${size(mib)}` : count(pods, "pod");
}
