// What a trace is made of. Times are Unix milliseconds.
import type { TurnStop } from "../log/transcript";
import type {
  Allowance,
  ApprovalDecided,
  CompactionEnd,
  CompactionStart,
  CutReason,
  Failure,
  Input,
  JudgeDecision,
  JudgeProgress,
  LlmRequest,
  OmittedTool,
  ToolCall,
  ToolResult,
  TurnStatus,
  Usage,
} from "../types";
import type { IconName, Tone } from "../ui";

export interface Period {
  start: number;
  /** Absent while it goes on. */
  end?: number;
}

interface Placed extends Period {
  /** Of the event that opened it. */
  seq: number;
  /** 0 for what belongs to the turn as a whole. */
  step: number;
}

export interface InputSpan extends Placed {
  kind: "input";
  input: Input;
  /** Why no model saw it. */
  dropped?: "Discarded" | "Replaced";
}

export interface RunSpan extends Placed {
  kind: "run";
  number: number;
  runId?: string;
  workerId?: string;
  outcome?: string;
  /** What its end says was used, if that belongs to no attempt. */
  usage?: Usage;
}

export interface HoldSpan extends Placed {
  kind: "hold";
  hold: TurnStop;
  /** What its failure used, if that belongs to no attempt. */
  usage?: Usage;
}

/** One attempt at a step's answer, or at a request apart from the conversation. */
export interface AnswerSpan extends Placed {
  kind: "answer";
  /** Empty when a decision agent answers by itself. */
  model: string;
  apart?: LlmRequest;
  text: string;
  reasoning: string;
  firstChunk?: number;
  usage?: Usage;
  finishReason?: string;
  failure?: Failure;
  retryDelayMs?: number;
  /** The model that was asked next, if that was another. */
  fallback?: string;
  /** It ended with no whole answer and no failure of its own. */
  unfinished?: boolean;
  /** Why the provider ended its answer early. */
  cut?: CutReason;
  /** Why its answer was sent back to the model. */
  rejection?: string;
  /** The agent's tools that this model's server would have refused. */
  omittedTools?: OmittedTool[];
  /** Of the event that ended it. */
  endSeq?: number;
}

export interface CallSpan extends Placed {
  kind: "call";
  call: ToolCall;
  /** Parts of it in which it waited for a person or an application. */
  waits: Period[];
  awaiting?: string;
  history: { time: number; text: string }[];
  approval?: ApprovalDecided;
  /** The approver's arguments, if they changed the model's. */
  changed?: unknown;
  result?: ToolResult;
  late?: ToolResult;
  /** A person stated its result. */
  reconciled?: boolean;
  child?: { sessionId: string; agent?: string; spent?: Allowance };
}

/** One attempt at a summary. */
export interface CompactionSpan extends Placed, CompactionStart, CompactionEnd {
  kind: "compaction";
}

/** A change to the session itself, such as to its goal, while the turn was live. */
export interface ChangeSpan extends Placed {
  kind: "change";
  icon: IconName;
  name: string;
  tone: Tone;
  text?: string;
}

export interface JudgementSpan extends Placed {
  kind: "judgement";
  decision: JudgeDecision;
}

export interface LearningSpan extends Placed {
  kind: "learning";
  progress: JudgeProgress;
}

export type Span =
  | InputSpan
  | RunSpan
  | HoldSpan
  | AnswerSpan
  | CallSpan
  | JudgementSpan
  | LearningSpan
  | CompactionSpan
  | ChangeSpan;

export interface Trace {
  status: TurnStatus;
  /** Why it is held now, or how it ended. */
  stop?: TurnStop;
  /** From the request's acceptance to the turn's end. */
  whole: Period;
  /** Parts of that in which the turn was queued or held. */
  idle: Period[];
  spans: Span[];
  /** A fork can start from any step up to this one. */
  finishedSteps: number;
}

export const ofKind = <K extends Span["kind"]>(spans: Span[], kind: K) =>
  spans.filter((span): span is Extract<Span, { kind: K }> => span.kind === kind);

export const hasFailed = ({ result }: CallSpan) =>
  !!result && !/_(OK|PARKED)$/.test(result.status) && result.source !== "STOP_SOURCE_WORKFLOW";

export const lengthOf = ({ start, end }: Period, now: number) => Math.max(0, (end ?? now) - start);

const AMOUNTS = [
  "inputTokens",
  "outputTokens",
  "cachedTokens",
  "reasoningTokens",
  "cacheWriteTokens",
] as const;

export function sumOf(...parts: (Usage | undefined)[]): Usage | undefined {
  const usages = parts.filter((part) => !!part);
  if (usages.length < 2) return usages[0];
  const total = (field: keyof Usage) => usages.reduce((sum, usage) => sum + Number(usage[field] ?? 0), 0);
  return {
    ...Object.fromEntries(AMOUNTS.filter(total).map((field) => [field, `${total(field)}`])),
    cost: total("cost"),
    estimated: usages.some((usage) => usage.estimated),
  };
}

/** By every attempt, failed and unfinished ones too, as the turn's own totals are. */
export function used(spans: Span[]) {
  const total = spans.reduce<Usage | undefined>(
    (sum, span) => ("usage" in span ? sumOf(sum, span.usage) : sum),
    undefined,
  );
  const { inputTokens = 0, outputTokens = 0, cost = 0, estimated } = total ?? {};
  return { input: Number(inputTokens), output: Number(outputTokens), cost, estimated };
}
