// Asks the gateway for the cluster's state while the page is visible, and for look-ups.

import * as views from "./views.js";

const POLL_MS = 2000;
const HINTS = {
  id: "As in x-request-id",
  caller: "A caller, or its start and *",
  fingerprint: "A fingerprint, or its start",
};
const $ = (selector) => document.querySelector(selector);
const running = new Map();
let timer;

// A new question takes the place of the last one on its path, whose answer would be out of date.
async function ask(path, query) {
  running.get(path)?.abort();
  running.set(path, new AbortController());
  const key = sessionStorage.getItem("carpool-key");
  const response = await fetch(`dashboard/${path}?${new URLSearchParams(query)}`, {
    headers: key ? { authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.any([running.get(path).signal, AbortSignal.timeout(60_000)]),
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

const reason = (error) => (error.status ? error.message : "The gateway is not answering.");

// What has not changed is left alone, so that a selection or the focus in it survives.
function show(selector, content) {
  const place = $(selector);
  const next = place.cloneNode();
  next.append(...[content].flat());
  if (!next.isEqualNode(place)) place.replaceChildren(...next.childNodes);
}

function notify(text) {
  show("#notice", text);
  $("#notice").hidden = !text;
}

function warning({ cluster, loading, behind_s }) {
  if (cluster.kafka_is_down) return "Kafka is not accepting requests.";
  if (!cluster.serving) return "Some partitions have no worker. Their requests wait in Kafka.";
  if (loading) return "Reading the audit topic. The figures are not complete yet.";
  return behind_s > 10 ? `These figures are ${views.duration(behind_s)} behind.` : "";
}

function render(state) {
  notify(warning(state));
  for (const name of ["cluster", "totals", "chart", "routes", "pipelines", "hot", "unshared"]) {
    show(`#${name}`, views[name](state));
  }
  $("#pipelines").parentElement.style.display = state.pipelines.length ? "" : "none";
  show("#dead-letters", views.deadLetters(state));
  show("#step", `Each bar is ${views.duration(state.step_s)}`);
  $("main").classList.remove("stale");
}

function lock(locked) {
  $("#sign-in").hidden = !locked;
  $("main").hidden = $("#span").hidden = $("#cluster").hidden = locked;
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  try {
    render(await ask("state", { span_s: $("#span").value }));
    lock(false);
  } catch (error) {
    if (error.name === "AbortError") return;
    if (error.status === 401) {
      notify("");
      show("#refusal", error.message);
      lock(true);
      return $("#key").select();
    }
    notify(reason(error));
    $("main").classList.add("stale");
  }
  timer = setTimeout(poll, POLL_MS);
}

async function lookUp() {
  show("#found", views.empty("Searching the audit topic…"));
  try {
    const query = { [$("#by").value]: $("#wanted").value.trim() };
    show("#found", views.found(await ask("look-up", query)));
  } catch (error) {
    if (error.name !== "AbortError") show("#found", views.empty(reason(error)));
  }
}

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("visibilitychange", poll);
$("#span").addEventListener("change", poll);
$("#by").addEventListener("change", () => ($("#wanted").placeholder = HINTS[$("#by").value]));
$("#look-up").addEventListener("submit", lookUp);
$("#sign-in").addEventListener("submit", () => {
  sessionStorage.setItem("carpool-key", $("#key").value.trim());
  poll();
});
$("main").addEventListener("click", ({ target }) => {
  if (!target.matches(".link")) return;
  $("#by").value = target.dataset.by;
  $("#wanted").value = target.dataset.value;
  lookUp().then(() => $("#look-up").scrollIntoView({ behavior: "smooth" }));
});
poll();
