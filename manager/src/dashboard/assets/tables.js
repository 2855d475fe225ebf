// The tiles, and the tables of jobs, leases and GPUs.

import {
  UNKNOWN,
  cost,
  element,
  energy,
  estimate,
  length,
  number,
  time,
  update,
  watts,
} from "./format.js";

const quiet = (text) => element("span", "quiet", text);
const tag = (word) => element("span", `tag ${word}`, word.replace("-", " "));

function meter(fraction) {
  const filled = element("span");
  filled.style.width = `${Math.round(fraction * 100)}%`;
  return element("span", "meter", filled);
}

function signalTile(title, signal) {
  if (signal?.value == null) return [title, UNKNOWN, "no signal"];
  const remark = signal.stale ? `${signal.unit}, estimated` : signal.unit;
  return [title, estimate(number(signal.value), signal.stale), remark];
}

function powerTile({ present, is_simulated, has_nodes }) {
  const { measured_watts, estimated_watts, limit_watts, limit_site_watts } = present;
  const hosts = present.measured_host_watts + present.estimated_host_watts;
  const about = present.estimated_host_watts > 0 ? "about " : "";
  const read = is_simulated ? "simulated" : "measured";
  const draw = estimated_watts ?? measured_watts;
  const source =
    estimated_watts == null ? read : measured_watts == null ? "estimated" : "partly estimated";
  const remarks = [
    draw != null && source,
    limit_watts != null && `restricted to ${watts(limit_watts)}`,
    hosts > 0 && `${about}${watts((draw ?? 0) + hosts)} with hosts`,
    limit_site_watts != null && `whole nodes restricted to ${watts(limit_site_watts)}`,
  ];
  const unread = has_nodes ? UNKNOWN : watts(0);
  const figure = draw == null ? unread : estimate(watts(draw), estimated_watts != null);
  return ["Power", figure, remarks.filter(Boolean).join(", ")];
}

function spendingTile({ last_day, currency, day }) {
  const title = `Last ${length(day)}`;
  if (last_day.kwh === 0) return [title, UNKNOWN, "nothing is recorded yet"];
  const used = estimate(energy(last_day.kwh), last_day.estimated_kwh > last_day.kwh * 0.01);
  const paid = cost(last_day, currency);
  if (!paid) return [title, used, "without a price"];
  return [
    title,
    paid,
    `${used} at ${number((last_day.cost / last_day.priced_kwh) * 1e3)} ${currency}/MWh`,
  ];
}

export function showTiles(list, view) {
  const { in_use, capacity, budget, limit_gpus, running, queued, paused } = view.present;
  const restricted = limit_gpus == null ? "" : `, restricted to ${number(limit_gpus)}`;
  const tiles = [
    signalTile("Price", view.price),
    signalTile("Carbon", view.carbon),
    [
      "GPUs in use",
      `${number(in_use)} of ${number(capacity)}`,
      `budget ${number(budget)}${restricted}`,
    ],
    powerTile(view),
    ["Jobs", `${number(running)} running`, `${number(queued)} queued, ${number(paused)} paused`],
    spendingTile(view),
  ];
  const tile = ([title, figure, remark]) =>
    element(
      "div",
      "",
      element("dt", "", title),
      element("dd", "figure", figure),
      element("dd", "", remark),
    );
  update(list, tiles.map(tile));
}

function size({ size, sizes: [least, most], ended }) {
  if (ended) return "–";
  return [size, quiet(least === most ? ` of ${most}` : ` of ${least}–${most}`)];
}

function progress({ fraction_done, counts_steps }) {
  if (fraction_done == null) return null;
  const isEstimate = !counts_steps && fraction_done > 0 && fraction_done < 1;
  return [meter(fraction_done), estimate(`${Math.floor(fraction_done * 100)}%`, isEstimate)];
}

function deadline({ deadline, promise, state, ended }, view) {
  if (!deadline) return quiet("none");
  // As in the report: a job that failed has missed its deadline.
  const outcome = ended > deadline ? "missed" : { succeeded: "kept", failed: "missed" }[state];
  const verdict = ended ? outcome : promise;
  return [`${time(deadline, view)} `, verdict && tag(verdict)];
}

function finish({ ended, expected_finish }, view) {
  if (ended) return time(ended, view);
  return expected_finish && estimate(time(expected_finish, view));
}

function reason({ id, state, reason }) {
  const logs = element("span", "hint", "See ", element("code", "", `ebbtide logs ${id}`));
  return [reason ?? quiet("…"), state === "failed" ? logs : null];
}

function memory({ memory_used, memory_total }) {
  if (memory_used == null) return null;
  const total = memory_total == null ? "" : ` of ${number(memory_total / 1024)}`;
  return `${(memory_used / 1024).toFixed(1)}${total} GiB`;
}

function draw(gpu) {
  if (gpu.watts != null) return watts(gpu.watts);
  return gpu.assumed_watts == null ? null : estimate(watts(gpu.assumed_watts));
}

function start({ started, expected_start }, view) {
  if (started) return time(started, view);
  return expected_start && estimate(time(expected_start, view));
}

// A column is its heading, its class, and a cell's content: null where that is unknown.
export const JOB_COLUMNS = [
  ["Id", "number", (job) => job.id],
  ["Name", "name", (job) => job.name],
  ["State", "", (job) => tag(job.state)],
  ["Size", "", size],
  ["Progress", "", progress],
  ["Deadline", "", deadline],
  ["Finish", "", finish],
  [
    "Cost",
    "number",
    (job, view) => (job.spending.kwh === 0 ? "–" : cost(job.spending, view.currency)),
  ],
  ["Reason", "prose", reason],
];

export const LEASE_COLUMNS = [
  ["Slurm job", "number", (lease) => lease.id],
  ["Pool", "name", (lease) => lease.pool || quiet("successor")],
  ["GPUs", "", (lease) => (lease.gpus ? `${lease.gpus} ${lease.type}` : "–")],
  ["State", "", (lease) => tag(lease.state)],
  ["Nodes", "name", (lease) => lease.nodes.join(", ") || "–"],
  ["Start", "", start],
  ["Billed", "number", (lease) => (lease.started ? length(lease.billed) : "–")],
  ["Reason", "prose", (lease) => lease.reason || "–"],
];

export const GPU_COLUMNS = [
  ["Node", "name", (gpu) => gpu.node],
  ["No.", "number", (gpu) => gpu.index],
  ["Type", "", (gpu) => [`${gpu.type} `, gpu.is_simulated ? tag("simulated") : null]],
  ["State", "", (gpu) => [tag(gpu.state), ` ${gpu.note}`]],
  ["Jobs", "", (gpu) => gpu.jobs.join(", ") || "–"],
  [
    "Utilisation",
    "",
    ({ utilization }) =>
      utilization == null ? null : [meter(utilization / 100), `${Math.round(utilization)}%`],
  ],
  ["Memory", "number", memory],
  ["Power", "number", draw],
];

// The manager filters and pages. `onChoice` is called when the viewer wants other rows.
export class Table {
  constructor(name, columns, chosen, onChoice) {
    Object.assign(this, { name, columns });
    this.find = (selector) => document.querySelector(`#${name} ${selector}`);
    this.find("input").value = chosen.get(name) ?? "";
    this.page = Math.max(0, (parseInt(chosen.get(`${name}_page`)) || 1) - 1);
    const headings = columns.map(([heading, className]) => element("th", className, heading));
    this.find("thead").append(element("tr", "", ...headings));
    const choose = (page) => {
      this.page = page;
      onChoice();
    };
    this.find(".previous").addEventListener("click", () => choose(Math.max(0, this.page - 1)));
    this.find(".next").addEventListener("click", () => choose(this.page + 1));
    this.find("input").addEventListener("input", () => choose(0));
  }

  // Each is a key, its value and its default.
  choices() {
    return [
      [this.name, this.find("input").value, ""],
      [`${this.name}_page`, this.page + 1, 1],
    ];
  }

  show(view) {
    const { rows, page, skipped, total, is_cut } = view[this.name];
    this.page = page;
    const isPaged = rows.length < total;
    const count = isPaged
      ? `${skipped + 1}–${skipped + rows.length} of ${number(total)}`
      : total || "none";
    this.find(".count").textContent = is_cut ? `${count}; search for older ones` : count;
    Object.assign(this.find(".previous"), { hidden: !isPaged, disabled: page === 0 });
    Object.assign(this.find(".next"), {
      hidden: !isPaged,
      disabled: skipped + rows.length >= total,
    });
    const cells = (row) =>
      this.columns.map(([heading, className, content]) => {
        const cell = element("td", className, ...[content(row, view) ?? quiet(UNKNOWN)].flat());
        // A narrow screen has no room for the headings above.
        cell.dataset.heading = heading;
        return cell;
      });
    update(
      this.find("tbody"),
      rows.map((row) => element("tr", "", ...cells(row))),
    );
  }
}
