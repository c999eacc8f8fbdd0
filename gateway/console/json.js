// JSON whose integers keep every digit. One that a number cannot hold stays as its own text.

const LONG_INTEGER = /(?<![\d.])\d{16}/;

function keepDigits(_, value, context) {
  if (typeof value !== "number" || Number.isSafeInteger(value)) return value;
  if (!JSON.rawJSON) throw new Error("This browser would alter a large integer. Update it.");
  return /^-?\d+$/.test(context.source) ? JSON.rawJSON(context.source) : value;
}

export const parse = (text) => JSON.parse(text, LONG_INTEGER.test(text) ? keepDigits : undefined);

export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

export const isRecord = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isNumber(value);

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
