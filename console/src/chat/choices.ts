// The ways in which a message can be sent, by the state of the turn.
import type { LiveTurn } from "../log/conversation";
import type { IconName } from "../ui";
import type { Intent, Mode } from "./useDraft";

interface Choice {
  value: Mode;
  label: string;
  icon: IconName;
  hint: string;
}

const MESSAGE: Choice = { value: "submit", label: "Message", icon: "chat", hint: "Starts a turn" };
const QUEUE: Choice = {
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
  hint: "Cancels this turn, and runs next",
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

export const intentOf = (mode: Mode, turn?: LiveTurn): Intent =>
  mode === "steer" || mode === "replace" ? { mode, turnId: turn?.turnId } : { mode };

export const sameIntent = (one?: Intent, other?: Intent) =>
  one?.mode === other?.mode && one?.turnId === other?.turnId;

/** Why a message can no longer be sent as it was meant. */
export function lapse({ mode, turnId }: Intent, turn: LiveTurn | undefined): string {
  const isLive = turnId === turn?.turnId;
  const running = turn?.status === "TURN_STATUS_RUNNING";
  if (mode === "replace") return `The turn that this was to replace has ${isLive ? "gone on" : "ended"}.`;
  if (mode === "steer" && !(isLive && running))
    return `The turn that this was to steer has ${isLive ? "stopped" : "ended"}.`;
  return `${mode === "steer" ? "A steer" : "Injected text"} cannot carry images, a typed request or a schema.`;
}
