// Asks the manager for its overview again and again, and shows it.

import { Charts } from "./charts.js";
import { element, length, moment, timeOfDay, update } from "./format.js";
import { ask } from "./manager.js";
import { GPU_COLUMNS, JOB_COLUMNS, LEASE_COLUMNS, Table, showTiles } from "./tables.js";

const POLL_MS = 2000;
const REPLAY_POLL_MS = 500;
const OVERDUE_MS = 3000;
const TIMEOUT_MS = 30_000;
const SPANS_IN_DAYS = [1 / 96, 1 / 12, 1 / 4, 1, 2];
const SHORTEST_SPAN_S = 15;
const REFUSED =
  "This page needs a read-only token, and has none that is valid. Open the link that `ebbtide dashboard` prints now.";

const find = (selector) => document.querySelector(selector);
const chosen = new URLSearchParams(location.search);
const charts = new Charts(find("#charts"));
const tables = Object.entries({ jobs: JOB_COLUMNS, leases: LEASE_COLUMNS, gpus: GPU_COLUMNS }).map(
  ([name, columns]) => new Table(name, columns, chosen, choose),
);
let daysShown = SPANS_IN_DAYS.find((days) => days * 24 === Number(chosen.get("hours"))) ?? 1;
let view, timer, request;
let isReplayOver = false;

// What differs from the defaults.
function choices() {
  const all = [...tables.flatMap((table) => table.choices()), ["hours", daysShown * 24, 24]];
  const changed = all.filter(([, value, usual]) => value !== usual);
  return new URLSearchParams(changed.map(([key, value]) => [key, value]));
}

// The address holds the choices, so that a reload keeps them.
function choose() {
  const address = Object.assign(new URL(location), { search: choices() });
  history.replaceState(null, "", address);
  refresh();
}

function notify(text, isAlarm = true) {
  const notice = find("#trouble");
  // A screen reader reads an alert out each time that it is written.
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
  notice.classList.toggle("calm", !isAlarm);
  find("main").classList.toggle("outdated", Boolean(text) && isAlarm);
}

const age = () => (view ? ` What you see is from ${moment(view.now)}.` : "");

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  const overdue = setTimeout(() => notify(`The manager does not answer.${age()}`), OVERDUE_MS);
  try {
    const bounded = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]);
    view = await ask(`overview?${choices()}`, bounded);
    isReplayOver = false;
    find("main").hidden = !view;
    notify(view ? "" : REFUSED);
  } catch (error) {
    if (signal.aborted) return;
    // A TypeError means that nothing listens.
    isReplayOver = error instanceof TypeError && Boolean(view?.is_replay);
    const cause = error.name === "Error" ? ` (${error.message.trim()})` : "";
    if (isReplayOver) notify(`The replay has ended.${age()}`, false);
    else notify(`The manager does not answer${cause}.${age()}`);
  } finally {
    clearTimeout(overdue);
  }
  if (!document.hidden) timer = setTimeout(refresh, view?.is_replay ? REPLAY_POLL_MS : POLL_MS);
  if (view) show();
}

function show() {
  const remarks = [
    view.is_simulated && "simulated GPUs",
    view.is_replay && `a day replayed in ${length(view.day)}`,
  ];
  update(
    find("#remarks"),
    remarks.filter(Boolean).map((text) => element("span", "tag remark", text)),
  );
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  find("#clock").textContent = `${timeOfDay(view.now, true)} ${zone}`;
  const warnings = isReplayOver ? [] : view.warnings;
  find("#warnings").hidden = warnings.length === 0;
  update(
    find("#warnings"),
    warnings.map((warning) => element("li", "", warning)),
  );
  document.title = warnings.length ? `(${warnings.length}) Ebbtide` : "Ebbtide";
  find("#version").textContent = view.version;
  find("#replay-note").hidden = !view.is_replay;
  showTiles(find("#tiles"), view);
  find("#leases").hidden = !view.has_leases;
  for (const table of tables) table.show(view);
  const isOffered = (days) => days >= 1 || days === daysShown || view.day * days >= SHORTEST_SPAN_S;
  update(
    find("#span"),
    SPANS_IN_DAYS.filter(isOffered).map((days) => new Option(length(view.day * days), days)),
  );
  find("#span").value = daysShown;
  showCharts();
}

function showCharts() {
  if (view) charts.show(view, daysShown, isReplayOver);
}

find("#span").addEventListener("change", ({ target }) => {
  daysShown = Number(target.value);
  showCharts();
  choose();
});
addEventListener("resize", showCharts);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
