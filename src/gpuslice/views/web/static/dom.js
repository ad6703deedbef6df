// Names are other people's text, so strings only ever become text nodes.

const isShown = (child) => Boolean(child);

/** `tag` may carry classes, as in "p.note". Children that are empty or false are left out. */
export function make(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter(isShown));
  return element;
}

export function header(scope, ...children) {
  const cell = make("th", ...children);
  cell.scope = scope;
  return cell;
}

/** Says what an element stands for, so that `fill` knows it again at another position. */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/** Notes and remedies put commands between backticks. */
export const withCode = (text) =>
  text.split("`").map((part, at) => (at % 2 ? make("code", part) : part));

/** Changes only what differs, so that a refresh keeps the focus, selection and reading place. */
export function fill(parent, ...children) {
  patchChildren(parent, make("div", ...children));
}

/** The children by their keys. Those without one are numbered among their kind. */
function identified(parent) {
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((child) => {
      const kind = `${child.nodeName} ${child.dataset?.key ?? child.classList?.[0]}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${counts.get(kind)} ${kind}`, child];
    }),
  );
}

function patchChildren(shown, wanted) {
  const [before, after] = [shown, wanted].map(identified);
  for (const [key, old] of before) if (!after.has(key)) old.remove();
  let next = shown.firstChild;
  for (const [key, child] of after) {
    const old = before.get(key);
    if (old && !old.isEqualNode(child)) patch(old, child);
    // A node that is moved loses its focus and selection, so the others move round it.
    if (old && (old === next || (isInUse(old) && isAfter(old, next)))) next = old.nextSibling;
    else shown.insertBefore(old ?? child, next);
  }
}

const isInUse = (node) =>
  node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

const isAfter = (node, other) =>
  other !== null && other.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;

function patch(shown, wanted) {
  if (shown.nodeType === Node.TEXT_NODE) return patchText(shown, wanted.data);
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    // The content security policy forbids setting a style as an attribute.
    if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
  patchChildren(shown, wanted);
}

/** A selection survives in the start and the end that the two texts have in common. */
function patchText(shown, text) {
  const old = shown.data;
  const most = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < most && old[start] === text[start]) start++;
  while (end < most - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  shown.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}
