// Figures as text.

export const NONE = "–";

export const total = (values) => values.reduce((sum, value) => sum + value, 0);
export const number = (value) => (value == null ? NONE : Math.round(value).toLocaleString("en"));
export const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : NONE);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

/** Makes a sentence of a server's message, which begins in lower case and has no full stop. */
export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
}
