// Elements, numbers and calls. A string only ever becomes a text node, so no name or message can become markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection and the focus outlast a refresh.
function show(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    const outline = (node) => node.cloneNode(false);
    if (!old) parent.append(child);
    else if (outline(old).isEqualNode(outline(child))) show(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const MOST_CARDS = 12;

// Cards for the first few that the filter lets through, since hundreds would stall the page.
function showCards(id, all, card) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const found = all.filter(({ name }) => name.toLowerCase().includes(wanted));
  const cards = found.slice(0, MOST_CARDS).map(card);
  const note = all.length ? `${cards.length} of ${all.length} shown; the filter above chooses by name.` : "None is loaded.";
  show(byId(id), cards.length && cards.length === all.length ? cards : [...cards, html("p", { class: "soft" }, note)]);
}

const problem = (text) => html("p", { class: "problem" }, text);

function number(value) {
  if (!Number.isFinite(value)) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  if (seconds < 1e-3) return `${number(seconds * 1e6)} µs`;
  return seconds < 1 ? `${number(seconds * 1e3)} ms` : `${number(seconds)} s`;
}

// Kept in memory alone, so it goes with the tab.
let token = null;

// Paths are relative, so that the page works below a proxy's prefix.
function call(path, { headers = {}, ...options }) {
  if (token) headers.Authorization = `Bearer ${token}`;
  return fetch(path, { ...options, headers, cache: "no-store" });
}
