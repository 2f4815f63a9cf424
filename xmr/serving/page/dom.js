// DOM helpers. Catalogue text is only ever assigned as text, never parsed as HTML.

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createText = (tag, text) => createElement(tag, { dir: "auto" }, text);

export function createButton(text, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, text);
}

export function createChip(text, isPressed, onclick, note = "") {
  const title = isPressed ? "Remove this filter" : `Only items with ${text}`;
  const chip = createButton(createText("span", text), onclick, { className: "chip", title });
  chip.append(createText("small", note));
  chip.ariaPressed = isPressed;
  return chip;
}

export function setImageSource(image, url) {
  image.hidden = !url;
  if (url) image.src = url;
}

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
