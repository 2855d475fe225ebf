// Asks the manager for its overview again and again, and shows it.

import { Charts } from "./charts.js";
import { element, length, timeOfDay, update } from "./format.js";
import { ask } from "./manager.js";
import { GPU_COLUMNS, JOB_COLUMNS, LEASE_COLUMNS, Table, showTiles } from "./tables.js";

const POLL_MS = 2000;
const REPLAY_POLL_MS = 500;
const TIMEOUT_MS = 30_000;
const SPANS_IN_DAYS = [1 / 96, 1 / 12, 1 / 4, 1, 2];
const SHORTEST_SPAN_S = 15;
const REFUSED =
  "This page needs a read-only token, and has none that is valid. Open the link that `ebbtide dashboard` prints.";

const find = (selector) => document.querySelector(selector);
const charts = new Charts(find("#charts"));
const jobs = new Table(find("#jobs"), JOB_COLUMNS, refresh);
const gpus = new Table(find("#gpus"), GPU_COLUMNS, refresh);
const leases = new Table(find("#leases"), LEASE_COLUMNS, refresh);
let daysShown = 1;
let view, timer, request;

function complain(text) {
  Object.assign(find("#trouble"), { hidden: !text, textContent: text });
  find("main").classList.toggle("outdated", Boolean(text));
}

// Null if the token is refused.
async function fetchOverview(signal) {
  const query = {
    jobs: jobs.filter,
    jobs_page: jobs.page,
    gpus: gpus.filter,
    gpus_page: gpus.page,
    leases: leases.filter,
    leases_page: leases.page,
  };
  const bounded = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]);
  return ask(`overview?${new URLSearchParams(query)}`, bounded);
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  try {
    view = await fetchOverview(signal);
    find("main").hidden = !view;
    complain(view ? "" : REFUSED);
  } catch (error) {
    if (signal.aborted) return;
    const age = view ? ` What you see is from ${timeOfDay(view.now, true)}.` : "";
    complain(`The manager does not answer (${error.message.trim()}). Trying again.${age}`);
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
  find("#warnings").hidden = view.warnings.length === 0;
  update(
    find("#warnings"),
    view.warnings.map((warning) => element("li", "", warning)),
  );
  document.title = view.warnings.length ? `(${view.warnings.length}) Ebbtide` : "Ebbtide";
  find("#version").textContent = view.version;
  find("#replay-note").hidden = !view.is_replay;
  showTiles(find("#tiles"), view);
  jobs.show(view.jobs, view);
  gpus.show(view.gpus, view);
  find("#leases").hidden = !view.has_leases;
  leases.show(view.leases, view);
  const spans = SPANS_IN_DAYS.filter((days) => days >= 1 || view.day * days >= SHORTEST_SPAN_S);
  update(
    find("#span"),
    spans.map((days) => new Option(length(view.day * days), days)),
  );
  find("#span").value = daysShown;
  showCharts();
}

function showCharts() {
  if (view) charts.show(view, daysShown);
}

find("#span").addEventListener("change", ({ target }) => {
  daysShown = Number(target.value);
  showCharts();
});
addEventListener("resize", showCharts);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
