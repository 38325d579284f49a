// Makes and updates elements. Strings only ever become text nodes, so no text is read as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

/** Sets a node's text. What stays the same, or only grows, keeps the reader's selection. */
export function setText(node, text) {
  const old = node.textContent;
  if (old === text) return;
  if (old && text.startsWith(old) && node.lastChild instanceof Text) {
    node.lastChild.appendData(text.slice(old.length));
  } else {
    node.textContent = text;
  }
}

const keys = new WeakMap();

/** Gives a parent one child for each item, and keeps those whose keys it had before. */
export function setChildren(parent, items, keyOf, make, update = () => {}) {
  const wanted = new Set(items.map(keyOf));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(keys.get(child)) && !kept.has(keys.get(child))) kept.set(keys.get(child), child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const key = keyOf(item, index);
    const child = kept.get(key) ?? make(item);
    keys.set(child, key);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
    update(child, item, index);
  });
}

/** Has a screen reader say something. */
export function announce(text) {
  $("announcer").replaceChildren(element("p", {}, text));
}
