// The ways in which a message can be sent, by the state of the turn.
import type { LiveTurn } from "../log/conversation";
import type { IconName } from "../ui";
import type { Mode } from "./useDraft";

interface Choice {
  value: Mode;
  label: string;
  icon: IconName;
  hint: string;
}

const MESSAGE: Choice = { value: "submit", label: "Message", icon: "chat", hint: "Starts a turn" };
export const QUEUE: Choice = {
  value: "submit",
  label: "Queue",
  icon: "queue",
  hint: "Runs after this turn ends",
};
export const STEER: Choice = {
  value: "steer",
  label: "Steer",
  icon: "steer",
  hint: "Corrects this turn at its next step",
};
export const INJECT: Choice = {
  value: "inject",
  label: "Inject",
  icon: "note",
  hint: "Adds background for the next step, and starts none",
};
export const REPLACE: Choice = {
  value: "replace",
  label: "Replace",
  icon: "refresh",
  hint: "Cancels this turn and starts a new one",
};

/** The default comes first. */
export function choicesFor(
  turn: LiveTurn | undefined,
  pending: boolean,
  isChild: boolean,
): [Choice, ...Choice[]] {
  if (isChild) return turn?.status === "TURN_STATUS_RUNNING" ? [STEER, INJECT] : [INJECT];
  if (!turn) return [MESSAGE, INJECT];
  if (turn.status === "TURN_STATUS_RUNNING") return [STEER, QUEUE, INJECT];
  return pending ? [QUEUE, REPLACE, INJECT] : [REPLACE, QUEUE, INJECT];
}
