/**
 * Makes `shown` look like `fresh` with the fewest changes, so focus, selection, scrolling, ticks and typed text
 * stay. Elements are matched by id or data-key. What is under data-keep belongs to a script and is left alone.
 */
export function morph(shown, fresh) {
  if (!(shown instanceof Element)) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.hasAttribute("data-keep") || shown.matches("dialog[open]")) return;
  copyAttributes(shown, fresh);
  if (!shown.matches("live-figure, local-time, sample-slider")) morphChildren(shown, fresh);
}

const keyOf = (node) => node.getAttribute?.("id") ?? node.getAttribute?.("data-key") ?? null;
const isText = (node) => node.nodeType === Node.TEXT_NODE;

function copyAttributes(shown, fresh) {
  // Whether something is open is the user's choice.
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
}

function morphChildren(shown, fresh) {
  const wanted = [...fresh.childNodes];
  const wantedKeys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...shown.children]) {
    const key = keyOf(child);
    if (key === null) continue;
    if (wantedKeys.has(key)) keyed.set(key, child);
    else child.remove();
  }

  let next = shown.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const child of wanted) {
    const key = keyOf(child);
    let match = key === null ? null : keyed.get(key);
    keyed.delete(key);
    // Moving an element would cost it its focus, so what stands in its way goes instead.
    if (match) while (next !== match && keyOf(next) === null) dropNext();
    else if (!isText(child)) while (next && isText(next)) dropNext();
    if (key === null && next && keyOf(next) === null) match = next;

    if (match?.nodeName !== child.nodeName) {
      shown.insertBefore(document.importNode(child, true), next);
      continue;
    }
    if (match === next) next = next.nextSibling;
    else shown.insertBefore(match, next);
    morph(match, child);
  }
  while (next) dropNext();
}
