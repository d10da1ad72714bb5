// Elements, and how figures are written. Strings only ever become text nodes, never markup.

export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (n) => (n < 1e6 ? whole(n) : compact.format(n));
export const counted = (n, word) => `${count(n)}\u00a0${word}`;
export const plural = (n, noun) => counted(n, n === 1 ? noun : `${noun}s`);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const sum = (numbers) => numbers.reduce((a, b) => a + (b ?? 0), 0);
const date = (at) => new Date(at * 1000);
export const clock = (at, timeStyle = "medium") => date(at).toLocaleTimeString([], { timeStyle });
export const moment = (at) => date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
export const empty = (text) => el("p.empty", text);

export function money(usd) {
  const digits = usd > 0 && usd < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return usd.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

export function duration(s) {
  if (s < 1) return `${whole(s * 1000)} ms`;
  if (s < 60) return `${Number(s.toFixed(s < 10 ? 1 : 0))} s`;
  return s < 5400 ? `${whole(s / 60)} min` : `${whole(s / 3600)} h`;
}

// A click looks the value up.
export function link(by, value, text = by === "fingerprint" ? value.slice(0, 10) : value) {
  const button = el("button.link", text);
  Object.assign(button.dataset, { by, value });
  return button;
}

// `columns` maps each heading to its class.
export function table(name, columns, rows) {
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
