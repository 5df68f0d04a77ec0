// The protos' JSON form. A field at its default is left out, and a 64-bit number is a string.

export type TurnStatus = `TURN_STATUS_${
  "QUEUED" | "RUNNING" | "SUSPENDED" | "INTERRUPTED" | "FAILED" | "COMPLETED" | "CANCELLED" | "REJECTED"}`;

export interface Usage {
  inputTokens?: string;
  outputTokens?: string;
  cachedTokens?: string;
  reasoningTokens?: string;
  cacheWriteTokens?: string;
  cost?: number;
}

export type Scope = "turn" | "session";
export type Measure = "steps" | "tokens" | "cost" | "seconds";
/** What was spent, or what may be. */
export type Amounts = Partial<Record<Measure, number | string>>;
export type Budget = Partial<Record<Scope, Amounts>>;

export interface BudgetReached {
  scope: string;
  measure: string;
  limit?: number;
  spent?: number;
}

export interface Goal {
  objective?: string;
  status?: `GOAL_STATUS_${"ACTIVE" | "MET" | "BLOCKED" | "OUT_OF_ROUNDS" | "CLEARED"}`;
  rounds?: number;
  maxRounds?: number;
  reason?: string;
}

export interface Attachment {
  mediaType?: string;
  data?: string;
  uri?: string;
  name?: string;
}

export interface ChildReport {
  callId: string;
  sessionId: string;
  status?: TurnStatus;
  spent?: Amounts;
  actions?: { sessionId: string; requestId: string }[];
}

export interface Copied {
  sourceSessionId?: string;
  imported?: boolean;
}

export interface CompactionStart {
  cause?: string;
  model?: string;
  tokensBefore?: string;
  window?: string;
}

export interface CompactionEnd {
  summary?: string;
  usage?: Usage;
  failure?: Failure;
  tokensBefore?: string;
  tokensAfter?: string;
  inputSeq?: number;
}

export interface Retry {
  failure?: Failure;
  retry?: number;
  delayMs?: number;
  fallback?: string;
}

export interface Failure {
  kind?: string;
  message?: string;
  budget?: BudgetReached;
}

export interface Session {
  sessionId: string;
  name?: string;
  agent: string;
  createTime: string;
  updateTime: string;
  lastSeq?: number;
  title?: string;
  preview?: string;
  turnId?: string;
  turnStatus?: TurnStatus;
  queuedTurnIds?: string[];
  pendingActions?: number;
  usage?: Usage;
  parent?: { sessionId: string; lineage?: string[] };
  children?: ChildReport[];
  goal?: Goal;
  budget?: Budget;
  spent?: Amounts;
  copied?: Copied;
}

export interface Turn {
  turnId: string;
  status: TurnStatus;
  steps?: number;
  usage?: Usage;
  failure?: Failure;
  source?: string;
  reason?: string;
  inputSeq?: number;
  spent?: Amounts;
}

export interface Agent {
  name: string;
  decides?: boolean;
  model?: string;
  description?: string;
  requestSchema?: unknown;
  answerSchema?: unknown;
}

export interface PendingAction {
  requestId: string;
  kind: `ACTION_KIND_${"APPROVAL" | "EXTERNAL" | "RECONCILE"}`;
  turnId: string;
  callId: string;
  tool: string;
  arguments?: unknown;
  expireTime?: string;
  /** The session that made the call, which may be a descendant. */
  sessionId?: string;
  /** Why an approval is needed. */
  reason?: string;
}

export interface Waiting {
  session: Session;
  turn?: Turn;
  actions?: PendingAction[];
}

export interface Input {
  kind: `INPUT_KIND_${"REQUEST" | "STEER" | "INJECT"}`;
  text?: string;
  plugin?: string;
  manual?: boolean;
  context?: unknown;
  images?: Attachment[];
  answerSchema?: unknown;
  request?: unknown;
  goalRound?: number;
  compacts?: boolean;
}

export interface ToolCall {
  callId: string;
  name?: string;
  arguments?: unknown;
}

export interface ToolResult {
  callId: string;
  status: string;
  text?: string;
  attachments?: Attachment[];
  structured?: unknown;
}

export interface ApprovalDecided {
  requestId: string;
  callId: string;
  outcome: string;
  reason?: string;
  decidedBy?: string;
}

export interface TurnStop {
  status: TurnStatus;
  failure?: Failure;
  source?: string;
  reason?: string;
  usage?: Usage;
}

export interface LogEvent {
  type: string;
  sessionId: string;
  seq: number;
  time: string;
  turnId?: string;
  runId?: string;
  step?: number;
  ignorable?: boolean;
  inboxSpliced?: {
    accepted?: Input;
    discardedSeqs?: number[];
    releasedSeqs?: number[];
    reason?: string;
    replacedSeq?: number;
  };
  turnStart?: { agent?: string };
  turnHold?: TurnStop;
  turnResume?: { renewsStepLimit?: boolean };
  turnEnd?: TurnStop;
  runStart?: { epoch?: number; workerId?: string };
  runEnd?: { outcome: string };
  stepEnd?: { partial?: boolean };
  userMessage?: { inputSeq: number };
  assistantChunk?: { text?: string; reasoning?: string };
  assistantMessage?: { text?: string; reasoning?: { text?: string }[]; usage?: Usage; finishReason?: string };
  llmRetry?: Retry;
  judgeProgress?: { stage?: string; done?: number; total?: number };
  toolCall?: ToolCall;
  toolDispatch?: { callId: string; requestId?: string };
  toolResult?: ToolResult;
  toolLost?: { callId: string; requestId?: string };
  toolReconciled?: {
    requestId: string;
    callId: string;
    runAgain?: boolean;
    reason?: string;
    decidedBy?: string;
  };
  approvalAsked?: { requestId: string; callId: string; reason?: string; expireTime?: string };
  approvalDecided?: ApprovalDecided;
  compactionStart?: CompactionStart;
  compactionEnd?: CompactionEnd;
  childStart?: { callId: string; sessionId: string; agent?: string };
  childReport?: ChildReport;
  childEnd?: ChildReport & { failure?: Failure };
  goalSet?: Goal;
  goalEnd?: Goal;
  budgetSet?: Budget;
  sessionCopied?: Copied;
}

export interface Entry {
  seq: number;
  turnId?: string;
  input?: { input: Input; state: `INPUT_STATE_${"ACCEPTED" | "APPLIED" | "DISCARDED" | "REPLACED"}` };
  answer?: {
    text?: string;
    reasoning?: string;
    state: `ANSWER_STATE_${"STREAMING" | "COMPLETE" | "PARTIAL"}`;
  };
  call?: {
    call: ToolCall;
    dispatched?: boolean;
    approval?: ApprovalDecided;
    result?: ToolResult;
    childSessionId?: string;
  };
  hold?: TurnStop;
  end?: TurnStop;
  compaction?: CompactionEnd;
  goalSet?: Goal;
  goalEnd?: Goal;
  budget?: Budget;
  copied?: Copied;
  fallback?: Retry;
}
