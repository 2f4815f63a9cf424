// Renders result cards, the details dialog and messages.

import { getImageUrl } from "./api.js";
import { $, createButton, createChip, createElement, createText } from "./dom.js";
import { formatPercent, formatValue, setImageSource } from "./dom.js";

const MAX_CARD_LABELS = 4;
const MAX_CARD_FIELDS = 3;

export function createCard(item, selectedLabels, { onOpen, onSimilar, onLabel }) {
  const card = $("#card").content.firstElementChild.cloneNode(true);
  const select = (selector) => card.querySelector(selector);
  const caption = item.text || item.id;
  card.dataset.id = item.id;
  setImageSource(select("img"), getImageUrl(item));
  select(".caption").textContent = caption;
  Object.assign(select(".open"), { ariaLabel: `Details: ${caption}`, onclick: () => onOpen(item.id) });
  Object.assign(select(".similar"), { ariaLabel: `More like this: ${caption}`, onclick: () => onSimilar(item.id) });
  if (!item.image_url) {
    card.classList.add("text-only");
    const fields = Object.entries(item.metadata).slice(0, MAX_CARD_FIELDS);
    select(".fields").append(...fields.map(([name, value]) => createText("span", `${name}: ${formatValue(value)}`)));
  }
  for (const label of item.labels.slice(0, MAX_CARD_LABELS)) {
    select(".chips").append(createChip(label, selectedLabels.includes(label), () => onLabel(label)));
  }
  if (item.labels.length > MAX_CARD_LABELS) {
    const text = `+${item.labels.length - MAX_CARD_LABELS}`;
    select(".chips").append(createButton(text, () => onOpen(item.id), { className: "chip", title: "All labels" }));
  }
  if (item.relevance !== undefined) select(".relevance").textContent = formatPercent(item.relevance);
  return card;
}

function createDefinitions(rows) {
  return rows.flatMap(([name, value]) => [createText("dt", name), createText("dd", value)]);
}

// `result` is the item's entry in the search response, if it has one.
export function showDetails(item, result, onExclude) {
  const rows = [
    ["id", item.id],
    ...item.texts.map((text) => ["text", text]),
    ["labels", item.labels.join(", ") || "none"],
    ...Object.entries(item.metadata).map(([name, value]) => [name, formatValue(value)]),
  ];
  setImageSource($("#details img"), getImageUrl(item));
  $("#item-fields").replaceChildren(...createDefinitions(rows));
  $("#explanation").hidden = !result?.explanation;
  if (result?.explanation) showExplanation(result);
  Object.assign($("#exclude"), { hidden: !onExclude, onclick: onExclude });
  if (!$("#details").open) $("#details").showModal();
}

function showExplanation({ relevance, explanation }) {
  const contributions = Object.entries(explanation).sort((first, second) => second[1] - first[1]);
  const max = Math.max(...contributions.map(([, value]) => Math.abs(value)));
  $("#explanation h2").textContent = `Relevance ${formatPercent(relevance)}`;
  $("#explanation dl").replaceChildren(
    ...contributions.flatMap(([signal, value]) => [
      createText("dt", signal.replaceAll("_", " ")),
      createElement("dd", {}, createElement("meter", { max, value, ariaHidden: true }), value.toFixed(2)),
    ]),
  );
}

// Shown in place of the results. `actions` holds [text, onclick] pairs.
export function showNotice(title, text, actions = [], isError = false) {
  $("#notice h2").textContent = title;
  $("#notice p").textContent = text;
  $("#notice div").replaceChildren(...actions.map(([label, onclick]) => createButton(label, onclick)));
  $("#notice").classList.toggle("error", isError);
  $("#notice").hidden = false;
}

// Shown over the results, which stay as they are. An empty text hides it.
export function showToast(text) {
  $("#toast span").textContent = text;
  $("#toast").hidden = !text;
}
