// Resumes or cancels many held turns, after showing how many there are.
import { useMemo, useState } from "preact/hooks";
import { asApiError, command, newKey, pause, post } from "../api";
import { useLacksRole } from "../caller";
import { links } from "../router";
import type { HeldTurn, ResumeAllResponse, Waiting } from "../types";
import { Button, capitalised, count, Dialog, enumWord, ErrorNote, Field, sentence, useLoad } from "../ui";

const HOLDS = {
  HOLD_KIND_FAILED: "Failed",
  HOLD_KIND_INTERRUPTED: "Stopped by a person or a plugin",
  HOLD_KIND_RESTORED: "Held by a restore",
  HOLD_KIND_SUSPENDED: "Waiting for an answer",
};
const LISTED_SKIPS = 5;
const RATE_PAUSE_MS = 500;

type Verb = "resume" | "cancel";

/** Adds the pages to `total` as they come, so that a second try goes on where the first stopped. */
async function everyPage(
  send: (pageToken?: string) => Promise<ResumeAllResponse>,
  total: ResumeAllResponse,
): Promise<ResumeAllResponse> {
  for (;;) {
    try {
      const { turns, skipped, cutoff, nextPageToken } = await send(total.nextPageToken);
      total.turns.push(...turns);
      total.skipped.push(...skipped);
      Object.assign(total, { cutoff, nextPageToken });
      if (!nextPageToken) return total;
    } catch (error) {
      // The pages alone may pass the tenant's request rate.
      if (asApiError(error).reason !== "RATE_LIMITED") throw error;
      await pause(RATE_PAUSE_MS);
    }
  }
}

const nothing = (): ResumeAllResponse => ({ turns: [], skipped: [] });

function Skipped({ turns, verb }: { turns: HeldTurn[]; verb: string }) {
  if (!turns.length) return null;
  return (
    <div class="bulk-skipped">
      <p>
        {count(turns.length, "turn")} {verb} skipped:
      </p>
      <ul>
        {turns.slice(0, LISTED_SKIPS).map(({ sessionId, agent, refusal }) => (
          <li key={sessionId}>
            <a href={links.chat(sessionId)}>A session of {agent}</a>: {refusal?.message}.{" "}
            {sentence(refusal?.wayOut ?? "")}
          </li>
        ))}
        {turns.length > LISTED_SKIPS && <li>And {turns.length - LISTED_SKIPS} more.</li>}
      </ul>
    </div>
  );
}

function Choice({
  label,
  value,
  options,
  onChange,
}: {
  label: string;
  value: string;
  options: [value: string, label: string][];
  onChange(value: string): void;
}) {
  return (
    <Field label={label}>
      <select value={value} onChange={(event) => onChange(event.currentTarget.value)}>
        {options.map(([option, text]) => (
          <option key={option} value={option}>
            {text}
          </option>
        ))}
      </select>
    </Field>
  );
}

function BulkDialog({
  verb,
  onDone,
  onClose,
}: {
  verb: Verb;
  onDone(result: ResumeAllResponse): void;
  onClose(): void;
}) {
  const path = `/waiting/${verb}`;
  const [{ held, agent, kind }, setChoice] = useState({ held: "HOLD_KIND_FAILED", agent: "", kind: "" });
  const [reason, setReason] = useState("");
  // One dry run lists every turn of this hold. The other filters only narrow it, so they need no request.
  const {
    data: found,
    error,
    reload,
  } = useLoad(async () => {
    const send = (pageToken?: string) =>
      post<ResumeAllResponse>(path, { filter: { held }, dryRun: true, pageToken });
    return everyPage(send, nothing());
  }, [held]);
  const matches = (turn: HeldTurn) =>
    (!agent || turn.agent === agent) && (!kind || turn.failureKind === kind);
  const taken = found?.turns.filter(matches).length ?? 0;
  const values = (field: "agent" | "failureKind") =>
    [...new Set(found && [...found.turns, ...found.skipped].flatMap((turn) => turn[field] ?? []))].sort();
  const attempt = useMemo(() => ({ key: newKey(), total: nothing() }), [found, agent, kind]);

  async function confirm() {
    const filter = { held, agent, failureKinds: kind ? [kind] : [] };
    // With the cutoff, a turn that was held after the count is left alone.
    const body = { filter, cutoff: found?.cutoff, ...(verb === "cancel" && { reason }) };
    const send = (pageToken?: string) =>
      command<ResumeAllResponse>(path, { ...body, pageToken }, attempt.key);
    onDone(await everyPage(send, attempt.total));
  }

  return (
    <Dialog
      title={`${capitalised(verb)} many turns?`}
      confirm={`${capitalised(verb)} ${found ? count(taken, "turn") : "turns"}`}
      dismiss="Leave them"
      danger={verb === "cancel"}
      blocked={!taken}
      onConfirm={confirm}
      onClose={onClose}
    >
      <Choice
        label="Turns that are"
        value={held}
        options={Object.entries(HOLDS).filter(
          ([hold]) => verb === "cancel" || hold !== "HOLD_KIND_SUSPENDED",
        )}
        onChange={(held) => setChoice({ held, agent: "", kind: "" })}
      />
      <Choice
        label="Agent"
        value={agent}
        options={[["", "Any"], ...values("agent").map((name): [string, string] => [name, name])]}
        onChange={(agent) => setChoice({ held, agent, kind })}
      />
      {held === "HOLD_KIND_FAILED" && (
        <Choice
          label="Kind of failure"
          value={kind}
          options={[
            ["", "Any"],
            ...values("failureKind").map((name): [string, string] => [
              name,
              capitalised(enumWord(name, "FAILURE_KIND")),
            ]),
          ]}
          onChange={(kind) => setChoice({ held, agent, kind })}
        />
      )}
      {verb === "cancel" && (
        <Field label="Reason" hint="Optional">
          <input
            autocomplete="off"
            value={reason}
            onInput={(event) => setReason(event.currentTarget.value)}
          />
        </Field>
      )}
      <ErrorNote error={error} onRetry={reload} />
      <p role="status">
        {found ? `${count(taken, "turn")} to ${verb}.` : !error && "Counting…"}
        {verb === "cancel" && taken > 0 && " A cancelled turn cannot be resumed."}
      </p>
      {verb === "resume" && held === "HOLD_KIND_RESTORED" && (
        <p class="note tone-warn">
          These turns may have gone on after the backup was taken. Check that resuming them repeats nothing,
          such as a payment.
        </p>
      )}
      <Skipped turns={found?.skipped.filter(matches) ?? []} verb="will be" />
    </Dialog>
  );
}

export function BulkActions({ waiting }: { waiting: Waiting[] }) {
  const [asking, setAsking] = useState<Verb>();
  const [done, setDone] = useState<ResumeAllResponse & { verb: Verb }>();
  if (useLacksRole("ROLE_USER")) return null;
  return (
    <>
      {waiting.length > 0 && (
        <>
          <Button onClick={() => setAsking("cancel")}>Cancel all…</Button>
          <Button icon="play" onClick={() => setAsking("resume")}>
            Resume all…
          </Button>
        </>
      )}
      {asking && (
        <BulkDialog
          verb={asking}
          onDone={(result) => setDone({ ...result, verb: asking })}
          onClose={() => setAsking(undefined)}
        />
      )}
      {done && !asking && (
        <Dialog
          title={`${done.verb === "resume" ? "Resumed" : "Cancelled"} ${count(done.turns.length, "turn")}`}
          dismiss="Close"
          onConfirm={async () => {}}
          onClose={() => setDone(undefined)}
        >
          <Skipped turns={done.skipped} verb={done.skipped.length === 1 ? "was" : "were"} />
        </Dialog>
      )}
    </>
  );
}
