// Asks the gateway for the cluster's state while the page is visible, and for look-ups.

import { clock, duration, empty, moment } from "./elements.js";
import { found } from "./stories.js";
import * as views from "./views.js";

const POLL_MS = 2000;
// The gateway answers for its state within 3 s, and stops a search after 30 s.
const PATIENCE_MS = { state: 5000, "look-up": 40_000 };
const PARTS = "cluster welcome totals chart routes tenants failures pipelines hot unshared".split(" ");
const HINTS = {
  id: "As in x-request-id",
  caller: "A caller, or its start and *",
  fingerprint: "A fingerprint, or its start",
  failure: "An error's code, or * for any",
};
const $ = (selector) => document.querySelector(selector);
const running = new Map();
let timer;
let latest; // The last state that came.

// A new question takes the place of the last one on its path, whose answer would be out of date.
async function ask(path, query) {
  running.get(path)?.abort();
  running.set(path, new AbortController());
  const key = sessionStorage.getItem("carpool-key");
  const response = await fetch(`dashboard/${path}?${new URLSearchParams(query)}`, {
    headers: key ? { authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.any([running.get(path).signal, AbortSignal.timeout(PATIENCE_MS[path])]),
  });
  const body = await response.json();
  if (response.ok) return body;
  const asksForKey = response.status === 401 && body.can_sign_in !== false;
  throw Object.assign(new Error(body.error.message), { status: response.status, asksForKey });
}

const reason = (error) => (error.status ? error.message : "The gateway is not answering.");

// What has not changed is left alone, so that a selection in it survives. The focus always does.
function show(selector, content) {
  const place = $(selector);
  const next = place.cloneNode();
  next.append(...[content].flat());
  if (next.isEqualNode(place)) return;
  const focused = place.contains(document.activeElement) && document.activeElement.dataset;
  place.replaceChildren(...next.childNodes);
  if (!focused) return;
  const isSame = ({ dataset }) => dataset.by === focused.by && dataset.value === focused.value;
  place.tabIndex = -1; // If its row has gone, the next Tab goes on from here.
  ([...place.querySelectorAll(".link")].find(isSame) ?? place).focus({ preventScroll: true });
}

function notify(text) {
  show("#notice", text);
  $("#notice").hidden = !text;
}

function render(state) {
  latest = state;
  notify(views.warning(state));
  for (const name of PARTS) show(`#${name}`, views[name](state));
  $("#welcome").hidden = !$("#welcome").hasChildNodes();
  $("#pipelines").parentElement.hidden = !state.pipelines.length;
  show("#dead-letters", views.deadLetters(state));
  show("#step", `Each bar is ${duration(state.step_s)}`);
  show("#since", `Since ${moment(state.since)}`);
  $("main").classList.toggle("stale", state.cluster.kafka_is_down);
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
    if (error.asksForKey) {
      notify("");
      show("#refusal", error.message);
      lock(true);
      return $("#key").select();
    }
    notify(`${reason(error)}${latest ? ` These figures are from ${clock(latest.now)}.` : ""}`);
    $("main").classList.add("stale");
  }
  timer = setTimeout(poll, POLL_MS);
}

async function lookUp() {
  show("#found", empty("Searching the audit topic…"));
  try {
    const query = { [$("#by").value]: $("#wanted").value.trim() };
    show("#found", found(await ask("look-up", query), latest));
  } catch (error) {
    if (error.name !== "AbortError") show("#found", empty(reason(error)));
  }
}

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("visibilitychange", poll);
$("#span").addEventListener("change", () => {
  history.replaceState(null, "", `#${$("#span").value}`);
  poll();
});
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
for (const option of $("#span").options) option.selected ||= `#${option.value}` === location.hash;
poll();
