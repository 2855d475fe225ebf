// Values as text, and text as elements. Nothing here is ever parsed as HTML.

export const UNKNOWN = "unknown";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null));
  return made;
}

// Leaves alone what has not changed, so that selected text survives an update.
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export function number(value) {
  const digits =
    Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString(undefined, digits);
}

export function watts(value) {
  if (value >= 1e6) return `${number(value / 1e6)} MW`;
  return value >= 1e3 ? `${number(value / 1e3)} kW` : `${number(value)} W`;
}

export const energy = (kwh) => `${watts(kwh * 1e3)}h`;

export const estimate = (text, isEstimate = true) => (isEstimate ? `≈ ${text}` : text);

// Null unless some of the energy had a price.
export function cost({ cost, kwh, priced_kwh, estimated_kwh }, currency) {
  if (!currency || priced_kwh <= kwh * 1e-6) return null;
  const decimals = Math.abs(cost) < 0.01 ? 5 : 2;
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  const isRough = estimated_kwh + (kwh - priced_kwh) > kwh * 0.01;
  return estimate(`${cost.toLocaleString(undefined, digits)} ${currency}`, isRough);
}

export function timeOfDay(seconds, withSeconds) {
  const parts = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  if (withSeconds) parts.second = "2-digit";
  return new Date(seconds * 1000).toLocaleTimeString(undefined, parts);
}

export function date(seconds) {
  const parts = { weekday: "short", day: "numeric", month: "short" };
  return new Date(seconds * 1000).toLocaleDateString(undefined, parts);
}

const offset = (seconds) => new Date(seconds * 1000).getTimezoneOffset();

// A change of clocks gives two hours one name, and only the zone tells them apart.
export function zoneIfRepeated(seconds) {
  const isTwin = (other) =>
    offset(other) !== offset(seconds) && other - seconds === (offset(other) - offset(seconds)) * 60;
  if (![-3600, -1800, 1800, 3600].some((apart) => isTwin(seconds + apart))) return "";
  const parts = Intl.DateTimeFormat(undefined, { timeZoneName: "short" }).formatToParts(
    seconds * 1000,
  );
  return ` ${parts.find(({ type }) => type === "timeZoneName").value}`;
}

export const moment = (seconds) =>
  `${date(seconds)} ${timeOfDay(seconds, true)}${zoneIfRepeated(seconds)}`;

// The further from today, the more it says about the day.
export function time(seconds, { now, is_replay }) {
  const clock = timeOfDay(seconds, is_replay) + zoneIfRepeated(seconds);
  const days = Math.abs(seconds - now) / 86400;
  if (days < 3 && date(seconds) === date(now)) return clock;
  const year = days > 180 ? "numeric" : undefined;
  const parts = days < 3 ? { weekday: "short" } : { day: "numeric", month: "short", year };
  return `${new Date(seconds * 1000).toLocaleDateString(undefined, parts)} ${clock}`;
}

export function length(seconds) {
  if (seconds >= 7200) return `${number(seconds / 3600)} h`;
  return seconds >= 120 ? `${number(seconds / 60)} min` : `${number(seconds)} s`;
}
