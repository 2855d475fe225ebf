// Panels on one time axis, with a lane for each job beneath them.

import {
  date,
  element,
  number,
  time as dayAndTime,
  timeOfDay,
  update,
  watts,
  zoneIfRepeated,
} from "./format.js";

const LABELS_WIDTH = 60;
const BAR_HEIGHT = 18;
// With a line for the job's name above its bars.
const LANE_HEIGHT = BAR_HEIGHT + 19;
const AXIS_HEIGHT = 40;
const KEY_STEPS = 48;
const FONT = "12px system-ui, sans-serif";
const TICK_STEPS_S = [1, 5, 15, 30]
  .concat([1, 2, 5, 15, 30].map((minutes) => minutes * 60))
  .concat([1, 2, 3, 6, 12, 24].map((hours) => hours * 3600));
// Two points this many seconds apart draw the upright of a step.
const RISER = 1e-4;

// A line's key is its name in the manager's timeline. Later lines are drawn on top.
const signalPanel = (kind, title) => ({
  title,
  height: 84,
  unit: (view) => view[kind]?.unit,
  lines: [
    { key: kind, label: "published", colour: kind, fill: "26" },
    { key: `${kind}_estimated`, label: "estimated", colour: kind, dashed: true },
  ],
});

const PANELS = [
  signalPanel("price", "Price"),
  signalPanel("carbon", "Carbon"),
  {
    title: "GPUs",
    height: 116,
    isWhole: true,
    lines: [
      { key: "capacity", label: "usable", colour: "quiet", width: 1 },
      { key: "in_use", label: "in use", colour: "work", fill: "70" },
      { key: "planned", label: "planned", colour: "work", fill: "24", dashed: true },
      { key: "budget", label: "budget", colour: "good" },
      { key: "limit_gpus", label: "restriction", colour: "bad", width: 2.5 },
    ],
  },
  {
    title: "Power",
    height: 84,
    format: watts,
    lines: [
      { key: "measured_watts", label: "measured", colour: "power", fill: "30" },
      { key: "estimated_watts", label: "estimated", colour: "power", dashed: true },
      { key: "limit_watts", label: "restriction", colour: "bad", width: 2.5 },
    ],
  },
];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const valueAt = (steps, time) => steps.findLast(([start]) => start <= time)?.[1] ?? null;

// Step functions as the columns that uPlot takes.
function columns(lines, [from, until]) {
  const changes = lines
    .flat()
    .map(([time]) => time)
    .filter((time) => from < time && time < until);
  const corners = [...new Set(changes)].sort((a, b) => a - b).flatMap((t) => [t - RISER, t]);
  const times = [from, ...corners, until];
  const column = (steps) => {
    let next = 0;
    return times.map((time) => {
      while (next < steps.length && steps[next][0] <= time) next += 1;
      return steps[next - 1]?.[1] ?? null;
    });
  };
  return [times, ...lines.map(column)];
}

// Round times on the local clock, which a change of clocks leaves unevenly spaced.
function timeTicks(_plot, _axis, from, until, step) {
  const stride = Math.min(step, 900);
  const ticks = [];
  for (let time = Math.ceil(from / stride) * stride; time <= until; time += stride) {
    const local = time - new Date(time * 1000).getTimezoneOffset() * 60;
    if (local % step === 0 && !(time - ticks.at(-1) < step / 2)) ticks.push(time);
  }
  return ticks;
}

// Each day's first tick names it. In some zones a change of clocks skips midnight.
function timeLabels(_plot, times, _axis, _space, step) {
  return times.map((time, index) => {
    const clock = timeOfDay(time, step < 60) + zoneIfRepeated(time);
    return index && date(time) === date(times[index - 1]) ? clock : `${clock}\n${date(time)}`;
  });
}

// What a panel and the lanes share: a legend, the time axis, the cursor and the line at the present.
class Chart {
  constructor(parent, title) {
    this.title = title;
    this.legend = element("div", "legend");
    this.box = element("div", "chart", this.legend);
    Object.assign(this.box, { tabIndex: 0, role: "group" });
    this.box.ariaLabel = `Chart: ${title}. The arrow keys, Home and End read its values`;
    this.box.addEventListener("keydown", (event) => this.moveCursor(event));
    this.box.addEventListener("blur", () => {
      this.legend.ariaLive = null;
      this.point(-10);
    });
    parent.append(this.box);
  }

  moveCursor(event) {
    const width = this.plot.over.clientWidth;
    const from = this.plot.valToPos(this.pointedAt ?? this.view.now, "x");
    const step = width / KEY_STEPS;
    const to = { ArrowLeft: from - step, ArrowRight: from + step, Home: 0, End: width }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    this.legend.ariaLive = "polite";
    this.point(Math.min(Math.max(to, 1), width - 1));
  }

  // On all charts at once.
  point(left) {
    this.plot.setCursor({ left, top: Math.min(left, 1) }, true, true);
  }

  createPlot({ series, range, axis, showsTimes, draw = [] }) {
    const common = { font: FONT, stroke: () => colour("quiet"), ticks: { show: false } };
    const grid = { stroke: () => colour("rule"), width: 1 };
    const times = showsTimes
      ? { size: AXIS_HEIGHT, values: timeLabels, lineGap: 1.2 }
      : { size: 0, values: () => [] };
    const options = {
      width: 0,
      height: 0,
      padding: [8, 32, showsTimes ? 0 : 8, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false }, sync: { key: "time" } },
      scales: { y: { range } },
      axes: [
        { ...common, grid, space: 84, incrs: TICK_STEPS_S, splits: timeTicks, ...times },
        { ...common, grid, space: 22, size: LABELS_WIDTH, ...axis },
      ],
      series: [{}, ...series],
      hooks: { draw: [...draw, () => this.markPresent()], setCursor: [() => this.describe()] },
    };
    this.plot = new uPlot(options, [[], ...series.map(() => [])], this.box);
  }

  render(data, height) {
    this.plot.batch(() => {
      this.plot.setSize({ width: this.box.clientWidth, height });
      this.plot.setData(data);
    });
    this.describe();
  }

  x(time) {
    return this.plot.valToPos(time, "x", true);
  }

  // The time under the pointer, if that is over any chart.
  get pointedAt() {
    const { left } = this.plot.cursor;
    return left >= 0 ? this.plot.posToVal(left, "x") : null;
  }

  markPresent() {
    if (!this.view) return;
    const { ctx, bbox } = this.plot;
    ctx.save();
    ctx.fillStyle = colour("text");
    ctx.fillRect(Math.round(this.x(this.view.now)), bbox.top, devicePixelRatio, bbox.height);
    ctx.restore();
  }

  describe() {
    if (!this.view) return;
    const at = this.pointedAt && element("span", "key", `at ${dayAndTime(this.pointedAt, this.view)}`);
    update(this.legend, [element("h3", "", this.title), ...this.keys(), at].filter(Boolean));
  }
}

class Panel extends Chart {
  constructor(parent, panel) {
    super(parent, panel.title);
    this.panel = { format: number, ...panel };
    const series = panel.lines.map((line) => ({
      stroke: () => colour(line.colour),
      fill: line.fill && (() => colour(line.colour) + line.fill),
      dash: line.dashed && [4, 3].map((pixels) => pixels * devicePixelRatio),
      width: line.width ?? 1.5,
      points: { show: false },
    }));
    const axis = { values: (_, values) => values.map(this.panel.format) };
    if (panel.isWhole)
      axis.incrs = [1, 10, 100, 1e3, 1e4].flatMap((ten) => [ten, 2 * ten, 5 * ten]);
    const range = (_, least, most) => [Math.min(0, least * 1.1), Math.max(1, most * 1.1)];
    this.createPlot({ series, range, axis });
  }

  show(view, period) {
    this.view = view;
    const data = columns(
      this.panel.lines.map(({ key }) => view.timeline[key]),
      period,
    );
    this.visible = this.panel.lines.filter((_, index) => data[index + 1].some((it) => it != null));
    this.box.hidden = this.visible.length === 0;
    if (!this.box.hidden) this.render(data, this.panel.height);
  }

  keys() {
    const unit = this.panel.unit?.(this.view);
    const keys = this.visible.map((line) => {
      const swatch = element("i", line.dashed && "dashed");
      swatch.style.color = `var(--${line.colour})`;
      const value = this.pointedAt && valueAt(this.view.timeline[line.key], this.pointedAt);
      const shown = value == null ? null : element("b", "", ` ${this.panel.format(value)}`);
      return element("span", "key", swatch, line.label, shown);
    });
    return unit ? [element("span", "key", unit), ...keys] : keys;
  }
}

class Lanes extends Chart {
  constructor(parent) {
    super(parent, "Jobs' sizes");
    this.jobs = [];
    this.createPlot({
      series: [{ points: { show: false } }],
      range: () => [0, Math.max(1, this.jobs.length)],
      axis: {
        grid: { show: false },
        splits: () => this.jobs.map((_, index) => index + 0.25),
        values: () => this.jobs.map((job) => `Job ${job.id}`).reverse(),
      },
      showsTimes: true,
      draw: [() => this.jobs.forEach((job, index) => this.drawLane(job, index))],
    });
    this.names = element("div", "lanes");
    this.plot.over.append(this.names);
  }

  show(view, period) {
    this.view = view;
    this.jobs = view.jobs.rows.toSorted((a, b) => a.id - b.id);
    this.render([period, [0, 0]], Math.max(1, this.jobs.length) * LANE_HEIGHT + AXIS_HEIGHT + 8);
  }

  keys() {
    const texts = [
      "Height is the size, and ▼ the deadline. The upright line is now",
      this.view.jobs.total > this.jobs.length && "These are the jobs on the table's page",
    ];
    return [element("span", "key", texts.filter(Boolean).join(". "))];
  }

  describe() {
    super.describe();
    if (!this.view) return;
    const time = this.pointedAt;
    const label = ({ name, past, planned }) => {
      const holds = ([start, end]) => start <= time && time < (end ?? this.view.now);
      const size = time && ([...past, ...planned].find(holds)?.[2] ?? 0);
      const cut = element("span", "", element("bdi", "", name));
      return element("div", "", cut, time && element("b", "", `size ${size}`));
    };
    update(this.names, this.jobs.map(label));
    this.names.ariaLive = this.legend.ariaLive;
  }

  drawLane(job, index) {
    const { ctx, bbox } = this.plot;
    const pixel = devicePixelRatio;
    const floor = bbox.top + (index + 1) * LANE_HEIGHT * pixel;
    const largest = Math.max(...[...job.past, ...job.planned].map(([, , size]) => size));
    const drawStretch = ([start, end, size], fill, ink) => {
      const left = Math.max(bbox.left, Math.round(this.x(start)));
      const right = Math.min(bbox.left + bbox.width, Math.round(this.x(end ?? this.view.now)));
      if (right < left) return;
      const height = Math.max(2, (BAR_HEIGHT * size) / largest) * pixel;
      ctx.fillStyle = fill;
      ctx.fillRect(left, floor - height, Math.max(pixel, right - left), height);
      if (right - left < ctx.measureText(size).width + 6 * pixel) return;
      const fitsInside = height >= 10 * pixel;
      ctx.fillStyle = fitsInside ? ink : colour("text");
      ctx.fillText(
        size,
        (left + right) / 2,
        floor - (fitsInside ? height / 2 - pixel : height + 6 * pixel),
      );
    };
    ctx.save();
    Object.assign(ctx, {
      font: `${11 * pixel}px system-ui, sans-serif`,
      textAlign: "center",
      textBaseline: "middle",
    });
    ctx.fillStyle = colour("rule");
    ctx.fillRect(bbox.left, floor - pixel, bbox.width, pixel);
    for (const stretch of job.past) drawStretch(stretch, colour("work"), colour("card"));
    for (const stretch of job.planned) drawStretch(stretch, `${colour("work")}48`, colour("text"));
    const due = job.deadline && this.x(job.deadline);
    if (due >= bbox.left && due <= bbox.left + bbox.width + pixel) {
      ctx.fillStyle = colour(job.promise === "broken" ? "bad" : "text");
      ctx.fillText("▼", due, floor - 6 * pixel);
    }
    ctx.restore();
  }
}

export class Charts {
  constructor(parent) {
    this.charts = [...PANELS.map((panel) => new Panel(parent, panel)), new Lanes(parent)];
  }

  // The present is in the middle, unless the instance is too young to fill the left half.
  // What is over has only a past.
  show(view, days, isOver) {
    const span = view.day * days;
    const from = Math.max(view.now - (isOver ? span : span / 2), view.first_seen - span / 200);
    const until = Math.min(from + span, view.now + view.day);
    for (const chart of this.charts) chart.show(view, [from, until]);
  }
}
