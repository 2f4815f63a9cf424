// The HTTP client. Paths are relative, so that the page also works under a path prefix.

const KEY_STORAGE_NAME = "xmr-key";

export const getApiKey = () => sessionStorage.getItem(KEY_STORAGE_NAME);
export const setApiKey = (key) => sessionStorage.setItem(KEY_STORAGE_NAME, key);
export const getImageUrl = (item) => item.image_url && `.${item.image_url}`;

export function createHttpError(status, message) {
  return Object.assign(new Error(message), { status });
}

async function fetchJson(path, options = {}) {
  // A header value holds one byte per character, and fetch throws on any other.
  const key = String.fromCharCode(...new TextEncoder().encode(getApiKey() ?? ""));
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw createHttpError(response.status, body?.error?.message ?? `The server returned ${response.status}.`);
}

// Appends each field to a FormData or URLSearchParams. An array repeats its name, and an empty value is omitted.
export function appendFields(container, fields) {
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value) container.append(name, value);
  }
  return container;
}

export const fetchInfo = (signal) => fetchJson("info", { signal });
export const fetchItem = (id, signal) => fetchJson(`items/${encodeURIComponent(id)}`, { signal });

export function fetchSearch(fields, signal) {
  return fetchJson("search", { method: "POST", body: appendFields(new FormData(), fields), signal });
}

export function fetchSample(fields, signal) {
  return fetchJson(`sample?${appendFields(new URLSearchParams(), fields)}`, { signal });
}
