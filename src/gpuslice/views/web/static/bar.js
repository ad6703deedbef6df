// A card's memory to scale: unmanaged memory, each tenant's booking, what is kept for waiting
// pods, then free room.

import { make } from "./dom.js";
import { mib } from "./format.js";

const HUES = 5;

/** The class that ties a tenant's part of the bar to its row in the table. */
export const hue = (at, overLimit) => `hue-${overLimit ? "over" : at % HUES}`;

export const hasUnsizedTenant = (tenants) => tenants.some((row) => row.tenant.booked_mib === null);

export const keptMib = (card) => card.kept.reduce((sum, each) => sum + (each.memory_mib ?? 0), 0);

export function bar(row) {
  const drawn = make("div.bar", parts(row));
  drawn.setAttribute("aria-hidden", "true"); // the text beside it has every figure
  return drawn;
}

function parts(cardRow) {
  const { card, tenants } = cardRow;
  if (card.bookable_mib === null) return make("div.part.unknown", label("size unknown"));
  // A MIG card's bookable memory is its instances', whatever else runs on it.
  const unmanaged = card.mig ? 0 : card.unmanaged_mib;
  const booked = tenants.reduce((sum, row) => sum + (row.tenant.booked_mib ?? 0), 0);
  const free = card.bookable_mib - booked;
  // The rest of what is kept lies under the tenants that are to leave.
  const kept = Math.max(0, Math.min(free, keptMib(card)));
  const scale = unmanaged + Math.max(booked, card.bookable_mib);
  if (scale === 0) return make("div.part.unknown", label("nothing bookable"));
  const sized = (amount, element) => {
    element.style.width = share(amount, scale);
    return element;
  };
  return [
    unmanaged > 0 && sized(unmanaged, make("div.part.unmanaged")),
    ...tenants.map(
      (row, at) => row.tenant.booked_mib > 0 && sized(row.tenant.booked_mib, tenantPart(row, at)),
    ),
    kept > 0 && sized(kept, make("div.part.kept", label("kept"))),
    free > kept && sized(free - kept, rest(cardRow)),
    free < 0 && sized(-free, make("div.excess")),
  ];
}

function tenantPart({ tenant, over_limit: over }, at) {
  const { owner, booked_mib: booked, used_mib: used, peak_mib: peak } = tenant;
  const part = make(`div.part.tenant.${hue(at, over)}`);
  part.title = `${owner}: booked ${mib(booked)}, used ${mib(used)}, peak ${mib(peak)}`;
  part.classList.toggle("unmeasured", used === null);
  part.classList.toggle("lingering", tenant.state === "lingering");
  for (const [tag, amount] of [["div.used", used], ["div.peak", peak]]) {
    if (amount !== null) part.appendChild(make(tag)).style.width = share(amount, booked);
  }
  part.append(label(tenant.namespace ? owner.slice(tenant.namespace.length + 1) : owner));
  return part;
}

function rest({ card, tenants, out_of_service: outOfService }) {
  if (outOfService) return make("div.part.closed", label("out of service"));
  if (hasUnsizedTenant(tenants)) return make("div.part.unknown", label("booking unknown"));
  const closed = card.agent_silent || card.oversold;
  return make(closed ? "div.part.free.closed" : "div.part.free", closed && label("no new tenants"));
}

const label = (text) => make("span.label", text);
const share = (amount, whole) => `${Math.min(100, (100 * amount) / whole)}%`;
