// The entry point: binds the page's event handlers.

import { setApiKey } from "./api.js";
import { $ } from "./dom.js";
import { getQuery, storeImage } from "./history.js";
import { info, leaveDetailsEntry, loadEntry, loadNextPage, navigate, refreshInfo } from "./results.js";
import { restoreEntry, saveScrollPosition } from "./results.js";
import { showToast } from "./view.js";

const DEBOUNCE_MS = 200;
const INFO_POLL_INTERVAL_MS = 5000;

let inputTimer = 0;
let scrollTimer = 0;
// The query that typing last produced without Enter, as JSON, and whether that edit only deleted characters.
let draft = null;

function debounceInput(callback) {
  clearTimeout(inputTimer);
  inputTimer = setTimeout(callback, DEBOUNCE_MS);
}

// Keystrokes that extend a draft share its history entry. Deleting or replacing its text starts a new one.
function searchTypedText(isSubmitted) {
  clearTimeout(inputTimer);
  const text = $("#text").value.trim();
  if (info && !info.queries.includes("text")) return navigate({ id: text });
  const previous = getQuery();
  const isDraft = draft?.query === JSON.stringify(previous);
  if (text === previous.text && !previous.id && !isSubmitted) return;
  navigate({ text, id: "" }, { replace: isDraft && (draft.isDeletion || text.startsWith(previous.text)) });
  draft = isSubmitted ? null : { query: JSON.stringify(getQuery()), isDeletion: previous.text.startsWith(text) };
}

function searchImage(file) {
  if (!file) return;
  clearTimeout(inputTimer);
  navigate({ imageKey: storeImage(file), text: $("#text").value.trim(), id: "" });
}

function addTypedLabel() {
  const [label, { labels }] = [$("#label").value.trim(), getQuery()];
  $("#label").value = "";
  if (label && !labels.includes(label)) navigate({ labels: [...labels, label] });
}

function restoreSearchBox() {
  clearTimeout(inputTimer);
  draft = null;
  $("#text").value = getQuery().text;
}

function pollInfo() {
  // A failed poll is ignored: the next search reports the error.
  if (info && !document.hidden) refreshInfo().catch(() => {});
}

function bindSubmit(selector, handler) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    handler();
  };
}

bindSubmit("#query", () => searchTypedText(true));
bindSubmit("#label-form", addTypedLabel);
bindSubmit("#negative-form", () => navigate({ negative_text: $("#negative").value.trim() }));
bindSubmit("#unlock", () => {
  setApiKey($("#key").value.trim());
  loadEntry();
});
$("#text").oninput = () => {
  if (info?.queries.includes("text") ?? true) debounceInput(() => searchTypedText(false));
};
$("#label").onchange = () => info?.labels.includes($("#label").value) && addTypedLabel();
$("#negative").onchange = () => $("#negative-form").requestSubmit();
$("#focus").oninput = () => debounceInput(() => navigate({ focus: $("#focus").value }, { replace: true }));
$("#target").onchange = ({ target: { value } }) => navigate({ target: value === "all" ? "" : value });
$("#group").onchange = () => navigate({ group_by: $("#group").value });
$("#choose").onclick = () => $("#file").click();
$("#file").onchange = () => {
  searchImage($("#file").files[0]);
  $("#file").value = "";
};
$("#example-remove").onclick = () => {
  navigate({ id: "", imageKey: "" });
  $("#text").focus();
};
$("#more").onclick = loadNextPage;
$("#toast button").onclick = () => showToast("");
$("#details").onclose = leaveDetailsEntry;
$("#details").onclick = (event) => {
  // The content has its own element, so the dialog itself is the target only on the backdrop.
  if (event.target === $("#details")) $("#details").close();
};

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input:not([type=range], [type=radio])")) return;
  event.preventDefault();
  $("#text").focus();
  $("#text").select();
});
addEventListener("paste", (event) => searchImage(event.clipboardData.files[0]));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("#drop").hidden = false;
});
$("#drop").ondragleave = () => ($("#drop").hidden = true);
addEventListener("drop", (event) => {
  $("#drop").hidden = true;
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  searchImage(event.dataTransfer.files[0]);
});
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(saveScrollPosition, DEBOUNCE_MS);
});
addEventListener("beforeunload", saveScrollPosition);
addEventListener("popstate", () => {
  restoreSearchBox();
  restoreEntry();
});
addEventListener("visibilitychange", pollInfo);
setInterval(pollInfo, INFO_POLL_INTERVAL_MS);

const wideLayout = matchMedia("(min-width: 800px)");
wideLayout.onchange = () => ($("#panel").open = wideLayout.matches);
wideLayout.onchange();
restoreSearchBox();
loadEntry();
