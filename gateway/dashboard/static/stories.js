// What a look-up has found.

import { count, duration, el, empty, joined, link, moment, money, plural } from "./elements.js";
import { routeState } from "./views.js";

function article(at, about, facts) {
  const lines = (values) => el("dd", values.filter(Boolean).map((value) => el("div", value)));
  const known = Object.entries(facts).filter(([, values]) => values);
  const list = el("dl", known.flatMap(([name, values]) => [el("dt", name), lines(values)]));
  return el("article", el("p", el("b", moment(at)), " ", el("span.hint", about)), list);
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
  return article(r.at, joined(r.tenant, r.route, r.model, r.url), facts);
}

function waiting({ id, caller, tenant, route, model, sent_at, deadline }, state) {
  const own = state?.routes.find((each) => each.route === route && each.model === model);
  const isServed = state?.cluster.serving ?? true;
  const queue = own && isServed ? ` · ${count(own.running)} running, ${count(own.waiting)} waiting` : "";
  return article(sent_at, joined(tenant, route, model), {
    Request: [[el("span.warn", "still waiting"), " ", el("code", id), ` from ${caller}`]],
    Deadline: [moment(deadline)],
    Workers: !isServed && ["Some partitions have no worker"],
    "Its route": own && [[routeState(own, state), queue].flat()],
  });
}

// `state` is the cluster's latest.
export function found({ stories, note, ...rest }, state) {
  return [empty(note), ...rest.waiting.map((each) => waiting(each, state)), ...stories.map(story)];
}
