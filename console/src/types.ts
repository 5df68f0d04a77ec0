// Generated from the protos by `make stubs`. To change it, edit them or scripts/generate-types.
// The HTTP API's replies. A field at its default is left out, and a 64-bit number is a string.

/** What a decision agent chose to do. The same `version` and `state_hash` give the same choice. */
export interface ActionChoice {
  /** Such as `v2`. A session stays on the version of its first choice. */
  version?: string;
  /** SHA-256, in hex, of all that the choice depends on. */
  stateHash?: string;
  outcome?: ActionOutcome;
  /** The action that is taken, asked about or declined. */
  action?: string;
  /** The judge's own pick, which after a fallback differs from `action`; `none` if nothing fits. */
  picked?: string;
  /** The probability of `picked`. */
  confidence?: number;
  /** The words that `picked` was chosen for: the message, or one request in it. Empty when the message only answered a question, or a failure led to the fallback. */
  text?: string;
  /** A JSON object of the valid parameters so far. */
  parameters?: unknown;
  /** With ASK: the parameter, and the values that it could be if it is ambiguous. */
  askedFor?: string;
  candidates?: string[];
  /** The parameters for which this message gave a value that is not valid. */
  invalid?: string[];
  /** With ASK or CONFIRM: how often the user was asked the same before. */
  askedBefore?: number;
  fallbackReason?: FallbackReason;
  /** Further requests of the same message, which are decided after this one. */
  later?: string[];
  /** Requests to the judge or a model that were sent again. */
  retries?: number;
  /** The call or the reply of `picked` failed. This fallback reads no message, and has no state hash. */
  afterFailure?: boolean;
  /** With CONFIRM, and with a FALLBACK that also waits for a yes: SHA-256, in hex, of the call that a yes makes. No call is made now. */
  proposal?: string;
  /** With ACT: the user said yes to this very call. A plain yes or no is not put to the judge, and its choice has no state hash. */
  confirmed?: boolean;
  /** The message reads as a change to an action that is done already, which would now be done again. */
  amends?: boolean;
  /** By each action with effects that was considered: the probability that the message asks for it. */
  requested?: Record<string, number>;
  /** Why the reader did not read the message, though an action with effects was considered. */
  unread?: string;
}

/** A decision counts under the action that the judge picked, even when the fallback was taken. One whose call or reply failed counts once in `decisions`, and in `fallbacks` besides its own outcome. */
export interface ActionFigures {
  /** Empty for a total. */
  action?: string;
  decisions?: number;
  acted?: number;
  asked?: number;
  declined?: number;
  fallbacks?: number;
  /** By FallbackReason, in lower case and without its prefix. */
  fallbackReasons?: Record<string, number>;
  /** The mean probability of the pick, over the decisions that have a text. */
  confidence?: number;
  /** The sum of the next two. */
  retries?: number;
  askedAgain?: number;
  requestsResent?: number;
  /** Decisions that met a value which is not valid. */
  validationFailures?: number;
  /** Decisions that a person marked, and those among them whose pick was right. */
  marked?: number;
  right?: number;
}

export type ActionKind =
  | "ACTION_KIND_APPROVAL"
  | "ACTION_KIND_EXTERNAL"
  | "ACTION_KIND_RECONCILE";

export type ActionOutcome =
  | "ACTION_OUTCOME_ACT"
  | "ACTION_OUTCOME_ASK"
  | "ACTION_OUTCOME_DECLINED"
  | "ACTION_OUTCOME_FALLBACK"
  | "ACTION_OUTCOME_CONFIRM";

export interface AddNoteResponse {
  note?: Note;
}

export interface AgentSummary {
  name: string;
  /** It picks among declared actions, and has no model of its own to talk to. */
  decides?: boolean;
  /** Its model's name in the config. Empty for a decision agent or a workflow. */
  model?: string;
  description?: string;
  /** JSON Schemas, for an agent that takes typed requests or gives typed answers. */
  requestSchema?: unknown;
  answerSchema?: unknown;
  /** It is a `pilothouse.Agent`. `hooks` says which of `instructions` and `validate` it has as functions. */
  declaredInPython?: boolean;
  hooks?: string[];
  /** Its calls that need an approval are parked, and the conversation goes on. */
  backgroundApprovals?: boolean;
  /** Set if it keeps notes about its users. See NoteService. */
  memory?: MemoryLimits;
  /** A function takes its steps. It reads no steers, injected text or images, and pursues no goal. */
  isWorkflow?: boolean;
  /** Set if it can set timers for itself. */
  followUps?: FollowUpLimits;
  /** What this caller's requests may set, and the agent heeds: `answer_schema`, and fields of ModelSettings. */
  requestOptions?: string[];
}

export interface AgentVersion {
  /** Such as `v2`. */
  version: string;
  /** Of new sessions. */
  share?: number;
  createTime?: string;
  /** It is the one that was last declared. */
  declared?: boolean;
  /** The version that LearnAgent made it from. */
  learnedFrom?: string;
  /** A hash of all that its heads were taught from. Empty for a remote engine. */
  head?: string;
  /** Such as `local`, with its encoder or model. */
  engine?: string;
  examples?: number;
  /** The marks that its heads have learned. */
  marks?: number;
}

export interface AgentVersions {
  agent?: string;
  /** Oldest first. */
  versions: AgentVersion[];
  /** Counts the changes of shares. */
  revision?: number;
  /** The version that the call taught or learned. */
  taught?: string;
}

/** Each limit counts the session's descendants too. One that is unset does not limit. */
export interface Allowance {
  steps?: string;
  /** Input and output together. */
  tokens?: string;
  cost?: number;
  /** Time spent running. Time in the queue or held does not count. */
  seconds?: number;
}

export interface Answer {
  noul?: NoulAnswer;
  choice?: ChoiceAnswer;
  score?: ScoreAnswer;
  /** A hash of the question's content. Heads and labels belong to it. */
  questionKey: string;
  /** `local` for a head or the encoder alone, `reader`, `system_one`, `logprobs`, or `label` for a person's label of this very state. */
  engine?: string;
  /** `untaught`, `shipped`, or a taught head's version such as `v3`. Empty for a remote engine. */
  headVersion?: string;
  /** Why the reader did not answer, if it is on and the question has no head. The encoder has then only compared the state with the criteria, and the instructions were not read. */
  unread?: string;
}

export interface AnswerEntry {
  text?: string;
  reasoning?: string;
  state: AnswerState;
  /** Set when the provider ended the text before the model had finished it. */
  cut?: CutReason;
}

export type AnswerState =
  | "ANSWER_STATE_STREAMING"
  | "ANSWER_STATE_COMPLETE"
  | "ANSWER_STATE_PARTIAL";

/** A tool call waits for a person's approval. Answer it with Respond. An approved call is asked about again if it then cannot start, as when a deploy has changed its tool. */
export interface ApprovalAsked {
  requestId: string;
  callId: string;
  /** SHA-256 of the arguments, in hex. The approval holds for these alone, or for the approver's own. */
  argumentsHash?: string;
  reason?: string;
  expireTime?: string;
  /** The tool's own wording of what the call would do, if it has one. */
  summary?: string;
  /** The call is parked. Its tool/result follows, and the request stays pending after its turn has ended. */
  background?: boolean;
  /** With `background`: the id of the tool/call that will carry it out, if it is approved. */
  laterCallId?: string;
  /** A hash of the model's arguments that ignores spacing and the order of keys. */
  argumentsKey?: string;
}

/** Its event has the id of the turn that made the call, which for a parked call may have ended. A parked call that is approved and has not started can still be withdrawn or cancelled, by a second such event. */
export interface ApprovalDecided {
  requestId: string;
  callId: string;
  outcome: ApprovalOutcome;
  reason?: string;
  /** Who answered: a key's name or a token's subject. Empty for an expiry. */
  decidedBy?: string;
  /** The person for whom they said that they answered. */
  onBehalfOf?: string;
  /** Set if the approver changed the arguments. The call runs with these, and tool/call keeps the model's. */
  arguments?: unknown;
  /** A user token does not see those, as it does not see the call's own. */
  internal?: boolean;
}

export type ApprovalOutcome =
  | "APPROVAL_OUTCOME_ALLOWED"
  | "APPROVAL_OUTCOME_DENIED"
  | "APPROVAL_OUTCOME_CANCELLED"
  | "APPROVAL_OUTCOME_EXPIRED"
  | "APPROVAL_OUTCOME_WITHDRAWN";

/** The next piece of the answer that the model is streaming. */
export interface AssistantChunk {
  text?: string;
  reasoning?: string;
}

/** A whole answer. Its calls follow as tool/call events in the same commit. */
export interface AssistantMessage {
  text?: string;
  reasoning?: Reasoning[];
  usage?: Usage;
  /** The provider's own word, for the record. The content decides what happens next. For a decision agent it is empty, or says why its fallback failed. */
  finishReason?: string;
  /** A decision agent's: the turn's answer is all such messages together, and not only the last. */
  isPart?: boolean;
  /** Set when the text is incomplete. */
  cut?: CutReason;
  /** Why a final answer was not accepted: it does not fit its schema, or a validator refused it. Do not show it, and discard its chunks. The model is asked to correct it. */
  rejection?: string;
  /** For a hosted agent: what its framework needs to rebuild this message, besides the fields above. */
  frameworkData?: unknown;
  /** For a hosted agent: a JSON object with the keys of its state that this step set, and null for any removed. */
  stateChange?: unknown;
}

/** An image, or any other part of an input or a result that is not plain text. */
export interface Attachment {
  /** Such as `image/png`. */
  mediaType?: string;
  /** In base64. Empty for a link, and for a part that was too large to keep. */
  data?: string;
  /** Where a tool says that it is. Nothing fetches it. */
  uri?: string;
  name?: string;
}

export interface AwaitResponse {
  turn?: Turn;
  /** The turn is completed, cancelled or rejected. A held turn is not done. */
  done?: boolean;
}

/** The limits for each turn, and for the whole session. */
export interface Budget {
  turn?: Allowance;
  session?: Allowance;
}

export type BudgetMeasure =
  | "BUDGET_MEASURE_STEPS"
  | "BUDGET_MEASURE_TOKENS"
  | "BUDGET_MEASURE_COST"
  | "BUDGET_MEASURE_SECONDS";

export interface BudgetReached {
  scope: BudgetScope;
  measure: BudgetMeasure;
  limit?: number;
  spent?: number;
}

export type BudgetScope =
  | "BUDGET_SCOPE_TURN"
  | "BUDGET_SCOPE_SESSION";

/** One side is unset for a call that only the other made. */
export interface CallComparison {
  old?: ComparedCall;
  new?: ComparedCall;
  changes?: ChangeKind[];
  /** What changed, in a few words. */
  note?: string;
}

export interface CallEntry {
  call: ToolCall;
  dispatched?: boolean;
  /** The latest answer, with the arguments of any earlier one that changed them. */
  approval?: ApprovalDecided;
  result?: ToolResult;
  /** Set when a child session works on it. */
  childSessionId?: string;
  /** Of its latest dispatch. */
  startTime?: string;
  /** One for each time that its outcome was unknown and a person stated it. */
  reconciliations?: ToolReconciled[];
  /** What it returned after a cancel had closed it as unknown. No model saw this. */
  late?: ToolResult;
  /** Set for a workflow's timer or question. */
  wait?: Wait;
}

/** As ResumeAllResponse. */
export interface CancelAllResponse {
  turns: HeldTurn[];
  skipped: HeldTurn[];
  cutoff?: string;
  nextPageToken?: string;
}

export interface CancelResponse {
}

export interface CancelTimerResponse {
}

/** A way in which a replayed turn differs from the recorded one. */
export type ChangeKind =
  | "CHANGE_KIND_DIVERGENCE"
  | "CHANGE_KIND_CALLS"
  | "CHANGE_KIND_APPROVALS"
  | "CHANGE_KIND_STATUS"
  | "CHANGE_KIND_OUTPUT"
  | "CHANGE_KIND_CHECKS"
  | "CHANGE_KIND_ANSWER"
  | "CHANGE_KIND_STEPS";

export interface CheckAnswer {
  /** `true` or `false`, a choice's option, or a score's level. */
  label?: string;
  probability?: number;
  /** Set if the check expects an answer. */
  passed?: boolean;
}

/** The judge's answers to one question, about the old and the new turn. */
export interface CheckComparison {
  name: string;
  old: CheckAnswer;
  new: CheckAnswer;
  /** It counts as CHANGE_KIND_CHECKS. */
  changed?: boolean;
}

/** A descendant's call that waits for a person or an application. ListPending gives all of it. */
export interface ChildAction {
  /** The session that made the call. */
  sessionId: string;
  requestId: string;
  tool?: string;
  /** As in Wait. */
  forUser?: boolean;
}

/** The call's tool/result follows, and has the child's answer. */
export interface ChildEnd {
  callId: string;
  sessionId: string;
  status?: TurnStatus;
  spent?: Spending;
  failure?: Failure;
}

/** What a child spent beyond its child/end, before the cancel reached it and its descendants. */
export interface ChildLate {
  sessionId?: string;
  spent?: Spending;
}

/** The progress of a child session and its descendants. It replaces any earlier report. */
export interface ChildReport {
  callId: string;
  sessionId: string;
  status?: TurnStatus;
  spent?: Spending;
  actions?: ChildAction[];
  /** Set while it, or a descendant, waits out a rate limit or an outage, or waits for a tool worker. */
  wait?: ModelWait;
}

/** A dispatched call goes on in a child session. The parent needs no runner until it ends. */
export interface ChildStart {
  callId: string;
  sessionId: string;
  agent?: string;
  /** The child's request. */
  input?: Input;
  /** As in ParentLinked. */
  tools?: string[];
}

export interface ChoiceAnswer {
  choice: string;
  probabilities: Record<string, number>;
  /** How sharp the probabilities are: (p_max - 1/n) / (1 - 1/n), and 1 for a single option. */
  confidence?: number;
}

export interface ClaimToolCallResponse {
  /** If false, forget the call. If true, run it. An idempotent call that is run again after a crash is granted despite a `refusal`, since the check may be seeing the call's own effect. */
  granted?: boolean;
  /** Start the tool only within this many milliseconds of sending the claim. If more have passed, as when the process was paused, the call may have been given up: claim it again. */
  startWithinMs?: number;
}

export interface ClearGoalResponse {
}

export interface CompactResponse {
  turnId?: string;
}

export type CompactionCause =
  | "COMPACTION_CAUSE_WINDOW"
  | "COMPACTION_CAUSE_OVERFLOW"
  | "COMPACTION_CAUSE_REQUESTED";

/** Unless it failed, later requests have the summary in place of the history up to `through_seq`. The log keeps all of it. */
export interface CompactionEnd {
  throughSeq?: number;
  summary?: string;
  usage?: Usage;
  failure?: Failure;
  tokensBefore?: string;
  tokensAfter?: string;
  /** The request to compact that this settles. It leaves the inbox. With nothing to compact, there is no summary and no compaction/start. */
  inputSeq?: number;
  /** The turn's request and steers, from before `through_seq`, that follow the summary as they are. */
  keptSeqs?: number[];
}

/** One attempt at a summary. The summariser's request is rebuilt from this and the history. */
export interface CompactionStart {
  cause?: CompactionCause;
  /** The step/end up to which the history is summarised. */
  throughSeq?: number;
  /** As in RequestHeader. */
  model?: string;
  providerModel?: string;
  system?: string;
  /** A JSON object, with the model's defaults. */
  settings?: unknown;
  /** The summariser gets an excerpt of any longer step. 0 is no limit. */
  excerptBytes?: number;
  /** An estimate of the request's size as it stands. */
  tokensBefore?: string;
  /** The window that the runner goes by, which an overflow may have shown to be less than the config's. */
  window?: string;
  /** The config's or the server's own, or 0. What an overflow showed holds until this changes. */
  configuredWindow?: string;
}

export interface CompareVersionsResponse {
  progress?: Progress;
  comparison?: Comparison;
}

export interface ComparedCall {
  tool?: string;
  /** As the model wrote them. */
  arguments?: unknown;
  /** Set for a subagent's call. */
  agent?: string;
  /** It needed an approval, and what came of that. */
  asked?: boolean;
  parked?: boolean;
  approval?: ApprovalOutcome;
  /** Set if the approver changed them. */
  approvedArguments?: unknown;
  /** Unspecified if it has no result. */
  status?: ResultStatus;
  /** Its first 2 KiB. */
  result?: string;
}

export interface ComparedVersion {
  version?: string;
  live?: ActionFigures;
  rightOfUnseen?: number;
  rightOfSeen?: number;
  /** The marked texts that it was trained on. */
  trainedOn?: number;
  /** Of all the texts, those for which it picks `none` or misses its threshold. */
  wouldFallBack?: number;
}

export interface Comparison {
  first?: ComparedVersion;
  second?: ComparedVersion;
  /** Marked texts that neither version was trained on. Only these measure them fairly. */
  unseen?: number;
  /** Marked texts that either was trained on. */
  seen?: number;
  /** Texts that have no mark. */
  recent?: number;
  /** Texts on which their picks differ, or only one reaches its threshold. */
  disagreed?: number;
  /** Up to 50 of them, the marked ones first. */
  disagreements?: Disagreement[];
  /** Older decisions were left out of the live figures. */
  truncated?: boolean;
}

export interface CorrectNoteResponse {
  note?: Note;
}

export interface Coverage {
  threshold?: number;
  /** The share of rows whose likeliest outcome reaches the threshold, and the share of those that are wrong. */
  coverage?: number;
  error?: number;
}

export interface CreateScheduleResponse {
  schedule?: Schedule;
}

export interface CreateSessionResponse {
  sessionId: string;
}

export interface CreateUserTokenResponse {
  token?: string;
  expireTime?: string;
}

/** Why the provider ended an answer before the model had finished it. */
export type CutReason =
  | "CUT_REASON_LENGTH"
  | "CUT_REASON_CONTENT_FILTER";

export interface DecideResponse {
  answers: Record<string, Answer>;
  /** The engine that answered. */
  model?: string;
  /** The tokens of the state and of each distinct text that it was compared with, cached or not. */
  inputTokens?: number;
}

export interface DeleteNoteResponse {
}

export interface DeleteReplayResponse {
}

export interface DeleteScheduleResponse {
}

export interface DeleteSessionResponse {
}

export interface DeleteUserResponse {
  /** How many sessions this call deleted, not counting their children. */
  sessions?: number;
}

export interface Delivery {
  /** Sent as `webhook-id`. */
  deliveryId: string;
  /** Its name in the config. */
  webhook: string;
  /** Such as `turn.completed`. */
  type: string;
  sessionId: string;
  turnId?: string;
  status: DeliveryStatus;
  attempts?: number;
  /** Of the latest attempt. */
  error?: string;
  createTime: string;
  /** Set while it is pending. */
  nextAttemptTime?: string;
  /** It is pending, and an attempt is under way or is just starting. */
  sending?: boolean;
}

export type DeliveryStatus =
  | "DELIVERY_STATUS_PENDING"
  | "DELIVERY_STATUS_DELIVERED"
  | "DELIVERY_STATUS_FAILED";

export interface Disagreement {
  /** Cut at 2,000 characters. */
  text?: string;
  /** Its mark, if it has one. */
  label?: string;
  first?: ReplayedPick;
  second?: ReplayedPick;
}

export interface EditInputResponse {
  inputSeq?: number;
}

/** One item of a transcript. */
export interface Entry {
  /** The event that opened it. */
  seq: number;
  turnId?: string;
  input?: InputEntry;
  answer?: AnswerEntry;
  call?: CallEntry;
  hold?: TurnHold;
  end?: TurnEnd;
  /** Only one that succeeded. */
  compaction?: CompactionEnd;
  goalSet?: GoalSet;
  goalEnd?: GoalEnd;
  budget?: Budget;
  copied?: SessionCopied;
  /** Only a retry that went to another model. */
  fallback?: LlmRetry;
  timerSet?: TimerSet;
  /** Only for one that was cancelled. One that fires becomes an input with a `trigger`. */
  timerEnd?: TimerEnd;
  /** Of the event that opened it. */
  time?: string;
}

export interface EvaluateResponse {
  progress?: Progress;
  evaluation?: Evaluation;
}

export interface Evaluation {
  quality?: Quality;
  /** Without the empty bins. */
  reliability?: ReliabilityBin[];
  coverage?: Coverage[];
  /** What gave the answers: a head's version, a remote engine, `reader`, or `untaught` for neither a head nor the reader. */
  answeredBy?: string[];
  /** How many rows the reader did not read, by the reason. See `unread` in Answer. */
  unread?: Record<string, number>;
}

/** One entry in a session's log. Its type is the name of its body with a slash: `turn_start` is `turn/start`. */
export interface EventFields {
  sessionId: string;
  /** The sequence number, counted from 1 within a session. It has no gaps, except before a session/restored. Streams resume from it. */
  seq: number;
  time: string;
  turnId?: string;
  runId?: string;
  /** Counted from 1 within a turn; 0 outside a step. */
  step?: number;
  /** A reader that does not know the body may skip the event. Otherwise it must stop. */
  ignorable?: boolean;
  inboxSpliced?: InboxSpliced;
  turnStart?: TurnStart;
  turnHold?: TurnHold;
  turnResume?: TurnResume;
  turnEnd?: TurnEnd;
  runStart?: RunStart;
  runEnd?: RunEnd;
  stepStart?: StepStart;
  stepEnd?: StepEnd;
  userMessage?: UserMessage;
  requestHeader?: RequestHeader;
  assistantChunk?: AssistantChunk;
  assistantMessage?: AssistantMessage;
  llmRetry?: LlmRetry;
  toolCall?: ToolCall;
  toolDispatch?: ToolDispatch;
  toolResult?: ToolResult;
  toolLost?: ToolLost;
  toolReconciled?: ToolReconciled;
  /** What a tool returned after a cancel had closed its call as unknown. No model sees it. */
  toolLate?: ToolResult;
  approvalAsked?: ApprovalAsked;
  approvalDecided?: ApprovalDecided;
  judgeDecision?: JudgeDecision;
  judgeProgress?: JudgeProgress;
  llmRequest?: LlmRequest;
  llmAnswer?: LlmAnswer;
  compactionStart?: CompactionStart;
  compactionEnd?: CompactionEnd;
  parentLinked?: ParentLinked;
  childStart?: ChildStart;
  childReport?: ChildReport;
  childEnd?: ChildEnd;
  goalSet?: GoalSet;
  goalEnd?: GoalEnd;
  /** Replaces the session's own budget. */
  budgetSet?: Budget;
  sessionCopied?: SessionCopied;
  childLate?: ChildLate;
  timerSet?: TimerSet;
  timerEnd?: TimerEnd;
  sessionRestored?: SessionRestored;
}

export interface ExportSessionResponse {
  /** The next piece of the file, of at most about 1 MiB. */
  text?: string;
}

export interface Failure {
  kind?: FailureKind;
  message?: string;
  budget?: BudgetReached;
  /** What the attempt used, if the model had begun to answer. */
  usage?: Usage;
  /** With CRASH_LOOP: the call that caused the crashes, if a call did. With WORKFLOW: the failed call that ended the function, if a resume makes it again. */
  callId?: string;
}

/** Why a model request or a turn failed. */
export type FailureKind =
  | "FAILURE_KIND_AUTH"
  | "FAILURE_KIND_QUOTA"
  | "FAILURE_KIND_RATE_LIMIT"
  | "FAILURE_KIND_CONTEXT_OVERFLOW"
  | "FAILURE_KIND_INVALID_REQUEST"
  | "FAILURE_KIND_SERVER"
  | "FAILURE_KIND_TRANSPORT"
  | "FAILURE_KIND_TIMEOUT"
  | "FAILURE_KIND_TRUNCATED"
  | "FAILURE_KIND_EMPTY"
  | "FAILURE_KIND_OVERSIZED"
  | "FAILURE_KIND_STEP_LIMIT"
  | "FAILURE_KIND_CRASH_LOOP"
  | "FAILURE_KIND_PLUGIN"
  | "FAILURE_KIND_CONFIG"
  | "FAILURE_KIND_INTERNAL"
  | "FAILURE_KIND_BUDGET"
  | "FAILURE_KIND_REPETITION"
  | "FAILURE_KIND_INVALID_ANSWER"
  | "FAILURE_KIND_REFUSAL"
  | "FAILURE_KIND_NO_ACTION"
  | "FAILURE_KIND_ACTION_FAILED"
  | "FAILURE_KIND_WORKFLOW"
  | "FAILURE_KIND_WORKFLOW_CHANGED";

export interface FailureRow {
  reason?: string;
  decisions: number;
}

export type FallbackReason =
  | "FALLBACK_REASON_LOW_CONFIDENCE"
  | "FALLBACK_REASON_OFF_TOPIC"
  | "FALLBACK_REASON_UNKNOWN_ACTION"
  | "FALLBACK_REASON_INVALID_PARAMETERS"
  | "FALLBACK_REASON_EMPTY_ANSWER"
  | "FALLBACK_REASON_TIMEOUT"
  | "FALLBACK_REASON_FAILED"
  | "FALLBACK_REASON_NO_REQUEST"
  | "FALLBACK_REASON_UNTAUGHT_LANGUAGE";

export interface FeedbackResponse {
  /** Empty for a decision agent's choice. */
  questionKey?: string;
  /** How many labels the question, or the decision agent, has now. A parameter's mark makes none. */
  labels?: number;
}

export interface FindInputsResponse {
  /** Each as it was accepted. */
  inputs: QueuedInput[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface FinishToolCallResponse {
}

/** What became of a due time, or of a RunSchedule. */
export interface Firing {
  dueTime: string;
  /** Set if this stands for several skipped due times: all from `due_time` to this one. */
  lastDueTime?: string;
  /** When it was submitted or skipped. */
  time: string;
  outcome: FiringOutcome;
  /** Why it was not submitted. */
  reason?: string;
  sessionId?: string;
  turnId?: string;
  /** As it is now. Unspecified if the session was deleted. */
  turnStatus?: TurnStatus;
  /** Who called RunSchedule. Empty for a due time. */
  runBy?: string;
}

export type FiringOutcome =
  | "FIRING_OUTCOME_SUBMITTED"
  | "FIRING_OUTCOME_OVERLAPPED"
  | "FIRING_OUTCOME_MISSED"
  | "FIRING_OUTCOME_RESTORED"
  | "FIRING_OUTCOME_FAILED";

/** As in the agent's config. */
export interface FollowUpLimits {
  maxWaiting?: number;
  /** In seconds. */
  minDelay?: number;
  maxDelay?: number;
  maxInARow?: number;
}

export interface ForkSessionResponse {
  sessionId: string;
}

/** A place where the runtime asks the judge. */
export type Gate =
  | "GATE_ROUTER"
  | "GATE_TOOL_SELECTION"
  | "GATE_TOOL_SEARCH"
  | "GATE_GUARD"
  | "GATE_ACTION"
  | "GATE_PARAMETER";

export type GateMode =
  | "GATE_MODE_SHADOW"
  | "GATE_MODE_ENFORCE";

export interface GateReport {
  gate: Gate;
  agent: string;
  mode: GateMode;
  decisions: number;
  /** Those in which the judge's answer decided what happened. */
  applied?: number;
  medianLatencyMs?: number;
  /** What the gate came to when the judge answered, commonest first. */
  verdicts?: VerdictRow[];
  /** The decisions in which it did not, by reason, commonest first. */
  failures?: FailureRow[];
  thresholds?: ThresholdRow[];
  /** For tool selection: the top_k of `thresholds`. */
  topK?: number;
  /** The newest few. */
  recent?: RecentDecision[];
  /** The decision agent's versions, or else the heads and engines, that made these decisions. */
  versions?: string[];
}

export interface GetComparisonResponse {
  comparison: SessionComparison;
}

export interface GetModelRequestResponse {
  /** A JSON object in no provider's protocol: model, providerModel, system, settings, tools and messages. The messages come in pages of about 1 MiB. */
  request?: unknown;
  nextPageToken?: string;
}

export interface GetScheduleResponse {
  schedule?: Schedule;
}

export interface GetSessionResponse {
  session: Session;
}

export interface GetSnapshotResponse {
  session: Session;
  /** The seq of the last event that the snapshot reflects. */
  watermark?: number;
  /** Includes the text streamed so far. */
  entries: Entry[];
  actions: PendingAction[];
  /** When set, GetTranscript gives the remaining entries. */
  nextPageToken?: string;
  /** With `latest`: the limits that SetBudget has given the session, whose entry may be far back. */
  ownBudget?: Budget;
}

export interface GetTranscriptResponse {
  entries: Entry[];
  /** The seq of the last event that the entries reflect. */
  watermark?: number;
  nextPageToken?: string;
}

export interface GetTurnEventsResponse {
  /** The turn's own events, and those that belong to no turn but came while it was running or held. Also the few others that explain them: injected text that it read or may yet read, the header with its tools, a change of goal or budget before the next turn, the session's parent or source, and whatever keeps the turn queued. */
  events: LogEvent[];
  /** The seq of the last event in the log when the first page was read. */
  watermark: number;
  nextPageToken?: string;
  /** Its place among the session's turns, from 1, and its neighbours, in the order of their requests. */
  number: number;
  previousTurnId?: string;
  nextTurnId?: string;
}

export interface GetTurnResponse {
  turn?: Turn;
}

export interface GetUsageResponse {
  /** Days come in order, and other groups with the most tokens first. */
  rows: UsageRow[];
  /** Empty on the last page. */
  nextPageToken?: string;
  /** Of all the pages. It has no key. */
  total?: UsageRow;
}

export interface Goal {
  objective?: string;
  status?: GoalStatus;
  /** The turns that the session has submitted to itself for it. */
  rounds?: number;
  maxRounds?: number;
  /** Why it ended. */
  reason?: string;
}

export interface GoalEnd {
  status?: GoalStatus;
  reason?: string;
}

/** Replaces any earlier goal. */
export interface GoalSet {
  objective?: string;
  maxRounds?: number;
}

export type GoalStatus =
  | "GOAL_STATUS_ACTIVE"
  | "GOAL_STATUS_MET"
  | "GOAL_STATUS_BLOCKED"
  | "GOAL_STATUS_OUT_OF_ROUNDS"
  | "GOAL_STATUS_CLEARED";

export interface GuardSummary {
  mode: GateMode;
  /** Names or patterns. It also judges its descendants' calls to these. */
  tools?: string[];
  /** By the probability that a call is safe. */
  allowAbove?: number;
  denyBelow?: number;
}

/** A shell command as it was written, cut around its worst part. Joined, the three are the command, or its first 8,192 characters. If no part was judged, all of it is in `before`. */
export interface GuardedCommand {
  before?: string;
  worst?: string;
  after?: string;
}

export interface Head {
  version: string;
  createTime?: string;
  trainedRows?: number;
  /** On the rows that were held out when it was trained, if any. */
  quality?: Quality;
  /** Whose labels it stands for: `people`, `reader`, or `upstream` for a cascade's remote engine. */
  teacher?: string;
}

export interface HeldTurn {
  sessionId: string;
  turnId?: string;
  agent: string;
  /** Set for one that had failed. */
  failureKind?: FailureKind;
  /** Set for one that was skipped. */
  refusal?: Refusal;
}

export interface ImportSessionResponse {
  sessionId?: string;
}

/** A change to the inbox, which holds the inputs that wait for a step. An input is identified by the seq of the event that accepted it. */
export interface InboxSpliced {
  accepted?: Input;
  /** Inputs that no model will see. */
  discardedSeqs?: number[];
  /** Requests that waited for Start, which has now released them. */
  releasedSeqs?: number[];
  reason?: string;
  /** With `accepted`: the waiting input whose place in the inbox it takes. No model will see that one. */
  replacedSeq?: number;
}

export interface InjectResponse {
  inputSeq?: number;
}

/** A request, a steer or injected text. It waits in the session's inbox until a step applies it. */
export interface Input {
  kind: InputKind;
  text?: string;
  /** The plugin that added it; empty for a client's input. */
  plugin?: string;
  /** A request that waits for Start. */
  manual?: boolean;
  /** A JSON object of facts that the application sent with a request. */
  context?: unknown;
  /** External tools that a request brought for its own turn. */
  clientTools?: ToolSchema[];
  /** The client's own name for a request. */
  messageId?: string;
  /** A JSON object that the client keeps with a request. No model reads it. */
  clientData?: unknown;
  images?: Attachment[];
  /** A JSON Schema that the final answer of a request's turn must fit. */
  answerSchema?: unknown;
  /** A typed request: a JSON object that fits the agent's request schema. It stands in for the text. */
  request?: unknown;
  /** Counted from 1, for a request that the session made itself toward its goal. */
  goalRound?: number;
  /** It was sent with a user token, and not by the application. */
  fromUser?: boolean;
  /** A request to compact the history and do nothing else. Its text says what the summary should keep. */
  compacts?: boolean;
  /** A request that replaced a held turn, and so goes ahead of those that were queued before it. */
  goesFirst?: boolean;
  /** `batch` for a request that yields to other work. Otherwise empty. */
  priority?: string;
  /** Set when the session wrote this input itself, to tell the model what became of a parked call. It has the ids, the outcome and the reason. `plugin` is then `Approvals`. */
  approval?: ApprovalDecided;
  /** Set when a timer or a schedule sent this request. It is then not the user's words. */
  trigger?: Trigger;
  modelSettings?: ModelSettings;
}

/** An input is listed where it was accepted until a step applies it, and then where the model saw it. */
export interface InputEntry {
  input: Input;
  state: InputState;
}

export type InputKind =
  | "INPUT_KIND_REQUEST"
  | "INPUT_KIND_STEER"
  | "INPUT_KIND_INJECT";

export type InputState =
  | "INPUT_STATE_ACCEPTED"
  | "INPUT_STATE_APPLIED"
  | "INPUT_STATE_DISCARDED"
  | "INPUT_STATE_REPLACED";

export interface InterruptResponse {
}

/** One judgement by a gate. */
export interface JudgeDecision {
  /** Feedback names a decision by this. */
  decisionId: string;
  gate: Gate;
  mode: GateMode;
  /** The judge's answer decided what happened. False in shadow mode, after a failure or low confidence, and when a rule overrode it. */
  applied?: boolean;
  /** What the gate came to, or in shadow mode would have. The router's is a model's name, and the guard's is `allow`, `ask` or `deny`. That of tool selection is `some` or `all`. */
  verdict?: string;
  /** With `some`: the tools that the judge picked, likeliest first. */
  selected?: string[];
  /** By model, by tool (the likeliest 32, or top_k if more), or for the guard `safe` and `unsafe`. Empty after a failure. */
  probabilities?: Record<string, number>;
  /** The least probability that the router's choice, the selected tools together, or `safe` must have for the gate to act on it. */
  threshold?: number;
  /** The guard denies when `safe` is below this. */
  denyThreshold?: number;
  /** Why the verdict is not simply the judge's answer, or for a command the part that decided. */
  reason?: string;
  /** The judge did not answer within the budget, or refused. */
  failed?: boolean;
  /** As in judge.proto's Answer. */
  questionKey?: string;
  engine?: string;
  headVersion?: string;
  /** The state that was judged. Left out when over 16 KiB. */
  state?: unknown;
  agent?: string;
  /** The step that it was made for. */
  step?: number;
  /** For the guard, a search, and an action that makes a call. */
  callId?: string;
  latencyMs?: number;
  /** For tool selection: the tools that are shown whatever it picks. */
  always?: string[];
  /** For an action. `verdict` is then its `action`, and `probabilities` are by action. */
  choice?: ActionChoice;
  /** For the guard, if the call is a shell command. `state` has only the part that decided. */
  command?: GuardedCommand;
}

/** The judge is learning a decision agent's examples, and the step waits for it. */
export interface JudgeProgress {
  stage?: string;
  done?: number;
  total?: number;
}

export interface LearnAgentResponse {
  progress?: Progress;
  versions?: AgentVersions;
}

export interface LearnResponse {
  progress?: Progress;
  lesson?: Lesson;
}

/** The result of training a head. */
export interface Lesson {
  questionKey?: string;
  version?: string;
  promoted?: boolean;
  /** Why it was promoted, or was not. */
  reason?: string;
  /** The labelled states that it had to learn from, shipped ones included. */
  labels?: number;
  trainedRows?: number;
  /** On the held-out rows. Absent when there were too few to hold any out. */
  quality?: Quality;
  /** What was serving. */
  previousVersion?: string;
  /** How `compared_with` does on the same rows. */
  previousQuality?: Quality;
  /** The head that was serving, `reader`, or `untaught` for the encoder alone. Teach never asks the reader. */
  comparedWith?: string;
}

export interface ListAgentToolsResponse {
  tools: ToolSummary[];
  servers: McpServer[];
  /** Unset when the agent's guard is off. */
  guard?: GuardSummary;
  /** The names or patterns of tools that its descendants may use although it does not have them. */
  lends: string[];
  /** Its descendants' tools that these match. */
  lentTools: string[];
  /** The connected workers of the caller's tenant that serve any of these tools. */
  workers: ToolWorker[];
}

export interface ListAgentsResponse {
  agents: AgentSummary[];
  /** The names of the config file and its Python modules, if they have changed since this server loaded them. The changes are not applied yet. Empty for a user token. */
  changedFiles: string[];
}

export interface ListComparisonsResponse {
  /** Unset if there is no such replay. */
  replay?: Replay;
  comparisons: SessionComparison[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListDecisionsResponse {
  decisions: UnlabelledDecision[];
  nextPageToken?: string;
}

export interface ListDeliveriesResponse {
  deliveries: Delivery[];
  /** Empty on the last page. */
  nextPageToken?: string;
  /** The names of the webhooks that get this tenant's events. */
  webhooks: string[];
}

export interface ListHeadsResponse {
  questions: QuestionHeads[];
}

export interface ListInputsResponse {
  inputs: QueuedInput[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListNoteVersionsResponse {
  versions: Note[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListNotesResponse {
  notes: Note[];
  /** Empty on the last page. */
  nextPageToken?: string;
  /** How many notes the user has, if one is named. */
  total?: number;
  /** The search matched words alone, because the judge's encoder did not answer in time. */
  wordsOnly?: boolean;
}

export interface ListPendingResponse {
  actions: PendingAction[];
}

export interface ListReplaysResponse {
  replays: Replay[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListSchedulesResponse {
  schedules: Schedule[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListSessionsResponse {
  sessions: Session[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListTimersResponse {
  timers: Timer[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

export interface ListVersionsResponse {
  versions: AgentVersions;
}

export interface ListWaitingResponse {
  waiting: Waiting[];
  /** Empty on the last page. */
  nextPageToken?: string;
}

/** The outcome of the latest llm/request. */
export interface LlmAnswer {
  text?: string;
  usage?: Usage;
  failure?: Failure;
}

/** One attempt at a model request outside the conversation. The model sees this and nothing else. */
export interface LlmRequest {
  /** Such as `parameters` or `wording`. */
  purpose?: string;
  /** As in RequestHeader. */
  model?: string;
  providerModel?: string;
  system?: string;
  /** The only message. */
  text?: string;
  /** A JSON object, with the model's defaults. */
  settings?: unknown;
}

/** An attempt at a model request failed, and it will be sent again. Discard that attempt's chunks. */
export interface LlmRetry {
  failure?: Failure;
  /** Counted from 1. */
  retry?: number;
  delayMs?: number;
  /** Set when the next attempt goes to this fallback model. Its request/header follows. */
  fallback?: string;
  /** No request was sent: the model was skipped because it has been failing for other turns, and the failure is theirs. */
  notSent?: boolean;
}

export interface LoadJudgeResponse {
  progress?: Progress;
}

export type LogEvent = EventFields & (
  | { type: "inbox/spliced"; inboxSpliced: InboxSpliced }
  | { type: "turn/start"; turnStart: TurnStart }
  | { type: "turn/hold"; turnHold: TurnHold }
  | { type: "turn/resume"; turnResume: TurnResume }
  | { type: "turn/end"; turnEnd: TurnEnd }
  | { type: "run/start"; runStart: RunStart }
  | { type: "run/end"; runEnd: RunEnd }
  | { type: "step/start"; stepStart: StepStart }
  | { type: "step/end"; stepEnd: StepEnd }
  | { type: "user/message"; userMessage: UserMessage }
  | { type: "request/header"; requestHeader: RequestHeader }
  | { type: "assistant/chunk"; assistantChunk: AssistantChunk }
  | { type: "assistant/message"; assistantMessage: AssistantMessage }
  | { type: "llm/retry"; llmRetry: LlmRetry }
  | { type: "tool/call"; toolCall: ToolCall }
  | { type: "tool/dispatch"; toolDispatch: ToolDispatch }
  | { type: "tool/result"; toolResult: ToolResult }
  | { type: "tool/lost"; toolLost: ToolLost }
  | { type: "tool/reconciled"; toolReconciled: ToolReconciled }
  | { type: "tool/late"; toolLate: ToolResult }
  | { type: "approval/asked"; approvalAsked: ApprovalAsked }
  | { type: "approval/decided"; approvalDecided: ApprovalDecided }
  | { type: "judge/decision"; judgeDecision: JudgeDecision }
  | { type: "judge/progress"; judgeProgress: JudgeProgress }
  | { type: "llm/request"; llmRequest: LlmRequest }
  | { type: "llm/answer"; llmAnswer: LlmAnswer }
  | { type: "compaction/start"; compactionStart: CompactionStart }
  | { type: "compaction/end"; compactionEnd: CompactionEnd }
  | { type: "parent/linked"; parentLinked: ParentLinked }
  | { type: "child/start"; childStart: ChildStart }
  | { type: "child/report"; childReport: ChildReport }
  | { type: "child/end"; childEnd: ChildEnd }
  | { type: "goal/set"; goalSet: GoalSet }
  | { type: "goal/end"; goalEnd: GoalEnd }
  | { type: "budget/set"; budgetSet: Budget }
  | { type: "session/copied"; sessionCopied: SessionCopied }
  | { type: "child/late"; childLate: ChildLate }
  | { type: "timer/set"; timerSet: TimerSet }
  | { type: "timer/end"; timerEnd: TimerEnd }
  | { type: "session/restored"; sessionRestored: SessionRestored }
  | { type: "unknown" }
);

export type LossCause =
  | "LOSS_CAUSE_CRASH"
  | "LOSS_CAUSE_OUTAGE"
  | "LOSS_CAUSE_SHUTDOWN"
  | "LOSS_CAUSE_TIMEOUT"
  | "LOSS_CAUSE_DISCONNECTED"
  | "LOSS_CAUSE_INTERRUPT"
  | "LOSS_CAUSE_RESTORE";

/** As one tools replica sees it. */
export interface McpServer {
  name: string;
  /** It has just answered a request. */
  connected?: boolean;
  /** Why it is not connected. */
  error?: string;
  tools?: number;
  /** Its hints that a tool is read-only or idempotent are believed. */
  trusted?: boolean;
  /** Tools that were left out, and names in the agent's config that the server lacks. */
  problems?: string[];
  /** The connection is open, but the server gives no answer: it is frozen or busy. `connected` is then false. */
  unresponsive?: boolean;
}

/** As in the agent's config. */
export interface MemoryLimits {
  openingTokens?: number;
  recallLimit?: number;
}

/** What a request asks of each step of its own turn, in place of the agent's and the model's settings. Summaries and subagents keep theirs. One that the model's protocol lacks is left out. */
export interface ModelSettings {
  /** For each step. It can only lower the limit that the step would otherwise have. */
  maxTokens?: number;
  /** From 0 to 2. */
  temperature?: number;
  /** From 0 to 1. */
  topP?: number;
  /** From -2 to 2. */
  frequencyPenalty?: number;
  /** From -2 to 2. */
  presencePenalty?: number;
  seed?: string;
  /** At most 16, each of 1 to 200 characters. */
  stop?: string[];
  /** `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. */
  reasoningEffort?: string;
}

/** A running turn has given up its runner until a model can take its request, or a tool worker its call. */
export interface ModelWait {
  /** By their names in the config. Any one of them will do. */
  models?: string[];
  /** The rate limit or the outage. Unset when the turn only queues under `max_concurrency`. */
  failure?: Failure;
  startTime?: string;
  /** When it tries again by itself. Unset when it goes on as soon as a model has room. */
  retryTime?: string;
  /** It fails then, unless it is only in a queue that moves. */
  deadline: string;
  /** By model: the attempts that have failed, and those of them that no outage explains. */
  failedAttempts?: Record<string, number>;
  unexplainedAttempts?: Record<string, number>;
  /** Set in place of `models`: the remote tools that it needs a worker for. Such a wait has no deadline. */
  tools?: string[];
  /** No worker has ever declared those tools, so the model cannot be told of them. */
  undeclared?: boolean;
  /** Their workers are all busy. */
  busy?: boolean;
}

/** A note, as one of its versions left it. */
export interface Note {
  noteId?: string;
  user?: string;
  /** Empty in every version once the note is deleted. */
  text?: string;
  /** Counted from 1. */
  version?: number;
  /** When this version was written. */
  updateTime?: string;
  /** The session whose agent wrote this version. It may have been deleted since. */
  sessionId?: string;
  /** Otherwise who wrote it: a key's name, or `user:` and the user. A user token sees only its own name. */
  changedBy?: string;
  /** This version deleted the note. */
  deleted?: boolean;
  /** The user's token can read, correct and delete it, and an agent can forget it. So it is with all that an agent or the user wrote first. A correction does not change it. */
  shared?: boolean;
}

export interface NoulAnswer {
  /** P(yes). */
  noul?: number;
}

/** A call that a worker may claim. It must not run before the claim is granted. One call is offered several times: before it is asked about, when it is approved, and before it runs. */
export interface OfferedCall {
  /** Names this offer in the worker's requests. */
  ticket?: string;
  /** As the worker declared it, even if the call was made under an alias. */
  tool?: string;
  /** A JSON object that fits the tool's schema. */
  arguments?: unknown;
  /** The same on every attempt at one call, so it serves as an idempotency key. */
  callId?: string;
  sessionId?: string;
  agent?: string;
  tenant?: string;
  /** The session's, as in CreateSessionRequest. */
  user?: string;
  metadata?: unknown;
  /** The call needed an approval, and has it by the time that it may run. */
  approved?: boolean;
}

export interface OmittedTool {
  name: string;
  reason?: string;
}

/** The first event of a child session. */
export interface ParentLinked {
  sessionId: string;
  /** The parent's call that it answers. */
  callId?: string;
  /** The ancestor that has no parent. Its workspace is the child's. */
  rootSessionId?: string;
  /** The agents of its ancestors, the root's first. Their number is its depth, and their policies bind it. */
  lineage?: string[];
  /** The only tools that it may see. */
  tools?: string[];
}

export interface PauseScheduleResponse {
  schedule?: Schedule;
}

/** A tool call that waits for a person or an application. */
export interface PendingAction {
  /** Pass this to Respond or Reconcile. */
  requestId: string;
  kind: ActionKind;
  turnId: string;
  callId: string;
  tool: string;
  /** The model's, or the approver's once an approval has changed them. */
  arguments?: unknown;
  expireTime?: string;
  /** The session that made the call: this one, or a descendant. Either takes the answer. */
  sessionId?: string;
  /** Why an approval is needed. */
  reason?: string;
  /** For a reconciliation: when the call last started, and when and why its outcome became unknown. */
  startTime?: string;
  lossTime?: string;
  lossCause?: LossCause;
  /** For an approval: the tool's own wording of what the call would do, if it has one. For a call to `flow.wait_for_input`: the workflow's question. */
  summary?: string;
  /** For an approval: the user's messages that the model had not read when it made the call, oldest first. The latest 20, each cut to 2 KiB, or shorter if a session's actions would have over 1 MiB of them. */
  saidSince?: string[];
  /** The call is parked, and the conversation goes on without it. */
  background?: boolean;
  /** Only for a user token: it may answer this, since its own request brought the tool, or a workflow asks the user. */
  forUser?: boolean;
  /** A user token does not see its arguments, since they are a workflow's, or an answer that has not been accepted. */
  internal?: boolean;
  /** A workflow made the call. Its turn can be resumed while the call waits. */
  awaited?: boolean;
}

export type Phase =
  | "PHASE_IDLE"
  | "PHASE_MAINTENANCE"
  | "PHASE_RUNNING";

export interface PreviewDeletionResponse {
  session: Session;
  /** Its children and theirs, finished or not. */
  descendants?: number;
  /** The oldest 10 of them. */
  firstDescendants: Session[];
  /** Its own and its descendants'. For a reconciliation, the log is the only record that the call started. */
  actions: PendingAction[];
  /** Webhook deliveries of all these sessions that are still being tried. */
  pendingDeliveries?: number;
  /** The session has a workspace of its own, which goes too. Otherwise only its temporary files do. */
  erasesWorkspace?: boolean;
  /** Why DeleteSession would be refused now, and what to do about it. Empty if it would succeed. */
  obstacle?: string;
}

export interface Progress {
  stage?: string;
  done?: number;
  total?: number;
}

export interface PromoteResponse {
  question?: QuestionHeads;
}

export interface Quality {
  rows?: number;
  accuracy?: number;
  macroF1?: number;
  /** Expected calibration error, of the likeliest outcome. */
  ece?: number;
  brier?: number;
  logLoss?: number;
  /** For a score. */
  spearman?: number;
}

export interface QuestionHeads {
  questionKey: string;
  /** Its type, and the start of its instructions or outcomes. */
  summary: string;
  /** `untaught`, `shipped`, or the version of one of the heads. */
  serving: string;
  /** How many states have a stored label. */
  labels?: number;
  /** Oldest first. */
  heads?: Head[];
}

export interface QueuedInput {
  inputSeq?: number;
  /** Empty for injected material. */
  turnId?: string;
  input?: Input;
}

export interface RateWarning {
  /** Empty for the total. */
  action?: string;
  /** `retries`, `fallbacks` or `validation_failures`. */
  figure: string;
  count: number;
  decisions: number;
}

export interface ReadEventsResponse {
  events: LogEvent[];
  /** The end of the log. Read on while the last event is before it. */
  lastSeq?: number;
}

/** Reasoning that goes back, unchanged, to the model that made it and to no other. */
export interface Reasoning {
  /** Where the provider put it, such as `reasoning_content`. */
  field?: string;
  text?: string;
  /** Structured or signed reasoning. */
  data?: unknown;
}

export interface RecentDecision {
  time: string;
  sessionId: string;
  decision: JudgeDecision;
  approval?: ApprovalOutcome;
  /** The label that feedback gave it, if any. */
  feedback?: string;
}

export interface ReconcileResponse {
  turnId?: string;
  status?: TurnStatus;
}

export interface RedeliverResponse {
  delivery: Delivery;
}

/** Why a request was refused. It travels as a detail of `google.rpc.Status`. A refusal changes nothing. */
export interface Refusal {
  reason: RefusalReason;
  message: string;
  /** What the caller can do about it. */
  wayOut: string;
}

/** Each reason has one status code, named in its comment. */
export type RefusalReason =
  | "REFUSAL_REASON_BAD_KEY"
  | "REFUSAL_REASON_INVALID"
  | "REFUSAL_REASON_TOO_LARGE"
  | "REFUSAL_REASON_UNKNOWN_AGENT"
  | "REFUSAL_REASON_UNKNOWN_SESSION"
  | "REFUSAL_REASON_UNKNOWN_TURN"
  | "REFUSAL_REASON_UNKNOWN_REQUEST"
  | "REFUSAL_REASON_KEY_CONFLICT"
  | "REFUSAL_REASON_NAME_TAKEN"
  | "REFUSAL_REASON_WRONG_STATUS"
  | "REFUSAL_REASON_STALE_RUN"
  | "REFUSAL_REASON_ACTIONS_PENDING"
  | "REFUSAL_REASON_WRONG_ANSWER"
  | "REFUSAL_REASON_BODY_RUNNING"
  | "REFUSAL_REASON_INBOX_FULL"
  | "REFUSAL_REASON_UNAVAILABLE"
  | "REFUSAL_REASON_INTERNAL"
  | "REFUSAL_REASON_OVERLOADED"
  | "REFUSAL_REASON_FORBIDDEN"
  | "REFUSAL_REASON_RATE_LIMITED"
  | "REFUSAL_REASON_UNKNOWN_INPUT"
  | "REFUSAL_REASON_OVER_BUDGET"
  | "REFUSAL_REASON_UNKNOWN_DELIVERY"
  | "REFUSAL_REASON_CANNOT_RUN"
  | "REFUSAL_REASON_UNKNOWN_NOTE"
  | "REFUSAL_REASON_UNKNOWN_SCHEDULE";

/** The rows whose likeliest outcome has a probability from `low` to `high`. */
export interface ReliabilityBin {
  low?: number;
  high: number;
  rows: number;
  /** Their mean. */
  probability?: number;
  accuracy?: number;
}

export interface ReliabilityResponse {
  /** Without the empty ones. */
  bins: ReliabilityBin[];
  rows?: number;
  /** These two are absent when there are no rows. */
  accuracy?: number;
  /** Expected calibration error: the mean gap between a bin's probability and its accuracy, by rows. */
  ece?: number;
  /** Which rows these are, and what they leave out, for a person to read. */
  basis: string;
  /** The rows that are labelled decisions. */
  fromFeedback?: number;
  /** Always 0: an approval is not a label. */
  fromApprovals?: number;
  /** The heads, remote engines or decision agent's versions that gave the probabilities. */
  versions: string[];
  /** Older decisions were left out. */
  truncated?: boolean;
}

export interface RemoveInputResponse {
}

export interface RenewToolCallResponse {
  /** Stop the tool if that can be done. Go on renewing until it has ended, and then report how. */
  stop?: boolean;
}

/** One run of `pilothouse replay`. */
export interface Replay {
  replayId: string;
  /** By default, the config file's name. */
  name?: string;
  createTime: string;
  /** How many sessions were chosen. Fewer have a verdict if it was stopped, or if some were deleted since. */
  sessions?: number;
  /** How many have each verdict. */
  changed?: number;
  errors?: number;
  similar?: number;
  same?: number;
  skipped?: number;
  /** The sums of its comparisons' own. */
  oldSpent?: Spending;
  newSpent?: Spending;
}

/** What a replay made of one session. */
export type ReplayVerdict =
  | "REPLAY_VERDICT_CHANGED"
  | "REPLAY_VERDICT_ERROR"
  | "REPLAY_VERDICT_SIMILAR"
  | "REPLAY_VERDICT_SAME"
  | "REPLAY_VERDICT_SKIPPED";

export interface ReplayedPick {
  action?: string;
  confidence?: number;
  /** It is `none`, or below its threshold. */
  fallsBack?: boolean;
}

export interface ReportAgentResponse {
  /** Those that have decisions, oldest first. */
  versions: VersionReport[];
  /** Older decisions were left out. */
  truncated?: boolean;
}

export interface ReportResponse {
  /** One for each gate, agent and mode. */
  gates: GateReport[];
  /** Older decisions matched too, and were left out. */
  truncated?: boolean;
}

/** Everything in a model request but its messages. Written at a run's first request, then on change. */
export interface RequestHeader {
  /** The model's name in the config. Empty for a decision agent, whose steps ask no model. */
  model?: string;
  /** The model's name at its provider. */
  providerModel?: string;
  system?: string;
  /** When set, `system` is that of the header at this seq. */
  systemSeq?: number;
  tools?: ToolSchema[];
  /** When set, `tools` are those of the header at this seq. */
  toolsSeq?: number;
  /** A JSON object: what the agent and its hooks asked for. */
  settings?: unknown;
  /** A JSON object: what was filled in for this model after the hooks had run. */
  defaults?: unknown;
  /** A JSON Schema that the final answer must fit. */
  answerSchema?: unknown;
  /** The model takes no images, and gets a placeholder for each. */
  textOnly?: boolean;
  /** The model gets an excerpt of a longer result that enters the history under this header. 0 is no limit. */
  excerptBytes?: number;
  /** The agent's tools that are not in `tools` because this model's server would refuse them. */
  omittedTools?: OmittedTool[];
  /** A workflow's function takes the steps, and no model is asked. */
  isWorkflow?: boolean;
}

export interface RespondResponse {
  /** The turn that goes on. For a parked call, the later turn that runs it or tells the model of its denial. */
  turnId?: string;
  status?: TurnStatus;
}

export type ResultStatus =
  | "RESULT_STATUS_OK"
  | "RESULT_STATUS_ERROR"
  | "RESULT_STATUS_NOT_VISIBLE"
  | "RESULT_STATUS_INVALID_ARGUMENTS"
  | "RESULT_STATUS_FORBIDDEN"
  | "RESULT_STATUS_DENIED"
  | "RESULT_STATUS_TIMED_OUT"
  | "RESULT_STATUS_NOT_STARTED"
  | "RESULT_STATUS_ABORTED"
  | "RESULT_STATUS_UNKNOWN"
  | "RESULT_STATUS_PARKED";

export interface ResumeAllResponse {
  turns: HeldTurn[];
  skipped: HeldTurn[];
  cutoff?: string;
  /** Empty on the last page. An earlier page may list no turn. */
  nextPageToken?: string;
}

export interface ResumeResponse {
  /** Empty until a runner takes the turn. */
  runId?: string;
}

export interface ResumeScheduleResponse {
  schedule?: Schedule;
}

/** What a caller may do. Each role includes those before it. */
export type Role =
  | "ROLE_VIEWER"
  | "ROLE_USER"
  | "ROLE_APPROVER"
  | "ROLE_ADMIN";

export interface RollbackAgentResponse {
  versions?: AgentVersions;
}

export interface RollbackResponse {
  question?: QuestionHeads;
}

/** The run is over. Discard any chunks that no assistant/message or step/end has closed: the next run asks the model again. */
export interface RunEnd {
  outcome: RunOutcome;
  /** An estimate for the model request that was under way, if the run was stopped or lost during one. It counts in the turn's totals. */
  usage?: Usage;
  wait?: ModelWait;
  /** With WAITING: the workflow has yet to read what became of a call, so another run follows. */
  isBehind?: boolean;
}

export type RunOutcome =
  | "RUN_OUTCOME_COMPLETED"
  | "RUN_OUTCOME_WAITING"
  | "RUN_OUTCOME_INTERRUPTED"
  | "RUN_OUTCOME_CANCELLED"
  | "RUN_OUTCOME_REJECTED"
  | "RUN_OUTCOME_FAILED"
  | "RUN_OUTCOME_DRAINED"
  | "RUN_OUTCOME_CRASHED"
  | "RUN_OUTCOME_OUTAGE";

export interface RunResponse {
  turn?: Turn;
  /** The turn is completed, cancelled or rejected. A held turn is not done. */
  done?: boolean;
}

export interface RunScheduleResponse {
  firing?: Firing;
}

/** A runner took the turn. Each resume, approval or crash starts a new run. */
export interface RunStart {
  /** Grows with each run, so that writes from an earlier run can be refused. */
  epoch?: number;
  workerId?: string;
}

export interface SampleDecisionsResponse {
  decisions: SampledDecision[];
  /** How many it was drawn from. */
  unmarked?: number;
  /** What a mark can name: the actions of the declared, the serving and the chosen versions, and `none`. */
  actions: string[];
  /** How many marked texts the agent has. */
  labels?: number;
  /** Older decisions were left out. */
  truncated?: boolean;
}

export interface SampleResponse {
  decisions: UnlabelledDecision[];
  /** How many it was drawn from. */
  unlabelled?: number;
  /** Older decisions were left out. */
  truncated?: boolean;
}

export interface SampledDecision {
  decisionId: string;
  sessionId: string;
  /** Its version, text, pick, confidence, outcome, action and fallback reason. A text is cut at 2,000 characters. */
  choice: ActionChoice;
}

export interface SaveComparisonsResponse {
  /** How many of them are in the report. */
  saved?: number;
}

/** Its first ten fields are as in CreateScheduleRequest, with the defaults filled in. */
export interface Schedule {
  name: string;
  cron: string;
  timeZone: string;
  agent?: string;
  text: string;
  session?: string;
  user?: string;
  metadata?: unknown;
  overlap: string;
  missed: string;
  paused?: boolean;
  /** Who paused it, or why it paused itself. */
  pauseReason?: string;
  /** The config declares it, so the API cannot change or delete it. */
  fromConfig?: boolean;
  /** The cron expression in English. */
  description: string;
  /** Its next five due times. Empty while it is paused. */
  nextTimes?: string[];
  /** Newest first: the last 20, or in a list only the last. */
  firings?: Firing[];
}

export interface ScoreAnswer {
  /** The expected level, counted from 0. */
  score?: number;
  /** In the order of the levels. */
  probabilities: number[];
  /** 1 less the expected distance from the likeliest level, relative to that of a uniform guess from the middle; never below 0. */
  confidence?: number;
}

export interface ServeToolsResponse {
  call?: OfferedCall;
}

/** One conversation with one agent. */
export interface Session {
  sessionId: string;
  name?: string;
  agent: string;
  phase?: Phase;
  createTime: string;
  updateTime: string;
  lastSeq?: number;
  /** The start of the first request. */
  title?: string;
  /** The start of the latest request or answer. */
  preview?: string;
  /** The turn that is running or held, else the next in the queue, else the last to end. */
  turnId?: string;
  turnStatus?: TurnStatus;
  queuedTurnIds?: string[];
  pendingActions?: number;
  /** Its own, without its children's. */
  usage?: Usage;
  /** Set for a child session. */
  parent?: ParentLinked;
  /** The children that its current turn waits for. */
  children?: ChildReport[];
  /** The latest goal, active or not. */
  goal?: Goal;
  /** The limits in force: the session's own, and for the rest its agent's. */
  budget?: Budget;
  spent?: Spending;
  /** Set for a fork or an import. */
  copied?: SessionCopied;
  /** Set while its running turn, or a descendant, waits for a model or a tool worker. */
  wait?: ModelWait;
  /** As in CreateSessionRequest. */
  user?: string;
  metadata?: unknown;
  /** When the first of its workflow's timers ends, if it has any. */
  wakeTime?: string;
  /** How many requests wait for their time, and when the first is due. ListTimers has them. */
  timers?: number;
  nextTimerTime?: string;
  /** Only in the results of a search for text. */
  match?: TextMatch;
}

/** A recorded session, which is "old", beside its replay, which is "new". */
export interface SessionComparison {
  sessionId: string;
  title?: string;
  agent?: string;
  verdict: ReplayVerdict;
  /** Of all its turns. */
  changes?: ChangeKind[];
  /** Why it was skipped, or could not be compared to its end. */
  error?: string;
  /** Of the turns that were replayed as far as they were recorded, with their subagents. Without seconds. */
  oldSpent?: Spending;
  newSpent?: Spending;
  turns?: TurnComparison[];
  /** The subagents' sessions that it quotes. It is deleted with any of them. */
  childSessionIds?: string[];
  /** The turns that were left out, to fit the limit on size. */
  omittedTurns?: number;
}

/** The events before this one are a copy of another session's. They tell what happened there: they authorise nothing here, and link this session to no parent or child. */
export interface SessionCopied {
  sourceSessionId?: string;
  /** False for a fork. */
  imported?: boolean;
  /** Set for a copy of a child session: the limits on its tools, and the ancestors whose policies still apply. It names no parent or call, and its root is the copy itself. */
  bounds?: ParentLinked;
}

/** The store was restored or copied, and whatever followed `last_seq` is lost. This event's own seq is far ahead, so that no seq of a lost event is used again. A cursor between the two is refused. */
export interface SessionRestored {
  /** The seq of the event before this one. */
  lastSeq?: number;
}

export interface SetBudgetResponse {
  /** The limits now in force. */
  budget?: Budget;
}

export interface SetGoalResponse {
  goal?: Goal;
}

export interface SetShareResponse {
  versions?: AgentVersions;
}

/** What a turn or a session has used, its descendants included. */
export interface Spending {
  steps?: string;
  tokens?: string;
  cost?: number;
  seconds?: number;
}

export interface StartResponse {
  releasedTurnIds: string[];
}

export interface SteerResponse {
  inputSeq?: number;
}

export interface StepEnd {
  /** The model was stopped in mid-answer. The chunks so far stand as its partial text. */
  partial?: boolean;
}

/** A step is one model request and the tool calls that it makes. */
export interface StepStart {
}

/** Who stopped something. */
export type StopSource =
  | "STOP_SOURCE_USER"
  | "STOP_SOURCE_PARENT"
  | "STOP_SOURCE_HOOK"
  | "STOP_SOURCE_DISPOSE"
  | "STOP_SOURCE_RESTORE"
  | "STOP_SOURCE_WORKFLOW";

/** A receipt: the input is stored. */
export interface SubmitResponse {
  turnId?: string;
  /** Empty while the turn is queued. */
  runId?: string;
  status?: TurnStatus;
  /** The seq of the event that accepted the input. */
  inputSeq?: number;
  /** The held turn that keeps this one waiting, and its status. */
  heldTurnId?: string;
  heldTurnStatus?: TurnStatus;
  /** Set for a timer. `input_seq` is then that of its timer/set, and `turn_id` is that of the turn to come. */
  timerId?: string;
  dueTime?: string;
}

/** Counts of some decisions, and of what followed them. */
export interface Tally {
  decisions?: number;
  /** For the guard: how people answered when they were asked about these calls. */
  approved?: number;
  denied?: number;
  /** For tool selection: the calls that the model made in these steps, and those of them to a tool that the turn's selections had not picked. The judge does not know the `always` list. */
  calls?: number;
  callsNotSelected?: number;
  /** Those whose feedback agrees with the verdict, and those whose feedback does not. Asking a person and showing all tools are neither. */
  confirmed?: number;
  corrected?: number;
}

export interface TeachAgentResponse {
  progress?: Progress;
  versions?: AgentVersions;
}

export interface TeachResponse {
  progress?: Progress;
  lesson?: Lesson;
}

/** Where a session first has the longest word of a search. */
export interface TextMatch {
  /** The `seq` of that entry in its transcript, or 0 if it is the session's name. */
  seq?: number;
  /** One line of plain text from around the word. */
  text?: string;
}

/** The answered decisions, replayed with one setting changed. */
export interface ThresholdRow {
  /** As in the config: `threshold`, `allow_above` or `deny_below`. */
  setting: string;
  value?: number;
  /** The latest decision was made with this value. */
  current?: boolean;
  /** How many would have come out otherwise than they did. */
  changed?: number;
  /** Those that the gate would have routed, narrowed, allowed or denied. */
  acted?: Tally;
}

/** A request that waits for its time. */
export interface Timer {
  timerId?: string;
  sessionId?: string;
  /** The id that its turn will have. */
  turnId?: string;
  dueTime?: string;
  setTime?: string;
  /** The request's text, or its typed request. */
  text?: string;
  /** The agent set it, as a follow-up. */
  byAgent?: boolean;
  /** It was set with a user token. */
  fromUser?: boolean;
  /** The session's. */
  agent?: string;
  user?: string;
}

/** A timer no longer waits. If it has fired, the event before this one accepted its request. */
export interface TimerEnd {
  timerId?: string;
  /** As in TimerSet. */
  turnId?: string;
  dueTime?: string;
  /** False if it was cancelled. */
  fired?: boolean;
  reason?: string;
  /** When a client cancelled it: who, as in ApprovalDecided. */
  cancelledBy?: string;
  /** It may have fired before, in the time that a restore from backup lost. Its turn is held as it starts. */
  restored?: boolean;
}

/** A request waits for its time, outside the queue. */
export interface TimerSet {
  /** What is submitted then. Its `trigger` has the timer's id and due time. */
  input?: Input;
  /** The id that its turn will have. */
  turnId?: string;
}

/** The model asked for a tool to be called, in this step or, if `parked_call_id` is set, in an earlier one. */
export interface ToolCall {
  /** Made by Pilothouse, and unique across sessions. */
  callId: string;
  name?: string;
  /** JSON as the model wrote it, so it may be invalid. */
  arguments?: unknown;
  /** The provider's id. It may repeat or be empty, so it is used only when the call is sent back. */
  providerId?: string;
  /** Whatever else the provider attached to the call, such as a signature. */
  providerData?: unknown;
  /** The answer ran out of tokens inside this call. It never runs. */
  cutOff?: boolean;
  /** If a client's steer is waiting when it would first be dispatched, it is closed as not started. */
  yieldsToSteers?: boolean;
  /** Set when this carries out a parked call that was approved, with the approved arguments. It is then the only call of its step, which asks no model and has no assistant/message. */
  parkedCallId?: string;
  /** Set when a workflow awaits it: its place among the function's requests, counted from 1 within the turn. A timer is a call to `flow.sleep`, a question one to `flow.wait_for_input`, and a judgement one to `flow.decide`. */
  awaitNumber?: number;
  /** The workflow made it while earlier calls of the step were open. Limits count it as one more step. */
  joinsStep?: boolean;
  /** Its arguments are an answer that has not been accepted, so a user token does not see them. */
  internal?: boolean;
  /** A decision agent read it from words, and no user has confirmed it. If it may have effects, it needs an approval whatever the policy allows. */
  unconfirmed?: boolean;
}

/** The call has passed its checks, and the tool may now run. */
export interface ToolDispatch {
  callId: string;
  /** Identifies this one execution of the tool. */
  attemptId?: string;
  workerId?: string;
  /** Read-only or idempotent: it may run again after a crash. */
  repeatable?: boolean;
  /** Set for an external tool: the application supplies the result under this id. */
  requestId?: string;
  /** The crashes that this call was under way in before. */
  crashes?: number;
  /** The tool is one that the turn's request brought, and not one of the agent's. */
  clientTool?: boolean;
  /** The tool has no side effects. */
  readOnly?: boolean;
  /** Set when no tool runs, and the call only waits. */
  wait?: Wait;
}

/** A tool that had been dispatched stopped reporting. */
export interface ToolLost {
  callId: string;
  /** Set when the outcome is unknown and waits for Reconcile. Empty when the call may run again. */
  requestId?: string;
  /** False after a drain, a timeout or an outage. */
  crashed?: boolean;
  cause?: LossCause;
}

export type ToolOrigin =
  | "TOOL_ORIGIN_BUILT_IN"
  | "TOOL_ORIGIN_PYTHON"
  | "TOOL_ORIGIN_EXTERNAL"
  | "TOOL_ORIGIN_MCP"
  | "TOOL_ORIGIN_AGENT"
  | "TOOL_ORIGIN_REMOTE"
  | "TOOL_ORIGIN_HOSTED";

export type ToolPolicy =
  | "TOOL_POLICY_ALLOW"
  | "TOOL_POLICY_ASK"
  | "TOOL_POLICY_DENY";

/** A person stated what a lost call did. Unless it runs again, its result follows. */
export interface ToolReconciled {
  requestId: string;
  callId: string;
  runAgain?: boolean;
  reason?: string;
  /** As in ApprovalDecided. */
  decidedBy?: string;
  onBehalfOf?: string;
}

/** How a tool call ended. Each call gets exactly one. */
export interface ToolResult {
  callId: string;
  status: ResultStatus;
  /** What the model reads. */
  text?: string;
  /** Set when the status is not started, aborted or unknown. */
  source?: StopSource;
  /** With ERROR: the tool did not write this error message itself, so do not show it to an end user. With OK: the result is withheld, and the text only says so. */
  unexpected?: boolean;
  /** Images, files and links, in the order that the tool gave them. */
  attachments?: Attachment[];
  /** The result as JSON, if the tool gave one: an MCP server's structured content, or a typed reply. */
  structured?: unknown;
  /** It is a skill, part of an earlier result, or a workflow's, so a user token does not see its content. */
  internal?: boolean;
  /** The tool returned a value other than text, and `text` is its JSON. */
  isJson?: boolean;
  /** A child session failed before it had made any call. */
  noEffect?: boolean;
  /** A secret was taken out of what the tool returned. */
  redacted?: boolean;
  /** As in AssistantMessage. */
  frameworkData?: unknown;
  stateChange?: unknown;
  /** What a hosted agent's tool spent on models, as when it asks another agent. It counts in the turn's totals. */
  usage?: Usage;
}

/** A tool as a model sees it. */
export interface ToolSchema {
  name: string;
  description?: string;
  /** A JSON Schema. */
  parameters?: unknown;
  /** Only for a request's client tools: the turn must begin with a call to one of those that have this set. */
  forced?: boolean;
}

export interface ToolSummary {
  schema: ToolSchema;
  origin: ToolOrigin;
  /** For an MCP tool: its server's name in the config. */
  server?: string;
  readOnly?: boolean;
  /** Before any guard. */
  policy: ToolPolicy;
  /** The agent's guard judges its calls. */
  guarded?: boolean;
  /** The policy comes from one of the agent's own lists. The guard then never turns an `ask` into an `allow`. */
  policyIsExplicit?: boolean;
  /** Which of `check`, `ask_if` and `summary` the application gave it. With `ask_if`, each call decides whether it asks, unless the policy is an explicit `ask` or a `deny`. */
  hooks?: string[];
  /** Its earlier names. It takes calls that were logged under them. */
  aliases?: string[];
  /** Why a session that has a user is not offered it, and the way out. Empty if it is. */
  notForUsers?: string;
  /** For a remote tool: no worker has ever declared it, so only its name is known. */
  undeclared?: boolean;
}

/** A worker that is connected. */
export interface ToolWorker {
  name?: string;
  /** The names of those that it serves. */
  tools?: string[];
  maxCalls?: number;
  connectTime?: string;
}

/** The timer or the schedule that sent a request. */
export interface Trigger {
  /** One of these two is set. */
  timerId?: string;
  /** The schedule's name. */
  schedule?: string;
  dueTime?: string;
  /** When the timer was set. */
  setTime?: string;
  /** The agent set the timer itself, as a follow-up. */
  byAgent?: boolean;
}

/** One request, and all the work to answer it. */
export interface Turn {
  turnId: string;
  status: TurnStatus;
  /** Set while a run holds the lease. */
  runId?: string;
  steps?: number;
  usage?: Usage;
  /** Set when failed. */
  failure?: Failure;
  /** Who interrupted, cancelled or rejected it, and why. */
  source?: StopSource;
  reason?: string;
  /** The text of the last message of a completed turn, or of those in `answer_part_seqs`. */
  answer?: string;
  /** The seq of the turn's latest assistant/message. */
  answerSeq?: number;
  /** The seq at which its request was accepted. None of its events is earlier. */
  inputSeq?: number;
  /** For a queued turn: the held turn that keeps it waiting. */
  heldTurnId?: string;
  sessionId?: string;
  /** The seqs of a decision agent's replies in this turn; the latest 50. */
  answerPartSeqs?: number[];
  spent?: Spending;
  /** Set when the provider ended `answer` before the model had finished it. */
  answerCut?: CutReason;
  /** Set while it is running and waits for a model or a tool worker. */
  wait?: ModelWait;
  /** `batch` for a turn that yields to other work. Otherwise empty. */
  priority?: string;
  /** Set while it waits for its timer. Its status is then QUEUED, but it holds no place in the queue. */
  dueTime?: string;
  /** Set if a timer or a schedule has sent its request. */
  trigger?: Trigger;
}

export interface TurnComparison {
  /** Of the recorded turn. Empty if only the replay had this turn. */
  turnId?: string;
  /** Counted from 1, among the recorded turns. */
  number?: number;
  request?: string;
  images?: number;
  /** The steers and injected texts that both got. */
  inputs?: string[];
  old?: TurnOutcome;
  /** Unset if the turn was not replayed. */
  new?: TurnOutcome;
  /** With those of subagents, in the order in which they were made. */
  calls?: CallComparison[];
  checks?: CheckComparison[];
  changes?: ChangeKind[];
  /** Why it was not replayed, or only in part. */
  note?: string;
}

export interface TurnEnd {
  /** Completed, cancelled or rejected. */
  status: TurnStatus;
  source?: StopSource;
  reason?: string;
  usage?: Usage;
  /** Set when the answer of a completed turn is incomplete. */
  answerCut?: CutReason;
  /** When a user cancelled it: who, as in ApprovalDecided. */
  cancelledBy?: string;
}

/** The turn stopped before its end. Later turns wait until it continues or is cancelled. */
export interface TurnHold {
  /** Suspended, interrupted or failed. */
  status: TurnStatus;
  failure?: Failure;
  source?: StopSource;
  reason?: string;
}

export interface TurnOutcome {
  /** Unspecified if the replay was stopped first. */
  status?: TurnStatus;
  answer?: string;
  /** Why it failed, or was rejected or interrupted. */
  reason?: string;
  spent?: Spending;
}

/** A held turn is running again. */
export interface TurnResume {
  /** True after Resume, false when the turn's last request was answered. */
  renewsStepLimit?: boolean;
}

export interface TurnStart {
  agent?: string;
}

/** A suspended, interrupted or failed turn is "held": it has not ended, and later turns wait behind it. */
export type TurnStatus =
  | "TURN_STATUS_QUEUED"
  | "TURN_STATUS_RUNNING"
  | "TURN_STATUS_SUSPENDED"
  | "TURN_STATUS_INTERRUPTED"
  | "TURN_STATUS_FAILED"
  | "TURN_STATUS_COMPLETED"
  | "TURN_STATUS_CANCELLED"
  | "TURN_STATUS_REJECTED";

/** A decision as it is offered for labelling. One from ListDecisions may have a label already. */
export interface UnlabelledDecision {
  time: string;
  sessionId: string;
  turnId: string;
  /** With the state that was judged. */
  decision: JudgeDecision;
  /** In the System One format. Empty for a decision agent, whose questions are not kept. */
  question?: unknown;
  /** What Feedback takes for it. If there are none, `why_no_labels` says why. */
  labels?: string[];
  /** The label that the judge thought likeliest. Empty if it had no opinion. */
  pick?: string;
  whyNoLabels?: string;
  /** The label that it has, if any. */
  feedback?: string;
  /** For the guard: how a person answered when they were asked about the call. */
  approval?: ApprovalOutcome;
  /** The decision agent's version, or else the head or engine that answered. */
  version?: string;
}

export interface UpdateScheduleResponse {
  schedule?: Schedule;
}

/** The tokens that model requests used, and what they cost. */
export interface Usage {
  /** Includes the cached ones. */
  inputTokens?: string;
  /** Includes those spent on reasoning. */
  outputTokens?: string;
  cachedTokens?: string;
  reasoningTokens?: string;
  /** The input tokens that were written to the provider's cache. */
  cacheWriteTokens?: string;
  /** By the model's `price` in the config, in its currency. 0 for a model with none. */
  cost?: number;
  /** The provider reported nothing for some request, so that part was estimated from the size of the text. */
  estimated?: boolean;
}

export interface UsageRow {
  /** The user, the agent, the model's name in the config, or a day such as `2027-01-31`. Empty for the sessions that have no user, and for users who were deleted. */
  key?: string;
  usage?: Usage;
  /** How many model requests used it. */
  requests?: string;
}

/** An input was applied: it is part of every later model request. */
export interface UserMessage {
  inputSeq: number;
}

export interface VerdictRow {
  verdict?: string;
  tally: Tally;
}

export interface VersionReport {
  /** Empty for the decisions that were made while the judge could name no version. */
  version?: string;
  total: ActionFigures;
  /** The commonest first. */
  actions?: ActionFigures[];
  /** One for each rate past 5%, in total or of an action, that rests on at least 20 decisions. */
  warnings?: RateWarning[];
}

/** A timer, or a question that is answered like an external tool's call. It holds no runner. */
export interface Wait {
  forInput?: boolean;
  /** The session's end user may read the question and answer it. */
  forUser?: boolean;
  /** Unset for a question with no timeout. */
  durationMs?: string;
  /** A timer's result is OK then, and a question's is TIMED_OUT. */
  expireTime?: string;
}

/** A session that has a pending action or a held turn. */
export interface Waiting {
  session: Session;
  /** The turn that is held, or whose calls wait. If only parked calls wait, the turn of the first, which may have ended. */
  turn?: Turn;
  /** In call order, parked calls first. */
  actions?: PendingAction[];
}

export interface WatchResponse {
  events: LogEvent[];
}

export interface WhoAmIResponse {
  /** What the log records when the caller approves or reconciles. */
  name: string;
  tenant: string;
  role: Role;
  /** Set if the credential is for one of the application's users, and so reaches only that user's sessions. */
  user?: string;
}
