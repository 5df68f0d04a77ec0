import { useState } from "preact/hooks";
import { command, sessionPath } from "../api";
import { RaiseDialog } from "../budgets/dialogs";
import { useLacksRole } from "../caller";
import { isHeldByRestore, type LiveTurn } from "../log/conversation";
import type { TurnStop } from "../log/transcript";
import type { BudgetReached, StopSource } from "../types";
import { Button, capitalised, Dialog, enumWord, ErrorNote, Field, Subject, useAction } from "../ui";

const STOPPED_BY: Partial<Record<StopSource, string>> = {
  STOP_SOURCE_HOOK: "By a plugin",
  STOP_SOURCE_PARENT: "By its parent",
};

/** Why a turn is held or over, in a few words. */
export function stopCause({ failure, source, reason, cancelledBy }: Omit<TurnStop, "status">): string {
  if (failure)
    return `${capitalised(enumWord(failure.kind, "FAILURE_KIND"))} failure: ${failure.message ?? ""}`;
  const by = source && STOPPED_BY[source];
  return [cancelledBy ? `By ${cancelledBy}` : by, reason].filter(Boolean).join(": ");
}

function CancelDialog({
  sessionId,
  turnId,
  title,
  onClose,
}: {
  sessionId: string;
  turnId: string;
  title?: string;
  onClose(): void;
}) {
  const [reason, setReason] = useState("");
  const cancel = () => command(sessionPath(sessionId, "turns", turnId, "cancel"), { reason });
  return (
    <Dialog
      title="Cancel this turn?"
      confirm="Cancel turn"
      dismiss="Keep it"
      danger
      onConfirm={cancel}
      onClose={onClose}
    >
      {title && <Subject title={title} />}
      <p class="muted">
        It cannot be resumed. Its open requests are closed, and what its tools have done stays done.
      </p>
      <Field label="Reason" hint="Optional">
        <input autocomplete="off" value={reason} onInput={(event) => setReason(event.currentTarget.value)} />
      </Field>
    </Dialog>
  );
}

/** Stop or resume, and cancel. Key it by the turn, so that a click or a dialog never reaches the next one. */
export function TurnControls({
  sessionId,
  title,
  turn,
  pending,
  reached,
  isChild,
  worksOn,
}: {
  sessionId: string;
  /** The session's, where several are listed, so that a dialog says which one it is about. */
  title?: string;
  turn: LiveTurn;
  pending: boolean;
  /** The limit that it failed on. */
  reached?: BudgetReached;
  /** Only its parent may resume it. */
  isChild?: boolean;
  /** It has children or timers, which go on while it is suspended. */
  worksOn?: boolean;
}) {
  const action = useAction();
  const [cancelling, setCancelling] = useState(false);
  const [raising, setRaising] = useState(false);
  const [onlyReads, mayNotRaise] = [useLacksRole("ROLE_USER"), useLacksRole("ROLE_APPROVER")];
  if (onlyReads) return null;
  const suspended = turn.status === "TURN_STATUS_SUSPENDED";
  const running = turn.status === "TURN_STATUS_RUNNING" || (suspended && !!worksOn && !isChild);
  const toggle = () =>
    action.run(() => command(sessionPath(sessionId, "turns", turn.turnId, running ? "interrupt" : "resume")));
  return (
    <>
      <Button small kind="quiet" onClick={() => setCancelling(true)}>
        Cancel turn
      </Button>
      {cancelling && (
        <CancelDialog
          sessionId={sessionId}
          turnId={turn.turnId}
          title={title}
          onClose={() => setCancelling(false)}
        />
      )}
      {reached && !isChild && !mayNotRaise && (
        <Button small kind="primary" onClick={() => setRaising(true)}>
          Raise budget…
        </Button>
      )}
      {reached && raising && (
        <RaiseDialog
          sessionId={sessionId}
          turnId={turn.turnId}
          title={title}
          reached={reached}
          onClose={() => setRaising(false)}
        />
      )}
      {(running || (!suspended && (!pending || isHeldByRestore(turn)) && !isChild)) && (
        <Button
          small
          aim={{ verb: running ? "stop" : "resume", subject: turn.turnId, urgent: running }}
          icon={running ? "stop" : "play"}
          busy={action.busy}
          onClick={toggle}
        >
          {running ? "Stop" : "Resume"}
        </Button>
      )}
      <ErrorNote error={action.error} />
    </>
  );
}
