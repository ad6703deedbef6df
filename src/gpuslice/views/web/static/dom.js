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

/** Changes only what differs, so that a refresh keeps the scroll, selection and reading place. */
export function fill(parent, ...children) {
  patchChildren(parent, make("div", ...children));
}

function patchChildren(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
  children.forEach((child, at) => {
    const old = shown.childNodes[at];
    if (!old) shown.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) patch(old, child);
  });
}

function patch(shown, wanted) {
  if (shown.nodeType === Node.TEXT_NODE) {
    shown.data = wanted.data;
    return;
  }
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
