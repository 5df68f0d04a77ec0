import { ApiError, parseExactly } from "../api";
import { typedObject } from "../content/json";

export const METADATA_HINT = "plan=pro, seats=3";

function valueOf(text: string): unknown {
  try {
    return parseExactly(text);
  } catch {
    return text;
  }
}

/** A JSON object, or pairs such as `plan=pro, seats=3`, where a value that is not JSON is text. */
export function typedMetadata(text: string): object | undefined {
  if (!text.trim()) return undefined;
  if (text.trim().startsWith("{")) return typedObject(text, "The metadata");
  // A comma ends a pair only before another pair.
  const pairs = text.split(/,(?=\s*[^\s,="]+\s*=)/).map((pair) => {
    const [key = "", value] = pair.split(/=(.*)/s).map((part) => part.trim());
    if (key && value !== undefined) return [key, valueOf(value)];
    const wayOut = `Write it as ${METADATA_HINT}, or as a JSON object.`;
    throw new ApiError("INVALID", "The metadata needs a key and a value.", wayOut);
  });
  return Object.fromEntries(pairs);
}
