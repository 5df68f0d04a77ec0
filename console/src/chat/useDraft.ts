import { useKept } from "../personal";
import type { Attachment } from "../types";

export type Mode = "submit" | "steer" | "inject" | "replace";

/** How a message is meant to be sent. A steer and a replacement are meant for one turn. */
export interface Intent {
  mode: Mode;
  turnId?: string;
}

/** A command whose fate is not known. Sending it again under its key cannot store it twice. */
export interface Attempt {
  key: string;
  text: string;
  intent: Intent;
}

export interface Draft {
  text: string;
  /** Fixed when the message is begun. After that only the user changes it. */
  intent?: Intent;
  /** The user chose the intent, so it stays while the box is empty. */
  picked?: boolean;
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

/** What is typed into a session's composer. */
export const useDraft = (sessionId: string) =>
  useKept<Draft>(`pilothouse.draft.${sessionId}`, { text: "" }, (draft) => draft.text || draft.attempt);

export const useExtras = (sessionId: string) =>
  useKept<Extras>(`pilothouse.extras.${sessionId}`, { images: [], schema: "", typed: false }, hasExtras);
