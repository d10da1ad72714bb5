// From the gateway's JSON to elements. Strings only ever become text nodes, never markup.

function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (n) => (n < 1e6 ? whole(n) : compact.format(n));
const counted = (n, word) => `${count(n)}\u00a0${word}`;
const plural = (n, noun) => counted(n, n === 1 ? noun : `${noun}s`);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const sum = (numbers) => numbers.reduce((a, b) => a + (b ?? 0), 0);
const date = (at) => new Date(at * 1000);
const clock = (at, timeStyle = "medium") => date(at).toLocaleTimeString([], { timeStyle });
export const empty = (text) => el("p.empty", text);

function money(usd) {
  const digits = usd > 0 && usd < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return usd.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

export function duration(s) {
  if (s < 1) return `${whole(s * 1000)} ms`;
  if (s < 60) return `${Number(s.toFixed(s < 10 ? 1 : 0))} s`;
  return s < 5400 ? `${whole(s / 60)} min` : `${whole(s / 3600)} h`;
}

// A click looks the value up.
function link(by, value) {
  const button = el("button.link", by === "fingerprint" ? value.slice(0, 10) : value);
  Object.assign(button.dataset, { by, value });
  return button;
}

// `columns` maps each heading to its class.
function table(name, columns, rows) {
  const headings = Object.keys(columns);
  const cell = (tag, i, content) => {
    const element = el([tag, columns[headings[i]]].filter(Boolean).join("."), content);
    element.dataset.label = headings[i];
    return element;
  };
  const line = (tag, cells) => el("tr", cells.map((content, i) => cell(tag, i, content)));
  const body = el("tbody", rows.map((row) => line("td", row)));
  return el(name, el("thead", line("th", headings)), body);
}

export function cluster({ cluster: { workers, flights, waiters } }) {
  return joined(plural(workers, "worker"), plural(flights, "flight"), plural(waiters, "waiter"));
}

export function totals({ totals: t, priced }) {
  const { called = 0, joined: together = 0, cached = 0, ...rest } = t.results;
  const failed = sum([rest.error, rest.expired, rest.shed]);
  const tokens = t.tokens_in + t.tokens_out;
  const known = priced || t.usd || t.avoided_usd;
  const causes = Object.entries(t.saved_usd).filter(([, usd]) => usd);
  const spent = joined(
    `${money(t.usd)} spent`,
    ...causes.map(([cause, usd]) => `${money(usd)} ${cause}`),
    t.estimated_calls && `${count(t.estimated_calls)} estimated`,
    t.unpriced_calls && `${count(t.unpriced_calls)} with no price`,
  );
  const tile = (title, figure, note) =>
    el("div.card", el("dt", title), el("dd.figure", figure), el("dd.hint", note));
  const served = counted(called + together + cached, "answered");
  const shared = joined(counted(together, "joined"), counted(cached, "cached"));
  const merged = t.merged_calls >= 1 && `${count(t.merged_calls)} more by merging`;
  return [
    tile("Requests", count(t.requests), joined(served, failed && counted(failed, "failed"))),
    tile("Provider calls", count(t.calls), `${count(t.throttled)} answered with 429`),
    tile("Calls avoided", count(t.avoided_calls), joined(shared, merged)),
    tile("Tokens avoided", count(t.avoided_tokens), `${count(tokens)} used`),
    known
      ? tile("Cost avoided", money(sum(Object.values(t.saved_usd))), spent)
      : tile("Cost avoided", "–", "Set [prices] to see it"),
  ];
}

export function chart({ series, start, step_s, loading }) {
  const peak = Math.max(...series.flat());
  // A round top whose half is a whole number too.
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  const top = [1, 2, 3, 4, 6, 8, 10].map((n) => n * unit).find((n) => n >= peak && n % 2 === 0);
  const bar = (name, n) => {
    const element = el(`i.${name}`);
    element.style.height = `max(2px, ${(100 * n) / top}%)`;
    return n > 0 && element;
  };
  const bars = series.map(([requests, calls], i) => {
    const column = el("div", bar("requests", requests), bar("calls", calls));
    const figures = `${plural(requests, "request")}, ${plural(calls, "provider call")}`;
    column.title = `${clock(start + i * step_s)}: ${figures}`;
    return column;
  });
  const none = !peak && !loading && el("p.hint", "No requests in this time. New ones appear here.");
  const middle = start + (series.length * step_s) / 2;
  const times = [clock(start, "short"), clock(middle, "short"), "now"];
  return el(
    "div.chart",
    el("div.scale", [top, top / 2, 0].map((n) => el("span", count(n)))),
    el("div.bars", bars, none),
    el("div.times", times.map((text) => el("span", text))),
  );
}

function usage(used, limit, format = count) {
  if (!limit) return format(used);
  const fill = el("i");
  fill.style.width = `${Math.min(100, (100 * used) / limit)}%`;
  return el("div", `${format(used)} of ${format(limit)}`, el("div.meter", fill));
}

function state({ down, exhausted, paused_s, calls_today, usd_today }, limits) {
  if (down) return el("span.state.bad", "Down");
  if (calls_today >= (limits.rpd ?? Infinity) || usd_today >= (limits.usd_per_day ?? Infinity)) {
    return el("span.state.bad", "Spent for today");
  }
  if (!paused_s) return el("span.state.good", "Open");
  const left = duration(Math.ceil(paused_s));
  if (exhausted) return el("span.state.bad", `Spent; next try in ${left}`);
  return el("span.state.warn", `Paused for ${left}`);
}

export function routes({ routes }) {
  const daily = routes.some((each) => each.limits.rpd || each.limits.usd_per_day);
  const columns = { Route: "long", State: "short", "Calls a minute": "", "Tokens a minute": "" };
  Object.assign(columns, daily && { Today: "" }, { Running: "", Waiting: "" });
  const rows = routes.map(({ limits, ...each }) => {
    const against = (used, name) =>
      each.learnt.includes(name)
        ? [usage(used, limits[name]), el("span.hint", "learnt")]
        : usage(used, limits[name]);
    const today = [
      limits.rpd &&
        (each.learnt.includes("rpd")
          ? el("span.hint", `${count(limits.rpd)} calls, learnt`)
          : usage(each.calls_today, limits.rpd)),
      limits.usd_per_day && usage(each.usd_today, limits.usd_per_day, money),
    ].filter(Boolean);
    return [
      [el("b", each.route), " ", el("span.hint", each.model)],
      state(each, limits),
      against(each.calls, "rpm"),
      against(each.tokens, "tpm"),
      ...(daily ? [today.length ? today : "–"] : []),
      against(each.running, "max_concurrency"),
      count(each.waiting),
    ];
  });
  return table("table.stacked", columns, rows);
}

export function pipelines({ pipelines }) {
  if (!pipelines.length) return empty("None is running.");
  const rows = pipelines.map(({ name, unread, unfinished, problem }) => [
    el("b", name),
    problem
      ? el("span.bad", problem)
      : el("span.state.good", unread + unfinished ? "Working" : "Up to date"),
    count(unread),
    count(unfinished),
  ]);
  const columns = { Pipeline: "", State: "long", "Unread in the source": "", "In progress": "" };
  return table("table.stacked", columns, rows);
}

export function hot({ hot }) {
  if (!hot.length) return empty("Nothing has been shared in this time.");
  const rows = hot.map((key) => [
    [link("fingerprint", key.fingerprint), " ", el("span.hint", joined(key.tenant, key.model))],
    count(key.count),
    count(key.tokens),
  ]);
  return table("table", { Fingerprint: "", Shared: "number", "Tokens avoided": "number" }, rows);
}

export function unshared({ unshared }) {
  if (!unshared.length) return empty("None in this time.");
  const example = (key) => {
    const about = joined(key.tenant, key.model, plural(key.count, "duplicate"));
    return el("p", link("fingerprint", key.fingerprint), " ", el("span.hint", about));
  };
  return unshared.map(({ reason, why, count: n, keys }) => {
    const title = el("p", el("b", plural(n, "duplicate")), " ", el("code.warn", reason));
    return el("article", title, el("p", why), keys.map(example));
  });
}

export function deadLetters({ dead_letters: letters, totals }) {
  if (!letters.length) return empty("None in this time.");
  const rows = letters.map(({ at, kind, tenant, reason, caller, id }) => [
    clock(at),
    kind,
    joined(tenant, caller) || "–",
    id ? link("id", id) : "–",
    [el("code.bad", reason.code), " ", reason.message],
  ]);
  const columns = { Time: "short", Kind: "short", Caller: "", Request: "", Reason: "long" };
  const hint = `${count(totals.dead_letters)} in this time. To list them or send them again: `;
  return [el("p.hint", hint, el("code", "carpool dlq")), table("table.stacked", columns, rows)];
}

function story({ record: r, requests, more }) {
  const request = ({ id, caller, result, key_name, traceparent }) => [
    el(r.error ? "span.bad" : "span.good", result),
    " ",
    el("code", id),
    ` from ${caller}`,
    el("span.hint", key_name && ` · key ${key_name}`, traceparent && ` · trace ${traceparent}`),
  ];
  const attempt = (a) =>
    joined(
      `${a.result} ${a.status || ""}`,
      a.route,
      `waited ${duration(a.waited_s)}`,
      `took ${duration(a.took_s ?? 0)}`,
      a.inputs > 1 && `in a batch of ${count(a.inputs)}`,
    );
  const used = `${count(r.tokens_in ?? 0)} in, ${count(r.tokens_out ?? 0)} out`;
  const facts = {
    Requests: requests.length && [...requests.map(request), more && `and ${count(more)} more`],
    Error: r.error && [`${r.error.code}: ${r.error.message}`],
    Fingerprint: r.fingerprint && [link("fingerprint", r.fingerprint)],
    Flight: r.flight && [joined(r.flight, r.action, r.action && plural(r.joined ?? 0, "waiter"))],
    "Not shared": r.unshared && [r.unshared],
    Attempts: r.attempts?.map(attempt),
    Validation: r.validation && [r.validation],
    Tokens: (r.tokens_in || r.tokens_out) && [joined(used, r.usd && money(r.usd))],
  };
  const lines = (values) => el("dd", values.filter(Boolean).map((value) => el("div", value)));
  const about = el("span.hint", joined(r.tenant, r.route, r.model, r.url));
  const known = Object.entries(facts).filter(([, values]) => values);
  const list = el("dl", known.flatMap(([name, values]) => [el("dt", name), lines(values)]));
  return el("article", el("p", el("b", date(r.at).toLocaleString()), " ", about), list);
}

export function found({ stories, note }) {
  return [note && empty(note), ...stories.map(story)].filter(Boolean);
}
