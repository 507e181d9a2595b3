// The helpers with which every part of the status page changes the document. Elements are updated
// in place, so that a selection or the focus outlives each update. Strings are only ever set as
// text, never as markup, because peers choose some of them.

/**
 * @param {ParentNode} parent
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function find(parent, selector) {
  const found = parent.querySelector(selector);
  if (!found) throw new Error(`the page has no ${selector}`);
  return /** @type {HTMLElement} */ (found);
}

/** @param {string} id */
export function fromTemplate(id) {
  const template = /** @type {HTMLTemplateElement} */ (find(document, `template#${id}`));
  return document.importNode(find(template.content, "*"), true);
}

/** @param {string} tag */
export function createSvg(tag) {
  return document.createElementNS("http://www.w3.org/2000/svg", tag);
}

/**
 * @param {Element} element
 * @param {Record<string, string | number>} attributes
 */
export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, String(value));
  }
}

/**
 * Sets the colour of an element, and the shape of the mark in it.
 * @param {Element} element
 * @param {{tone: string, mark: string}} look
 */
export function setLook(element, { tone, mark }) {
  setAttributes(element, { "data-tone": tone });
  setAttributes(find(element, ".mark use"), { href: `#mark-${mark}` });
}

/**
 * Sets a text even while it is selected. Use this for a state, which must never be stale.
 * @param {Element} element
 * @param {string} text
 */
export function forceText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Sets a text, unless the selection begins or ends in it, so that an operator can copy it.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text && !holdsSelection(element)) element.textContent = text;
}

/** @param {Element} element */
export function holdsSelection(element) {
  const selection = getSelection();
  if (!selection || selection.isCollapsed) return false;
  return element.contains(selection.anchorNode) || element.contains(selection.focusNode);
}

/** @type {WeakMap<Element, string>} */
const keys = new WeakMap();

/**
 * Gives `parent` one child for each item, in order. An item keeps the child that had its key, and
 * items with the same key keep theirs in turn.
 * @template T
 * @template {Element} E
 * @param {Element} parent
 * @param {readonly T[]} items
 * @param {{key?: (item: T) => string, create: (item: T) => E, update: (child: E, item: T) => void}} how
 */
export function setChildren(parent, items, { key = () => "", create, update }) {
  const spare = new Map([...parent.children].map((child) => [keys.get(child), /** @type {E} */ (child)]));
  /** @type {Map<string, number>} */
  const uses = new Map();
  const children = items.map((item) => {
    const shared = key(item);
    const turn = uses.get(shared) ?? 0;
    uses.set(shared, turn + 1);
    const unique = `${turn} ${shared}`;
    const child = spare.get(unique) ?? create(item);
    spare.delete(unique);
    keys.set(child, unique);
    return child;
  });
  for (const child of spare.values()) child.remove();
  arrange(parent, children);
  children.forEach((child, index) => update(child, items[index]));
}

/**
 * Puts the children in order. An element that is moved loses its selection and focus, so the others
 * are moved around such an element.
 * @param {Element} parent
 * @param {Element[]} children
 */
function arrange(parent, children) {
  let place = parent.firstElementChild;
  for (const child of children) {
    const stays = child === place || holdsSelection(child) || child.contains(document.activeElement);
    if (stays) place = child.nextElementSibling;
    else parent.insertBefore(child, place);
  }
}

/**
 * Fills a description list. A fact whose value is null is left out.
 * @param {Element} list
 * @param {Record<string, string | null>} facts
 */
export function setFacts(list, facts) {
  const given = Object.entries(facts).filter(([, value]) => value !== null);
  setChildren(list, given, {
    key: ([label]) => label,
    create: () => fromTemplate("fact"),
    update(fact, [label, value]) {
      setAttributes(fact, { "data-fact": label });
      setText(find(fact, "dt"), label);
      setText(find(fact, "bdi"), value ?? "");
    },
  });
}
