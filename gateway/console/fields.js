// A form's fields, made from a JSON Schema. Each maker gives { field, read }: what to draw, and a
// function that gives its value. What has been typed is kept in a `draft`, an object of the field's.

import { html } from "./dom.js";
import { asText, isNumber, parse } from "./json.js";
import { bound, button } from "./parts.js";

const DEEPEST = 6;

export function inWords(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  return asText(value);
}

const labelled = (label, control, hint) =>
  html(
    "label",
    { class: "field" },
    html("span", {}, label),
    control,
    hint && html("small", {}, hint),
  );

function fromJson(label, text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${label} is not valid JSON, so nothing was sent. ${error.message}`);
  }
}

// As text, "false" would be true to Python, and "40" no number.
const MEANT_AS_JSON = /^\s*((true|false|-?(0|[1-9]\d*)(\.\d+)?)\s*$|[[{])/;

// The box follows what is typed, until it is touched.
export function anyValue(label, draft) {
  const isJson = () => draft.isJson ?? MEANT_AS_JSON.test(draft.text ?? "");
  const box = {
    type: "checkbox",
    checked: isJson(),
    onchange: ({ target }) => (draft.isJson = target.checked),
  };
  return {
    field: [
      html("input", { "aria-label": label, placeholder: label, ...bound(draft, "text") }),
      html("label", {}, html("input", box), "as JSON"),
    ],
    read: () => (isJson() ? fromJson(label, draft.text ?? "") : (draft.text ?? "")),
  };
}

export function fieldsOf(root, label, draft) {
  // `read` gives undefined for a field that may be left out and is empty.
  function make(given, label, draft, required, depth) {
    const schema = { ...root.$defs?.[given.$ref?.split("/").pop()], ...given, $ref: null };
    const kinds = schema.anyOf?.filter(({ type }) => type !== "null");
    if (kinds?.length === 1) {
      const only = { ...schema, anyOf: null, $ref: undefined, ...kinds[0] };
      const inner = make(only, label, draft, false, depth);
      return { ...inner, read: () => inner.read() ?? (required ? null : undefined) };
    }
    const part = (schema, label, draft, required) =>
      make(schema, label, draft, required, depth + 1);
    const options =
      schema.enum ??
      ("const" in schema ? [schema.const] : schema.type === "boolean" && [true, false]);
    if (options) return oneOf(schema, label, draft, required, options);
    if (schema.properties && depth < DEEPEST) return record(schema, label, draft, required, part);
    if (schema.items && !schema.prefixItems && depth < DEEPEST)
      return list(schema, label, draft, required, part);
    return typed(schema, label, draft, required);
  }
  return make(root, label, draft, true, 0);
}

function hintOf({ description, default: usual }, required) {
  const fallback = usual == null ? "" : inWords(usual);
  const optional = fallback ? `Left empty, it is ${fallback}.` : "Optional.";
  return [description, !required && optional].filter(Boolean).join(" ");
}

// Nothing is chosen at first, so that nothing is sent that the user did not choose.
function oneOf(schema, label, draft, required, options) {
  const listed = options.map((value, at) => html("option", { value: String(at) }, inWords(value)));
  const select = html(
    "select",
    { required, ...bound(draft, "at") },
    html("option", { value: "" }, "Choose…"),
    listed,
  );
  return {
    field: labelled(label, select, hintOf(schema, required)),
    read: () => (draft.at ? options[draft.at] : undefined),
  };
}

// Numbers are typed as text, since a number field would round large integers.
const PATTERNS = {
  integer: "\\s*-?(0|[1-9]\\d*)\\s*",
  number: "\\s*-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+\\-]?\\d+)?\\s*",
};
const TITLES = { integer: "A whole number, such as 12", number: "A number, such as 1.5" };

function typed(schema, label, draft, required) {
  const { type, format, minimum, maximum } = schema;
  const isText = type === "string";
  const input = html("input", {
    type: format === "date" ? "date" : "text",
    required,
    pattern: PATTERNS[type],
    title: TITLES[type],
    placeholder: TITLES[type] ?? (isText ? format : "JSON"),
    ...bound(draft, "text"),
  });
  function read() {
    if (!draft.text) return undefined;
    const value = isText ? draft.text : fromJson(label, draft.text);
    const size = isNumber(value) ? Number(draft.text) : NaN;
    if (size < minimum) throw new Error(`${label} must be at least ${minimum}.`);
    if (size > maximum) throw new Error(`${label} must be at most ${maximum}.`);
    return value;
  }
  return { field: labelled(label, input, hintOf(schema, required)), read };
}

const group = (label, ...children) => html("fieldset", {}, html("legend", {}, label), children);

function record(schema, label, draft, required, part) {
  const toggle =
    !required &&
    button(draft.isOn ? `Leave out ${label}` : `Give ${label}`, () => (draft.isOn = !draft.isOn));
  if (!required && !draft.isOn) return { field: html("div", {}, toggle), read: () => undefined };
  draft.parts ??= new Map();
  const parts = Object.entries(schema.properties).map(([name, inner]) => {
    if (!draft.parts.has(name)) draft.parts.set(name, {});
    return [
      name,
      part(inner, name, draft.parts.get(name), Boolean(schema.required?.includes(name))),
    ];
  });
  return {
    field: group(
      label,
      parts.map(([, { field }]) => field),
      toggle,
    ),
    read: () => Object.fromEntries(parts.map(([name, { read }]) => [name, read()])),
  };
}

function list(schema, label, draft, required, part) {
  draft.items ??= [];
  const parts = draft.items.map((item, at) => part(schema.items, `${label} ${at + 1}`, item, true));
  const buttons = html(
    "div",
    { class: "row" },
    button(`Add to ${label}`, () => draft.items.push({})),
    parts.length > 0 && button("Remove the last", () => draft.items.pop()),
  );
  return {
    field: group(
      label,
      parts.map(({ field }) => field),
      buttons,
    ),
    read: () => (parts.length || required ? parts.map(({ read }) => read()) : undefined),
  };
}
