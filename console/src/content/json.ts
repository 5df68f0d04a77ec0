import { ApiError, parseExactly, parseJson } from "../api";

/** The object or list that a text is as a whole, if it is one. */
export function jsonIn(text = ""): object | undefined {
  try {
    return /^\s*[{[]/.test(text) ? parseJson<object>(text) : undefined;
  } catch {
    return undefined;
  }
}

/** A JSON object that a person typed. `what` names it in a refusal. */
export function typedObject(text: string, what: string): object {
  let value: unknown;
  try {
    value = parseExactly(text.trim());
  } catch (error) {
    throw new ApiError("INVALID", `${what} is not JSON.`, (error as Error).message);
  }
  if (!text.trim().startsWith("{"))
    throw new ApiError("INVALID", `${what} is not a JSON object.`, "Write it as {…}.");
  return value as object;
}

export const isObject = (value: unknown): value is Record<string, unknown> =>
  !!value && typeof value === "object" && !Array.isArray(value);
