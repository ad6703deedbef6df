// What the reader asks to see. It lives in the URL, so that it can be reloaded and passed on.

const DEFAULTS = { q: "", show: "all", page: 1, waiting: 1, teams: 1 };
const MOST_PAGES = 1e6;

export function readQuery(shows) {
  const given = new URLSearchParams(location.search);
  const page = (name) => Math.min(MOST_PAGES, Math.max(1, parseInt(given.get(name), 10) || 1));
  return {
    q: given.get("q") ?? DEFAULTS.q,
    show: shows.includes(given.get("show")) ? given.get("show") : DEFAULTS.show,
    page: page("page"),
    waiting: page("waiting"),
    teams: page("teams"),
  };
}

export function queryString(query) {
  const unusual = Object.entries(query).filter(([name, value]) => value !== DEFAULTS[name]);
  return unusual.length ? `?${new URLSearchParams(unusual)}` : "";
}

export function keepInUrl(query) {
  const search = queryString(query);
  if (search !== location.search) history.replaceState(null, "", location.pathname + search);
}
