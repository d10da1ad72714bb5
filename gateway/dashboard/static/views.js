// From the gateway's JSON to each part of the page.

import { clock, count, counted, duration, el, empty, joined, link } from "./elements.js";
import { moment, money, plural, sum, table } from "./elements.js";

export function cluster({ cluster: { workers, flights, waiters, unserved, kafka_is_down } }) {
  if (kafka_is_down) return "Workers cannot be heard";
  const counts = [plural(workers, "worker"), plural(flights, "flight"), plural(waiters, "waiter")];
  return joined(...counts, unserved && `${count(unserved)} waiting in Kafka`);
}

export function warning({ cluster, loading, behind_s, now }) {
  if (cluster.kafka_is_down) {
    const since = cluster.kafka_heard_at && ` for ${duration(now - cluster.kafka_heard_at)}`;
    return `Kafka is down, or cannot be reached. Nothing has come from it${since || ""}.`;
  }
  if (!cluster.serving) {
    const where = cluster.workers ? "Some partitions have no worker" : "No worker is running";
    return `${where}. Requests and jobs waiting in Kafka: about ${count(cluster.unserved)}.`;
  }
  if (loading) return "Reading the audit topic. The figures are not complete yet.";
  return behind_s > 10 ? `These figures are ${duration(behind_s)} behind.` : "";
}

// For a cluster that has had no request in this time.
export function welcome({ totals, cluster, loading, needs_keys, model }) {
  if (totals.requests || totals.calls || cluster.waiters || cluster.unserved || loading) return [];
  const base = new URL(".", location.href).href;
  const body = JSON.stringify({ model: model || "YOUR-MODEL", prompt: "Say hello" });
  const key = needs_keys ? ' -H "Authorization: Bearer $YOUR_TENANT_KEY"' : "";
  return [
    el("h2", "Send a request"),
    el("p", "The base URL for an OpenAI client is ", el("code", `${base}v1`), ". Or try:"),
    el("pre", `curl '${base.replaceAll("'", "%27")}model'${key} -d '${body}'`),
  ];
}

export function totals({ totals: t, priced }) {
  const { called = 0, joined: together = 0, cached = 0, error, expired, shed, ...rest } = t.results;
  const failed = sum([error, expired, shed]);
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
  const others = Object.entries(rest).map(([result, n]) => n && counted(n, result));
  const served = joined(counted(called + together + cached, "answered"), ...others);
  const failures = link("failure", "*", counted(failed, "failed"));
  const shared = joined(counted(together, "joined"), counted(cached, "cached"));
  const merged = t.merged_calls >= 1 && `${count(t.merged_calls)} more by merging`;
  return [
    tile("Requests", count(t.requests), failed ? [served, " · ", failures] : served),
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

const TROUBLES = {
  down: ["bad", "Down"],
  refused: ["bad", "Its key refused"],
  stalled: ["bad", "Stalled"],
  failing: ["bad", "Failing"],
  throttled: ["warn", "Throttled"],
  full: ["warn", "At its limit"],
};

// Only workers know what waits, and how the routes are.
const isHeard = (cluster) => cluster.workers && !cluster.kafka_is_down;

export function routeState({ trouble, spent, exhausted, paused_s, tried_at }, { now, cluster }) {
  const left = duration(Math.ceil(paused_s));
  if (spent) return el("span.state.bad", "Spent for today");
  if (!isHeard(cluster)) return el("span.state.hint", "Not known");
  if (exhausted && paused_s) return el("span.state.bad", `Spent; next try in ${left}`);
  if (!trouble) return el(`span.state.${paused_s ? "warn" : "good"}`, paused_s ? "Paused" : "Open");
  const [tone, name] = TROUBLES[trouble.kind];
  const ago = (at) => duration(Math.max(1, Math.round(now - at)));
  const details = joined(
    `since ${clock(trouble.since)}`,
    paused_s && `paused for ${left}`,
    tone === "bad" && `last tried ${ago(tried_at)} ago`,
  );
  // With nothing to send, nobody knows whether it has recovered.
  const isOld = trouble.kind !== "stalled" && now - trouble.at > 10;
  const title = isOld ? `${name} when last tried` : `${name} for ${ago(trouble.since)}`;
  return [el(`span.state.${tone}`, title), " ", el("span.hint", details)];
}

export function routes({ routes, now, cluster }) {
  const daily = routes.some((each) => each.limits.rpd || each.limits.usd_per_day);
  const columns = { Route: "long", State: "", "Calls a minute": "", "Tokens a minute": "" };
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
      routeState(each, { now, cluster }),
      against(each.calls, "rpm"),
      against(each.tokens, "tpm"),
      ...(daily ? [today.length ? today : "–"] : []),
      against(each.running, "max_concurrency"),
      isHeard(cluster) ? count(each.waiting) : "–",
    ];
  });
  return table("table.stacked", columns, rows);
}

export function tenants({ tenants, tenant_count, priced, cluster }) {
  const rows = tenants.map((each) => [
    el("b", each.name),
    isHeard(cluster) ? count(each.waiting) : "–",
    joined(count(each.requests), each.failed && counted(each.failed, "failed")),
    ...[0, 1, 2].map((i) => (each.percentiles_s.length ? duration(each.percentiles_s[i]) : "–")),
    ...[each.usd, each.saved_usd].map((usd) => (priced || usd ? money(usd) : "–")),
    each.budget_usd === null ? "–" : usage(each.budget_used, each.budget_usd, money),
  ]);
  const names = ["Waiting", "Requests", "p50", "p95", "p99", "Spent", "Saved", "Budget"];
  const columns = { Tenant: "long", ...Object.fromEntries(names.map((name) => [name, ""])) };
  const hidden = tenant_count - tenants.length;
  const rest = hidden ? [empty(`${count(hidden)} more have less waiting, or fewer requests.`)] : [];
  return [table("table.stacked", columns, rows), ...rest];
}

export function failures({ failures }) {
  if (!failures.length) return empty("None in this time.");
  const rows = failures.map(({ code, count: n, at, message }) => [
    link("failure", code),
    count(n),
    moment(at),
    message,
  ]);
  return table("table.stacked", { Code: "", Requests: "", Latest: "", "Its reason": "long" }, rows);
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
  const columns = { Pipeline: "text", State: "long", "Unread in the source": "", "In progress": "" };
  return table("table.stacked", columns, rows);
}

export function hot({ hot }) {
  if (!hot.length) return empty("Nothing has been shared in this time.");
  const rows = hot.map((key) => [
    [link("fingerprint", key.fingerprint), " ", el("span.hint", joined(key.tenant, key.model))],
    count(key.count),
    count(key.tokens),
  ]);
  return table("table", { Fingerprint: "text", Shared: "number", "Tokens avoided": "number" }, rows);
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
  const rows = letters.map(({ number, at, kind, tenant, reason, caller, id, redriven_at }) => [
    String(number),
    [moment(at), redriven_at && el("div.good", `Redriven at ${clock(redriven_at)}`)],
    kind,
    joined(tenant, caller) || "–",
    id ? link("id", id, id.length > 64 ? `${id.slice(0, 63)}…` : id) : "–",
    [el("code.bad", reason.code), " ", reason.message],
  ]);
  const columns = { Id: "", Time: "", Kind: "", Caller: "text", Request: "text", Reason: "long" };
  const hint = `${count(totals.dead_letters)} in this time. To list them, or send one again by its id: `;
  return [el("p.hint", hint, el("code", "carpool dlq")), table("table.stacked", columns, rows)];
}
