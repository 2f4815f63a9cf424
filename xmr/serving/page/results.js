// Loads the current history entry's query, and keeps the page consistent with it.

import { createHttpError, fetchInfo, fetchItem, fetchSample, fetchSearch, getApiKey, getImageUrl } from "./api.js";
import { $, createChip, formatPercent, setImageSource } from "./dom.js";
import { listFacetNames, showActiveFilters, showFacets, showFieldInputs } from "./filters.js";
import { suggestLabels, toggleLabel } from "./filters.js";
import { changeQuery, getEntryState, getImage, getQuery, pushEntryState, updateEntryState } from "./history.js";
import { createCard, showDetails, showNotice, showToast } from "./view.js";

const PAGE_SIZE = 24;
const FITTED_FOCUS = 0.5; // with target=all, this focus leaves the fitted weights unchanged
const MIN_LABEL_PROBABILITY = 0.1;
const MAX_PREDICTED_LABELS = 4;

export let info = null; // the latest response of GET /info
let results = [];
let displayedQuery = null; // as JSON; null while loading and after an error
let controller = new AbortController();

const isSearch = (query) => Boolean(query.text || query.id || getImage(query));
const describeError = (error) => (error.status ? error.message : "Check the connection, and that the server is running.");
const focusResult = (index) => $("#results").children[index]?.querySelector(".open").focus();

export async function navigate(changes, options) {
  changeQuery(changes, options);
  await loadEntry();
}

export async function refreshInfo(signal) {
  const previousLabels = JSON.stringify(info?.labels);
  info = await fetchInfo(signal);
  $("#about").textContent = `${info.model} · version ${info.version} · ${info.items.toLocaleString()} items`;
  // Replacing the options closes an open suggestion list.
  if (JSON.stringify(info.labels) !== previousLabels) {
    $("#label-names").replaceChildren(...info.labels.map((label) => new Option(label)));
  }
  $("#label-form").hidden = !info.labels.length;
  $("#focus-control").hidden = !info.has_focus;
  $("#choose").hidden = !info.queries.includes("image");
  $("#negative-form").hidden = !info.queries.includes("text");
  $("#text").maxLength = $("#negative").maxLength = info.limits.text_characters;
  if (!info.queries.includes("text")) $("#text").placeholder = "Enter an item's id";
  showFieldInputs(info, getQuery, navigate);
}

function showQueryExample(name, imageUrl) {
  URL.revokeObjectURL($("#example img").src);
  $("#example").hidden = !name;
  $("#example-name").textContent = name;
  setImageSource($("#example img"), imageUrl);
}

function showControls(query) {
  const image = getImage(query);
  document.title = query.text ? `${query.text} · xmr` : "xmr search";
  $("#focus").value = query.focus || (["", "all"].includes(query.target) ? FITTED_FOCUS : info.default_focus);
  $("#negative").value = query.negative_text;
  $("#group").value = query.group_by;
  $("#group").disabled = !isSearch(query);
  for (const radio of document.getElementsByName("target")) radio.checked = radio.value === (query.target || "all");
  showActiveFilters(query, applyFilterChange);
  showQueryExample(image ? image.name || "image" : query.id, image && URL.createObjectURL(image));
}

// Fetches one result more than `count`, which tells whether there is a next page.
async function fetchPage(query, offset, count, signal) {
  const { imageKey, ...fields } = query;
  const facets = offset ? [] : listFacetNames(info);
  if (!isSearch(query)) {
    // /sample has no offset, but a larger k extends the same list.
    const k = Math.min(offset + count + 1, info.limits.k);
    const response = await fetchSample({ k, labels: query.labels, filter: query.filter, facets }, signal);
    return { ...response, results: response.results.slice(offset) };
  }
  const image = getImage(query);
  if (image?.size > info.limits.body_bytes) {
    throw createHttpError(413, `The image is larger than ${Math.floor(info.limits.body_bytes / 2 ** 20)} MiB.`);
  }
  const k = Math.min(count + 1, info.limits.k);
  const modality = query.id && query.target !== "all" && query.target;
  const text = query.id ? "" : query.text;
  return fetchSearch({ ...fields, text, image, modality, facets, offset, k, explain: true }, signal);
}

function appendResults(query, response, count) {
  const actions = { onOpen: openDetails, onSimilar: searchSimilar, onLabel: selectLabel };
  // A write between two pages can shift an item into both.
  const displayedIds = new Set(results.map((result) => result.id));
  const page = response.results.slice(0, count);
  results.push(...page);
  const newResults = page.filter((result) => !displayedIds.has(result.id));
  $("#results").append(...newResults.map((result) => createCard(result, query.labels, actions)));
  $("#more").hidden = response.results.length <= count;
  const cardCount = $("#results").children.length;
  const countText = `${cardCount} ${cardCount === 1 ? "result" : "results"}`;
  const correction = response.corrected_text ? ` for “${response.corrected_text}”` : "";
  $("#status").textContent = !cardCount ? "" : isSearch(query) ? countText + correction : "From the collection";
}

function clearResults() {
  results = [];
  for (const selector of ["#results", "#predicted", "#status"]) $(selector).replaceChildren();
  for (const selector of ["#more", "#notice", "#no-match", "#unlock"]) $(selector).hidden = true;
}

const CLEAR_FILTERS_ACTION = ["Clear the filters", () => applyFilterChange({ labels: [], filter: "", group_by: "" })];

function showFirstPage(query, response, count) {
  clearResults();
  appendResults(query, response, count);
  showFacets(response.facets ?? {}, query, navigate);
  const predictions = (response.query_labels ?? [])
    .filter(({ label, probability }) => probability >= MIN_LABEL_PROBABILITY && !query.labels.includes(label))
    .slice(0, response.has_match ? MAX_PREDICTED_LABELS : 0);
  for (const { label, probability } of predictions) {
    $("#predicted").append(createChip(label, false, () => selectLabel(label), formatPercent(probability)));
  }
  $("#no-match").hidden = response.has_match !== false || !results.length;
  if (results.length) return;
  if (query.labels.length || query.filter) {
    showNotice("No results", "No item passes all of these filters.", [CLEAR_FILTERS_ACTION]);
  } else if (info.items) {
    showNotice("No results", "No item can be matched in this way.", [["Match all", () => navigate({ target: "" })]]);
  } else {
    showNotice("This collection is empty", "Add items with xmr sync, or with PUT /items/{id}.");
  }
}

// The actions that correct a rejected query, and keep the rest of it.
function listCorrections(query) {
  const labels = info?.labels ?? [];
  const knownLabels = new Set(labels.map((label) => label.toLowerCase()));
  const unknownLabel = query.labels.find((label) => !knownLabels.has(label.toLowerCase()));
  const createAction = (text, changes) => [text, () => navigate(changes, { replace: true })];
  if (unknownLabel !== undefined) {
    const otherLabels = query.labels.filter((label) => label !== unknownLabel);
    return [
      ...suggestLabels(unknownLabel, labels).map((label) =>
        createAction(`Use “${label}”`, { labels: [...otherLabels, label] }),
      ),
      createAction("Remove this label", { labels: otherLabels }),
    ];
  }
  const actions = [];
  if (query.filter || query.group_by) actions.push(CLEAR_FILTERS_ACTION);
  if (query.imageKey) actions.push(createAction("Remove the image", { imageKey: "" }));
  return actions.length ? actions : [["Start again", () => location.assign("./")]];
}

function showError(query, error) {
  clearResults();
  if (error.status === 401) {
    $("#unlock-reason").textContent = getApiKey() ? "That key was not accepted." : "It is stored in this tab only.";
    $("#unlock").hidden = false;
    $("#key").select();
  } else if (error.status < 500) {
    showNotice("That search did not work", error.message, listCorrections(query), true);
  } else {
    showNotice("The server cannot answer", describeError(error), [["Try again", loadEntry]], true);
  }
}

// Runs `load(signal)` with the progress bar shown, and aborts the previous load.
async function runLoad(load, onError) {
  controller.abort();
  const { signal } = (controller = new AbortController());
  $("#results").ariaBusy = true;
  showToast("");
  try {
    await load(signal);
  } catch (error) {
    if (!signal.aborted) onError(error);
  }
  if (!signal.aborted) $("#results").ariaBusy = false;
}

export async function loadEntry() {
  const query = getQuery();
  const { resultCount = PAGE_SIZE, scrollY: top = 0 } = getEntryState();
  displayedQuery = null;
  $("#details").close();
  const load = async (signal) => {
    if (!info) await refreshInfo(signal);
    showControls(query);
    if (query.id) {
      const item = await fetchItem(query.id, signal);
      showQueryExample(`Like ${item.texts[0] ?? item.id}`, getImageUrl(item));
    }
    const count = Math.min(resultCount, info.limits.k - 1);
    showFirstPage(query, await fetchPage(query, 0, count, signal), count);
    displayedQuery = JSON.stringify(query);
    scrollTo({ top });
    if (query.imageKey && !getImage(query)) showToast("The query image was lost on reload. Choose it again.");
    await restoreDetails();
  };
  await runLoad(load, (error) => showError(query, error));
}

export async function loadNextPage() {
  if (!displayedQuery) return;
  const query = getQuery();
  const load = async (signal) => {
    const firstNewIndex = $("#results").children.length;
    appendResults(query, await fetchPage(query, results.length, PAGE_SIZE, signal), PAGE_SIZE);
    updateEntryState({ resultCount: results.length });
    focusResult(firstNewIndex);
  };
  await runLoad(load, (error) => showToast(`More results could not be loaded. ${describeError(error)}`));
}

// After Back or Forward. An entry that only opens or closes the details needs no new search.
export async function restoreEntry() {
  await (displayedQuery === JSON.stringify(getQuery()) ? restoreDetails() : loadEntry());
}

export function saveScrollPosition() {
  if (displayedQuery === JSON.stringify(getQuery())) updateEntryState({ scrollY });
}

// The clicked control is about to be replaced, so keyboard focus moves to the first result.
async function applyFilterChange(changes) {
  await navigate(changes);
  focusResult(0);
}

const selectLabel = (label) => applyFilterChange(toggleLabel(getQuery(), label));

async function searchSimilar(id) {
  $("#text").value = "";
  await navigate({ id, text: "", imageKey: "" });
  $("#example-remove").focus({ preventScroll: true });
}

// Returns whether the dialog opened.
async function loadDetails(id) {
  const { signal } = controller;
  try {
    const item = await fetchItem(id, signal);
    const negativeText = item.texts[0]?.slice(0, info.limits.text_characters);
    const canExclude = negativeText && isSearch(getQuery()) && info.queries.includes("text");
    const onExclude = () => navigate({ negative_text: negativeText }, { replace: true });
    showDetails(item, results.find((result) => result.id === id), canExclude ? onExclude : null);
    return true;
  } catch (error) {
    const message = error.status === 404 ? "That item was deleted." : describeError(error);
    if (!signal.aborted) showToast(message);
    return false;
  }
}

async function openDetails(id) {
  if ((await loadDetails(id)) && !getEntryState().detailsId) pushEntryState({ detailsId: id });
}

async function restoreDetails() {
  const { detailsId } = getEntryState();
  if (!detailsId) $("#details").close();
  else if (!(await loadDetails(detailsId))) updateEntryState({ detailsId: null });
}

// The dialog has its own history entry, so that Back closes it.
export function leaveDetailsEntry() {
  if (displayedQuery && !$("#details").open && getEntryState().detailsId) history.back();
}
