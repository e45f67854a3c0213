"use strict";
// Nothing here parses markup: every string becomes a text node.

const DATA = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** el("div.card.wide", {title: "..."}, child, ...); the attributes may be left out. */
function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, rest);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const whole = (number) => number.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value) {
  if (value === null || value === undefined) return "";
  if (typeof value === "string" || value === 0) return String(value);
  return Math.abs(value) >= 1e4 || Math.abs(value) < 1e-2 ? value.toExponential(1).replace("+", "") : String(value);
}

const ROWS = new Map(DATA.rows.map((row) => [row.index, row]));

function opLink(index, text = `op ${index}`) {
  if (index === null || index === undefined) return null;
  if (ROWS.has(index)) return el("a.op", { href: `#op=${index}` }, text);
  return el("span.muted", { title: "This op is not among those that the page holds" }, text);
}

function card(title, tools, ...body) {
  return el("section.card", el("header", el("h2", title), tools), body);
}
