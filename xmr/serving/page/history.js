// The URL holds the query, so that it can be shared. `history.state` holds the rest of an entry:
// imageKey, resultCount, scrollY and detailsId.

import { appendFields } from "./api.js";

const PARAMETERS = ["text", "id", "target", "focus", "filter", "negative_text", "group_by"];
const imagesByKey = new Map(); // query images, which do not survive a reload

history.scrollRestoration = "manual"; // the results load after the browser would restore it

export const getEntryState = () => history.state ?? {};

export function updateEntryState(changes) {
  history.replaceState({ ...history.state, ...changes }, "");
}

export function pushEntryState(changes) {
  updateEntryState({ scrollY });
  history.pushState({ ...history.state, ...changes }, "");
}

export function storeImage(file) {
  const key = `${Date.now()}-${imagesByKey.size}`;
  imagesByKey.set(key, file);
  return key;
}

export const getImage = (query) => imagesByKey.get(query.imageKey);

export function getQuery() {
  const parameters = new URLSearchParams(location.search);
  return {
    ...Object.fromEntries(PARAMETERS.map((name) => [name, parameters.get(name)?.trim() ?? ""])),
    labels: parameters.getAll("labels"),
    imageKey: getEntryState().imageKey ?? "",
  };
}

// Applies `changes` to the query. A query equal to the current one never adds an entry.
export function changeQuery(changes, { replace = false } = {}) {
  const query = { ...getQuery(), ...changes };
  const { imageKey, ...fields } = query;
  const parameters = appendFields(new URLSearchParams(), fields);
  const url = `./${parameters.size ? "?" : ""}${parameters}`;
  if (replace || JSON.stringify(query) === JSON.stringify(getQuery())) {
    history.replaceState({ imageKey }, "", url);
  } else {
    updateEntryState({ scrollY });
    history.pushState({ imageKey }, "", url);
  }
}
