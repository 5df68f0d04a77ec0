// What happened to the session itself, between its messages.
import type { ComponentChildren } from "preact";
import { ownLimits } from "../budgets/format";
import { stopCause } from "../calls/TurnControls";
import { amount } from "../judge/format";
import { Source } from "../sessions/copies";
import { cancellationInWords, timerSetInWords } from "../timers/words";
import type { CompactionEnd, Entry, Goal } from "../types";
import { Badge, Code, count, Icon, type IconName, type Tone } from "../ui";

/** The `plugin` of the input in which a session is given its user's notes. */
export const OPENING_NOTES = "Memory notes";

export function Aside({ label, children }: { label: string; children: ComponentChildren }) {
  return (
    <details class="aside">
      <summary>
        <Icon name="right" />
        {label}
      </summary>
      {children}
    </details>
  );
}

const GOALS: Record<NonNullable<Goal["status"]>, [string, Tone]> = {
  GOAL_STATUS_ACTIVE: ["Goal", "accent"],
  GOAL_STATUS_MET: ["Goal met", "good"],
  GOAL_STATUS_BLOCKED: ["Goal blocked", "warn"],
  GOAL_STATUS_OUT_OF_ROUNDS: ["Goal out of rounds", "warn"],
  GOAL_STATUS_CLEARED: ["Goal cleared", "neutral"],
};

export const goalState = ({ status = "GOAL_STATUS_ACTIVE" }: Goal) => GOALS[status];

export const shrinkage = ({ tokensBefore, tokensAfter }: CompactionEnd) =>
  `From about ${amount(tokensBefore)} tokens to ${amount(tokensAfter)}`;

function Mark(props: { icon: IconName; name: string; tone?: Tone; children: ComponentChildren }) {
  return (
    <div class="turn-mark" role="note" aria-label={props.name}>
      <Badge tone={props.tone} icon={props.icon}>
        {props.name}
      </Badge>
      <div class="turn-cause">{props.children}</div>
    </div>
  );
}

export function MarkView({
  entry: { compaction, goalSet, goalEnd, budget, copied, fallback, timerSet, timerEnd },
}: {
  entry: Entry;
}) {
  if (compaction)
    return (
      <div class="compaction" role="note" aria-label="Compacted">
        <p class="turn-mark">
          <Badge icon="shrink">Compacted</Badge>
          {shrinkage(compaction)}
        </p>
        <Aside label="The summary that the model now reads">
          <Code label="Summary" text={compaction.summary!} />
        </Aside>
      </div>
    );
  if (goalSet)
    return (
      <Mark icon="flag" name="Goal set" tone="accent">
        <bdi>{goalSet.objective}</bdi> · at most {count(goalSet.maxRounds ?? 0, "round")}
      </Mark>
    );
  if (goalEnd) {
    const [name, tone] = goalState(goalEnd);
    return (
      <Mark icon="flag" name={name} tone={tone}>
        <bdi>{goalEnd.reason}</bdi>
      </Mark>
    );
  }
  if (budget)
    return (
      <Mark icon="gauge" name="Budget set">
        {ownLimits(budget)}
      </Mark>
    );
  const timer = timerSet ? timerSetInWords(timerSet.input) : timerEnd && cancellationInWords(timerEnd);
  if (timer)
    return (
      <Mark icon="clock" name={timer.name}>
        <p class="clamped">{timer.text}</p>
      </Mark>
    );
  if (fallback)
    return (
      <Mark icon="refresh" name="Fallback" tone="warn">
        The model {fallback.fallback} took over. {stopCause(fallback)}
      </Mark>
    );
  return copied ? (
    <Mark icon="fork" name="Copy">
      <Source copied={copied} />. What is above happened there.
    </Mark>
  ) : null;
}
