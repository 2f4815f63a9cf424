// The filter panel: facets, ranges, and chips for the active conditions.

import { $, createButton, createChip, createElement, createText, formatValue } from "./dom.js";

const MAX_FACET_FIELDS = 12;
const MAX_FACET_CARDINALITY = 200; // a field with more distinct values is an id or free text
const COLLAPSED_VALUE_COUNT = 6;
const MAX_SUGGESTIONS = 3;
const END_OF_DAY = "T23:59:59";
const expandedFacets = new Set();

const isRangeField = (field) => field.type === "number" || field.type === "date";

export function listFacetNames(info) {
  const names = Object.entries(info.fields)
    .filter(([, field]) => !isRangeField(field) && field.value_count > 1 && field.value_count <= MAX_FACET_CARDINALITY)
    .map(([name]) => name);
  return [...(info.labels.length ? ["labels"] : []), ...names.slice(0, MAX_FACET_FIELDS)];
}

// A Map, since a field may have a name such as "constructor". The server reports invalid JSON.
function parseFilter(query) {
  try {
    return new Map(Object.entries(JSON.parse(query.filter)));
  } catch {
    return new Map();
  }
}

// These two return changes for `changeQuery`. An undefined condition removes the field's.
function setCondition(query, name, condition) {
  const filter = parseFilter(query);
  if (condition === undefined) filter.delete(name);
  else filter.set(name, condition);
  return { filter: filter.size ? JSON.stringify(Object.fromEntries(filter)) : "" };
}

export function toggleLabel({ labels }, label) {
  return { labels: labels.includes(label) ? labels.filter((other) => other !== label) : [...labels, label] };
}

function formatBound(bound) {
  return String(bound ?? "").replace(END_OF_DAY, "");
}

function describeCondition(name, condition) {
  const { $gte: min, $lte: max, ...otherOperators } = condition ?? {};
  if ((min ?? max) === undefined || Object.keys(otherOperators).length) return `${name}: ${formatValue(condition)}`;
  const bounds = [min !== undefined && `from ${formatBound(min)}`, max !== undefined && `up to ${formatBound(max)}`];
  return `${name}: ${bounds.filter(Boolean).join(" ")}`;
}

export function showActiveFilters(query, onChange) {
  const createRemover = (text, changes) => createChip(text, true, () => onChange(changes), "×");
  $("#active-filters").replaceChildren(
    ...query.labels.map((label) => createRemover(label, toggleLabel(query, label))),
    ...[...parseFilter(query)].map(([name, condition]) =>
      createRemover(describeCondition(name, condition), setCondition(query, name, undefined)),
    ),
  );
  const filter = parseFilter(query);
  for (const input of document.querySelectorAll("#ranges input")) {
    const { field, operator } = input.dataset;
    if (input !== document.activeElement) input.value = formatBound(filter.get(field)?.[operator]);
  }
}

function createFacet(name, counts, query, onChange) {
  const selectedValues = name === "labels" ? query.labels : [parseFilter(query).get(name)];
  const entries = Object.entries(counts).sort((first, second) => second[1] - first[1]);
  const chips = entries.map(([value, count], index) => {
    const isSelected = selectedValues.includes(value);
    const changes =
      name === "labels" ? toggleLabel(query, value) : setCondition(query, name, isSelected ? undefined : value);
    const chip = createChip(value, isSelected, () => onChange(changes), count.toLocaleString());
    chip.dataset.key = JSON.stringify([name, value]);
    chip.hidden = index >= COLLAPSED_VALUE_COUNT && !isSelected && !expandedFacets.has(name);
    return chip;
  });
  const list = createElement("div", { className: "chips" }, ...chips);
  const hiddenChips = chips.filter((chip) => chip.hidden);
  const expand = (event) => {
    expandedFacets.add(name);
    for (const chip of hiddenChips) chip.hidden = false;
    event.target.remove();
    hiddenChips[0].focus();
  };
  if (hiddenChips.length) list.append(createButton(`${hiddenChips.length} more`, expand, { className: "link" }));
  return createElement("fieldset", { hidden: !chips.length }, createText("legend", name), list);
}

export function showFacets(facets, query, onChange) {
  const focusedKey = document.activeElement?.dataset.key;
  $("#facets").replaceChildren(
    ...Object.entries(facets).map(([name, counts]) => createFacet(name, counts, query, onChange)),
  );
  const chips = [...document.querySelectorAll("#facets .chip")];
  chips.find((chip) => chip.dataset.key === focusedKey)?.focus({ preventScroll: true });
}

function createRange(name, type, getQuery, onChange) {
  const inputs = Object.entries({ $gte: "from", $lte: "to" }).map(([operator, placeholder]) => {
    const input = createElement("input", { type, step: "any", placeholder, ariaLabel: `${name} ${placeholder}` });
    Object.assign(input.dataset, { field: name, operator });
    return input;
  });
  const parseBound = ({ value, dataset: { operator } }) => [
    operator,
    type === "number" ? Number(value) : value + (operator === "$lte" ? END_OF_DAY : ""),
  ];
  const onchange = () => {
    const bounds = inputs.filter((input) => input.value).map(parseBound);
    // A date input fires `change` for every digit of the year.
    if (type === "date" && bounds.some(([, date]) => date.startsWith("0"))) return;
    onChange(setCondition(getQuery(), name, bounds.length ? Object.fromEntries(bounds) : undefined));
  };
  // A date input shows no placeholder.
  const addLabel = (input) => createElement("label", {}, createText("span", input.placeholder), input);
  const row = createElement("div", { className: `range ${type}` }, ...(type === "date" ? inputs.map(addLabel) : inputs));
  return createElement("fieldset", { onchange }, createText("legend", name), row);
}

// Rebuilds the inputs only if the fields changed, since that discards what the user is typing.
export function showFieldInputs(info, getQuery, onChange) {
  const fields = Object.entries(info.fields);
  const signature = JSON.stringify(fields.map(([name, field]) => [name, field.type]));
  $("#panel").hidden = !fields.length && !info.labels.length;
  if ($("#ranges").dataset.signature === signature) return;
  $("#ranges").dataset.signature = signature;
  const rangeFields = fields.filter(([, field]) => isRangeField(field));
  $("#ranges").replaceChildren(...rangeFields.map(([name, { type }]) => createRange(name, type, getQuery, onChange)));
  $("#group").replaceChildren(new Option("none", ""), ...fields.map(([name]) => new Option(name, name)));
  $("#group").value = getQuery().group_by;
  $("#group-control").hidden = !fields.length;
}

// The labels most similar to `text`: those that contain it, then by the Dice coefficient of character bigrams.
export function suggestLabels(text, labels) {
  const getBigrams = (word) => new Set(Array.from(` ${word}`, (_, index) => ` ${word} `.slice(index, index + 2)));
  const typed = text.toLowerCase();
  const typedBigrams = getBigrams(typed);
  const computeSimilarity = (label) => {
    const bigrams = getBigrams(label);
    const sharedCount = [...bigrams].filter((bigram) => typedBigrams.has(bigram)).length;
    return label.includes(typed) + (2 * sharedCount) / (bigrams.size + typedBigrams.size);
  };
  return labels
    .map((label) => ({ label, similarity: computeSimilarity(label.toLowerCase()) }))
    .filter(({ similarity }) => similarity >= 0.4)
    .sort((first, second) => second.similarity - first.similarity)
    .slice(0, MAX_SUGGESTIONS)
    .map(({ label }) => label);
}
