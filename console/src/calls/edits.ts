// An approver's changes to a call's arguments. Only what they typed is kept, so that the rest goes back as it came.
import { ApiError, parseExactly } from "../api";
import { isObject, typedObject } from "../content/json";
import { asText } from "../ui";

export type Values = Record<string, unknown>;

/** What someone typed for one argument. With `json` it is read as JSON, and leaves the argument out if empty. */
export interface Typed {
  text: string;
  json: boolean;
}

/** Some of the arguments, or all of them as one JSON text. */
export type Edit = { fields: Record<string, Typed> } | { whole: string };

export interface Schema {
  type?: string | string[];
  properties?: Record<string, Schema>;
  required?: string[];
  description?: string;
  enum?: unknown[];
  anyOf?: Schema[];
  $ref?: string;
  $defs?: Record<string, Schema>;
}

export interface Parameter {
  name: string;
  kind: "text" | "number" | "choice" | "json";
  /** For a choice, each as JSON. */
  choices: string[];
  hint: string;
}

export const valueIn = <T>(values: Record<string, T>, name: string) =>
  Object.hasOwn(values, name) ? values[name] : undefined;

function kindOf(value: unknown) {
  if (typeof value === "string") return "text";
  return /^-?\d/.test(JSON.stringify(value)) ? "number" : "json";
}

/** A field for each of the tool's parameters, and for any argument that is not among them. */
export function parametersOf(root: Schema, given: Values): Parameter[] {
  const properties = root.properties ?? {};
  const resolved = (schema: Schema) => ({
    ...root.$defs?.[schema.$ref?.replace("#/$defs/", "") ?? ""],
    ...schema,
  });

  function parameter(name: string): Parameter {
    const [declared, value] = [valueIn(properties, name), valueIn(given, name)];
    const schema = resolved(declared ?? {});
    const variants = (schema.anyOf ?? [schema]).map(resolved).filter(({ type }) => type !== "null");
    const only = variants.length === 1 ? variants[0]! : {};
    const types = variants.flatMap(({ type }) => type ?? "any").filter((type) => type !== "null");
    const kinds = new Set(
      types.map((type) => (type === "string" ? "text" : /^(integer|number)$/.test(type) ? "number" : "json")),
    );
    const options = only.enum ?? (`${types}` === "boolean" ? [true, false] : undefined);
    // Where the schema allows several types, as for a decimal, the model's choice stands.
    const wanted = value === undefined || value === null ? [...kinds][0] : kindOf(value);
    const kind = options ? "choice" : wanted && kinds.has(wanted) ? wanted : "json";
    const notes = [
      declared === undefined
        ? "The tool has no such parameter"
        : !root.required?.includes(name) && "Optional",
      kind === "json" && "JSON",
      schema.description,
    ];
    const choices = (options ?? []).map((option) => JSON.stringify(option));
    return { name, kind, choices, hint: notes.filter(Boolean).join(" · ") };
  }

  return [...new Set([...Object.keys(properties), ...Object.keys(given)])].map(parameter);
}

/** What a field shows before anyone has typed in it. */
export function shownFor({ kind }: Parameter, value: unknown): string {
  if (value === undefined || (value === null && (kind === "text" || kind === "number"))) return "";
  return kind === "text" ? asText(value) : JSON.stringify(value, null, 2);
}

/** The arguments with the edit made. Throws if it cannot be read. */
export function edited(given: Values, edit: Edit): Values {
  if ("whole" in edit) return typedObject(edit.whole, "The text of the arguments") as Values;
  const values = new Map(Object.entries(given));
  for (const [name, { text, json }] of Object.entries(edit.fields)) {
    try {
      if (json && !text.trim()) values.delete(name);
      else values.set(name, json ? parseExactly(text) : text);
    } catch {
      const wayOut = 'Write a number such as 12.5, or JSON such as "text" or [1, 2].';
      throw new ApiError("INVALID", `The value of ${name} cannot be read.`, wayOut);
    }
  }
  return Object.fromEntries(values);
}

export const asValues = (value: unknown) => (isObject(value) ? value : {});

/** The names whose values differ. */
export const changedNames = (before: Values, after: Values) =>
  [...new Set([...Object.keys(before), ...Object.keys(after)])].filter(
    (name) => JSON.stringify(valueIn(before, name)) !== JSON.stringify(valueIn(after, name)),
  );
