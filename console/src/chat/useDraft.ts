import { useRef, useState } from "preact/hooks";
import type { Attachment } from "../types";

export type Mode = "submit" | "steer" | "inject" | "replace";

/** A command whose fate is not known. Sending it again under its key cannot store it twice. */
export interface Attempt {
  key: string;
  path: string;
  body: { text: string; supersede?: boolean };
}

export interface Draft {
  text: string;
  mode?: Mode;
  /** How it would have been sent when its first character was typed. */
  begunAs?: Mode;
  attempt?: Attempt;
}

/** What only a request can carry. It is kept apart from the text, so that no keystroke stores the images again. */
export interface Extras {
  images: Attachment[];
  /** As typed. */
  schema: string;
  /** The text is a JSON object, and is sent as a typed request. */
  typed: boolean;
}

export const hasExtras = ({ images, schema, typed }: Extras) => images.length > 0 || !!schema.trim() || typed;

/** It outlives a reload and a visit to another page. */
function useKept<T>(
  name: string,
  empty: T,
  matters: (value: T) => unknown,
): [T, (change: (value: T) => T) => void] {
  const [value, show] = useState<T>(() => JSON.parse(sessionStorage.getItem(name) ?? "null") ?? empty);
  const latest = useRef(value);

  function update(change: (value: T) => T): void {
    show((latest.current = change(latest.current)));
    sessionStorage.removeItem(name);
    try {
      if (matters(latest.current)) sessionStorage.setItem(name, JSON.stringify(latest.current));
    } catch {
      // Past the browser's quota. It stays on the screen.
    }
  }

  return [value, update];
}

/** What is typed into a session's composer. */
export const useDraft = (sessionId: string) =>
  useKept<Draft>(`pilothouse.draft.${sessionId}`, { text: "" }, (draft) => draft.text || draft.attempt);

export const useExtras = (sessionId: string) =>
  useKept<Extras>(`pilothouse.extras.${sessionId}`, { images: [], schema: "", typed: false }, hasExtras);
