// Every figure of a card's tenants, as a table.

import { hue } from "./bar.js";
import { header, keyed, make } from "./dom.js";
import { UNKNOWN, count, duration, mib, number, percent } from "./format.js";

const COLUMNS = ["Tenant", "Booked MiB", "Used MiB", "Peak MiB", "Compute", "Peak compute"];
// On a phone each figure has its own label, in the place of the columns' titles.
const LABELS = ["booked", "used", "peak", "compute", "peak compute"];

export function tenantTable({ card, tenants }) {
  if (!tenants.length) return make("p.vacant.quiet", "No tenants");
  const owners = tenants.map((row) => row.tenant.owner);
  const hasSiblings = (owner) => owners.indexOf(owner) !== owners.lastIndexOf(owner);
  const table = make(
    "table",
    make("thead", make("tr", COLUMNS.map((title) => header("col", title)))),
    tenants.map((row, at) => tenantRows(row, at, hasSiblings(row.tenant.owner))),
  );
  table.setAttribute("aria-label", `Tenants of card ${card.index} of ${card.node}`);
  return table;
}

function tenantRows({ tenant, over_limit: over, matches }, at, hasSiblings) {
  const name = header(
    "row",
    make(`i.swatch.${hue(at, over)}`),
    make(matches ? "mark" : "span", make("bdi", tenant.owner)),
    hasSiblings && make("bdi.quiet", ` ${tenant.container}`),
    tags(tenant).flatMap((tag) => [" ", make("span.tag", tag)]),
  );
  const figures = [
    number(tenant.booked_mib),
    number(tenant.used_mib),
    number(tenant.peak_mib),
    compute(tenant),
    percent(tenant.peak_compute),
  ];
  const cells = figures.map((text) => make(text.startsWith(UNKNOWN) ? "td.quiet" : "td", text));
  cells.forEach((cell, column) => (cell.dataset.label = LABELS[column]));
  const rows = make("tbody", make("tr", name, cells), remarks(tenant, over).map(remarkRow));
  return keyed(`${tenant.owner} ${tenant.container}`, rows);
}

function compute({ used_compute: used, booked_compute: booked }) {
  return booked ? `${percent(used)} of ${percent(booked)}` : percent(used);
}

function tags(tenant) {
  return [
    tenant.whole && "whole card",
    ...tenant.mig,
    tenant.role !== "app" && tenant.role,
    tenant.system !== "gpuslice" &&
      (tenant.system === "dra" ? "booked from its claim" : `placed by ${tenant.system}`),
  ].filter(Boolean);
}

function remarks(tenant, over) {
  const { limit_mib: limit, refused_allocations: refused, suggested_mib: suggested } = tenant;
  return [
    over && ["bad", "Over limit", `by ${mib(tenant.used_mib - limit)}.`],
    tenant.state === "trespassing" && ["bad", "Trespassing", "It was not given this card."],
    tenant.state === "lingering" && ["warn", "Lingering", "Its pod is gone, but it still runs."],
    tenant.idle && ["warn", "Idle", `for ${duration(tenant.idle_seconds)}.`],
    tenant.resize && ["warn", "Resize", `It ${tenant.resize.message.replace(/\.?$/, ".")}`],
    refused > 0 && ["warn", "Refused", `${count(refused, "allocation")} at its limit.`],
    limit > tenant.booked_mib && ["plain", "Limit", `${mib(limit)}, in room that its pod reuses.`],
    suggested !== null && [
      "hint",
      "Suggestion",
      `${mib(suggested)} would do, by its peak over ${duration(tenant.measured_seconds)}.`,
      tenant.resize_command && [" ", make("code.command", tenant.resize_command)],
    ],
  ].filter(Boolean);
}

function remarkRow([tone, word, text, more]) {
  const cell = make("td", make(`span.tag.${tone}`, word), ` ${text}`, more);
  cell.colSpan = COLUMNS.length;
  return make("tr.remark", cell);
}
