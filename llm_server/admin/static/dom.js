// Building and updating elements. Strings only ever become text nodes, so no name can become markup.

const SVG = new Set(["svg", "path"]);

// h("button.primary", {onclick, disabled}, "Save"). Children that are null or false are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const each of classes) if (each) element.classList.add(each);
  element.handlers = {};
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

// Makes `parent` hold `children`, keeping the elements that it can, so that focus, selections, open menus
// and scroll positions outlast a refresh. An element with a data-key only ever stands for that key.
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.childNodes].map((old) => [keyOf(old), old]));
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : !keyOf(here) && here;
    if (!old) parent.insertBefore(fresh, here);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else {
      if (old !== here) parent.insertBefore(old, here);
      update(old, fresh);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const keyOf = (node) => node?.dataset?.key;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of Object.keys({ ...old.handlers, ...fresh.handlers })) old[name] = fresh.handlers[name] ?? null;
  old.handlers = fresh.handlers;
  show(old, [...fresh.childNodes]);
}
