// What the list of schedules and a schedule's own page both show.
import { useRef, useState } from "preact/hooks";
import { command, newKey } from "../api";
import { ForRole } from "../caller";
import { links } from "../router";
import type { Firing, FiringOutcome, RunScheduleResponse, Schedule } from "../types";
import { Badge, Button, ErrorNote, StatusBadge, type Tone, useAction } from "../ui";

export const REFRESH_MS = 3000;

export const schedulePath = (name: string, verb?: string) =>
  `/schedules/${encodeURIComponent(name)}${verb ? `/${verb}` : ""}`;

export const OVERLAPS: Record<string, string> = {
  skip: "Skip the firing",
  allow: "Fire anyway",
  replace: "Cancel that turn, and fire",
};

export const MISSES: Record<string, string> = {
  once: "Fire once",
  skip: "Skip them",
  all: "Fire each of them",
};

const OUTCOMES: Record<FiringOutcome, [string, Tone]> = {
  FIRING_OUTCOME_SUBMITTED: ["Submitted", "neutral"],
  FIRING_OUTCOME_OVERLAPPED: ["Skipped", "warn"],
  FIRING_OUTCOME_MISSED: ["Missed", "warn"],
  FIRING_OUTCOME_RESTORED: ["Skipped after a restore", "warn"],
  FIRING_OUTCOME_FAILED: ["Not submitted", "bad"],
};

/** How its turn stands, or why it has none. */
export function Outcome({ firing: { outcome, turnStatus } }: { firing: Firing }) {
  if (outcome === "FIRING_OUTCOME_SUBMITTED" && turnStatus) return <StatusBadge status={turnStatus} />;
  const [word, tone] = OUTCOMES[outcome];
  return <Badge tone={tone}>{word}</Badge>;
}

export function Marks({ schedule: { paused, fromConfig } }: { schedule: Schedule }) {
  return (
    <>
      {fromConfig && <Badge icon="note">From the config</Badge>}
      {paused && (
        <Badge tone="warn" icon="pause">
          Paused
        </Badge>
      )}
    </>
  );
}

/** Buttons for a row, with what became of the last one used. */
export function Controls({ schedule: { name, paused }, small }: { schedule: Schedule; small?: boolean }) {
  const action = useAction();
  const [fired, setFired] = useState<Firing>();
  // It is kept until a run is confirmed, so that trying again cannot fire twice.
  const key = useRef(newKey());
  const act = (work: () => Promise<unknown>) => () => {
    setFired(undefined);
    void action.run(work);
  };

  async function run() {
    const { firing } = await command<RunScheduleResponse>(schedulePath(name, "run"), {}, key.current);
    key.current = newKey();
    setFired(firing);
  }

  const [verb, label] = paused ? ["resume", "Resume"] : ["pause", "Pause"];
  return (
    <ForRole least="ROLE_USER">
      <Button
        small={small}
        icon="send"
        aim={{ verb: "run", subject: name }}
        disabled={action.busy}
        onClick={act(run)}
      >
        Run now
      </Button>
      <ForRole least="ROLE_APPROVER">
        <Button
          small={small}
          icon={paused ? "play" : "pause"}
          aim={{ verb, subject: name }}
          disabled={action.busy}
          onClick={act(() => command(schedulePath(name, verb)))}
        >
          {label}
        </Button>
      </ForRole>
      <span class="schedule-reply muted" role="status">
        {fired?.sessionId && (
          <>
            It has fired. <a href={links.chat(fired.sessionId)}>Open its session</a>
          </>
        )}
      </span>
      <ErrorNote error={action.error} />
    </ForRole>
  );
}
