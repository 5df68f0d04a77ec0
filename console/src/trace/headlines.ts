// The one line that stands for each span.
import { parkedState } from "../calls/ToolCard";
import { OPENING_NOTES, shrinkage } from "../chat/marks";
import { amount, gateName, likeliestFirst, percent, verdict } from "../judge/format";
import { triggerName } from "../timers/words";
import type { JudgeDecision } from "../types";
import { capitalised, count, enumWord, type IconName, type Tone } from "../ui";
import {
  type AnswerSpan,
  type CallSpan,
  type CompactionSpan,
  hasFailed,
  type InputSpan,
  type Span,
} from "./spans";

export interface Headline {
  icon: IconName;
  name: string;
  gist?: string;
  /** The colour of its bar. */
  tone: Tone;
  badge?: [string, Tone];
}

const INPUTS = {
  INPUT_KIND_REQUEST: ["Request", "chat"],
  INPUT_KIND_STEER: ["Steer", "steer"],
  INPUT_KIND_INJECT: ["Note", "note"],
} as const;
const HOLDS: Record<string, string> = {
  TURN_STATUS_SUSPENDED: "Waiting for an answer",
  TURN_STATUS_INTERRUPTED: "Stopped",
  TURN_STATUS_FAILED: "Failed",
};
const BAD_ENDS = ["failed", "crashed", "outage", "rejected"];

export function headline(span: Span): Headline {
  switch (span.kind) {
    case "input":
      return ofInput(span);
    case "compaction":
      return ofCompaction(span);
    case "change":
      return { icon: span.icon, name: span.name, gist: span.text, tone: span.tone };
    case "run": {
      const outcome = enumWord(span.outcome, "RUN_OUTCOME") || "running";
      const tone = BAD_ENDS.includes(outcome) ? "bad" : "neutral";
      return {
        icon: "play",
        name: `Run ${span.number}`,
        tone,
        badge: [outcome === "waiting" ? "Paused" : capitalised(outcome), tone],
      };
    }
    case "hold": {
      const { status, failure, reason } = span.hold;
      return {
        icon: "pause",
        name: HOLDS[status]!,
        gist: failure?.message ?? reason,
        tone: failure ? "bad" : "warn",
      };
    }
    case "answer":
      return ofAnswer(span);
    case "call":
      return ofCall(span);
    case "judgement":
      return ofJudgement(span.decision);
    case "learning": {
      const { stage, done, total } = span.progress;
      const gist = `${stage}, ${amount(done)} of ${amount(total)}`;
      return { icon: "scales", name: "Learning the examples", gist, tone: "neutral" };
    }
  }
}

function ofInput({ input, dropped, end }: InputSpan): Headline {
  const { kind, text, request, images, plugin, goalRound, compacts, approval, trigger } = input;
  const isNotes = plugin === OPENING_NOTES;
  const [name, icon] = trigger ? triggerName(trigger) : INPUTS[kind];
  const state = dropped ?? (!end && "Not applied yet");
  return {
    icon: approval ? "shield" : goalRound ? "flag" : compacts ? "shrink" : icon,
    name: goalRound
      ? `Goal round ${goalRound}`
      : compacts
        ? "Request to compact"
        : approval
          ? "News of a parked call"
          : isNotes
            ? "Notes about the user"
            : name,
    gist: [
      trigger?.schedule,
      !isNotes && plugin,
      images && count(images.length, "image"),
      text ?? JSON.stringify(request),
    ]
      .filter(Boolean)
      .join(" · "),
    tone: "neutral",
    badge: state ? [state, "neutral"] : undefined,
  };
}

function ofCompaction(span: CompactionSpan): Headline {
  const { failure, summary, end } = span;
  return {
    icon: "shrink",
    name: "Compaction",
    gist: summary ? shrinkage(span) : failure?.message,
    tone: failure ? "bad" : "accent",
    badge: failure ? ["Failed", "bad"] : end && !summary ? ["Unfinished", "warn"] : undefined,
  };
}

function ofAnswer(span: AnswerSpan): Headline {
  const { model, apart, failure, end } = span;
  const name = apart
    ? `Model ${model}, for ${apart.purpose}`
    : model
      ? `Model ${model}`
      : end
        ? "Reply"
        : "Deciding";
  const icon = model ? "helm" : "chat";
  if (failure) {
    const badge: Headline["badge"] = [
      span.fallback ? "Fell back" : span.retryDelayMs === undefined ? "Failed" : "Retried",
      "bad",
    ];
    return {
      icon,
      name,
      gist: `${enumWord(failure.kind, "FAILURE_KIND")} · ${failure.message ?? ""}`,
      tone: "bad",
      badge,
    };
  }
  return {
    icon,
    name,
    gist: span.text,
    tone: "accent",
    badge: span.rejection
      ? ["Rejected", "warn"]
      : span.unfinished
        ? ["Unfinished", "warn"]
        : span.cut
          ? ["Cut short", "warn"]
          : span.omittedTools
            ? [`${count(span.omittedTools.length, "tool")} left out`, "warn"]
            : undefined,
  };
}

function ofCall(span: CallSpan): Headline {
  const { call, result, late, reconciled, awaiting, child, approval, changed } = span;
  const status = enumWord(result?.status, "RESULT_STATUS");
  const failed = hasFailed(span);
  const [fate, tone] = parkedState(approval);
  const line: Headline = {
    icon: child ? "family" : "tool",
    name: call.name ?? "Unnamed tool",
    gist: JSON.stringify(changed ?? call.arguments),
    tone: failed ? "bad" : status === "parked" ? "warn" : "good",
    badge: late
      ? ["Reported late", "warn"]
      : reconciled
        ? ["Reconciled", failed ? "bad" : "neutral"]
        : failed
          ? [capitalised(status), "bad"]
          : awaiting
            ? [awaiting, "warn"]
            : status === "parked"
              ? [fate, tone]
              : changed === undefined
                ? undefined
                : ["Changed", "neutral"],
  };
  const isWithdrawn = result?.source === "STOP_SOURCE_WORKFLOW";
  return isWithdrawn ? { ...line, tone: "neutral", badge: ["Withdrawn", "neutral"] } : line;
}

export function effect(decision: JudgeDecision): [string, Tone] {
  if (decision.failed) return ["Failed", "bad"];
  if (decision.mode === "GATE_MODE_SHADOW") return ["Shadow", "neutral"];
  if (decision.choice?.proposal) return ["Asks for a yes", "warn"];
  if (decision.choice?.confirmed) return ["Confirmed", "accent"];
  if (decision.applied) return ["Applied", "accent"];
  return [decision.gate === "GATE_ACTION" ? "Fallback" : "Not applied", "warn"];
}

function ofJudgement(decision: JudgeDecision): Headline {
  const { gate, probabilities, choice } = decision;
  const guard = gate === "GATE_GUARD";
  const [name, probability] = guard
    ? ["safe", probabilities?.safe]
    : choice?.picked
      ? [choice.picked, choice.confidence]
      : (likeliestFirst(probabilities)[0] ?? []);
  const said = verdict(decision);
  const odds =
    probability === undefined ? "" : ` · ${name === said ? "" : `${name} `}${percent(probability)}`;
  return {
    icon: guard ? "shield" : "scales",
    name: gateName(gate),
    gist: said + odds,
    tone: "neutral",
    badge: effect(decision),
  };
}
