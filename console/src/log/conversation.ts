// A session as it stands: its transcript, its live turn, and what waits for a person.
import type {
  ActionKind,
  ApprovalAsked,
  Budget,
  ChildReport,
  GetSnapshotResponse,
  JudgeProgress,
  LlmRetry,
  LogEvent,
  ModelWait,
  PendingAction,
  Session,
  ToolLost,
  Turn,
  TurnStatus,
} from "../types";
import { Transcript } from "./transcript";

export interface LiveTurn {
  turnId: string;
  status: TurnStatus;
  /** Who stopped it. */
  source?: string;
}

export const isHeldByRestore = (turn?: LiveTurn) => turn?.source === "STOP_SOURCE_RESTORE";

const LIVE = /RUNNING|SUSPENDED|INTERRUPTED|FAILED/;

/** Earlier versions logged only whether it was a crash. */
export const lossCause = ({ crashed, cause }: ToolLost) => (crashed ? "LOSS_CAUSE_CRASH" : cause);

/** The events that need no case in `apply`. A new event fails to compile until it is handled or listed. */
type ChangesNoStatus =
  | "inbox/spliced"
  | "user/message"
  | "step/start"
  | "step/end"
  | "request/header"
  | "llm/request"
  | "llm/answer"
  | "tool/call"
  | "tool/late"
  | "judge/decision"
  | "judge/progress"
  | "parent/linked"
  | "child/late"
  | "goal/set"
  | "goal/end"
  | "timer/set"
  | "timer/end"
  | "session/copied"
  | "session/restored"
  | "unknown";

export class Conversation {
  /** Its goal, budget, spending and timers are as last read, and are not folded. */
  session: Session;
  /** Its latest turn as of that read, for what it had spent. */
  latestTurn?: Turn;
  readonly transcript: Transcript;
  /** Its own, by call id. */
  readonly actions: Map<string, PendingAction>;
  /** The children at work, by call id. */
  readonly children: Map<string, ChildReport>;
  /** As the server gave them, by request id. A report only names its actions, and no event has `saidSince`. */
  private read = new Map<string, PendingAction>();
  /** The turn that is running or held. */
  turn?: LiveTurn;
  /** Set from a failed model request until the next one answers. */
  retry?: LlmRetry;
  /** Set while the turn has no runner because it waits for a model. */
  private ownWait?: ModelWait;
  /** Set while a decision agent's step waits for the judge to learn its examples. */
  learning?: JudgeProgress;

  compacting = false;
  /** Set while the transcript has entries before those that are read. */
  earlierPageToken?: string;
  /** The limits that were set for this session, apart from its agent's. */
  ownBudget: Budget | undefined;

  constructor({ session, entries, watermark, actions, nextPageToken, ownBudget }: GetSnapshotResponse) {
    this.earlierPageToken = nextPageToken;
    this.ownBudget = ownBudget;
    this.session = session;
    this.transcript = new Transcript(entries, watermark);
    const own = actions.filter((action) => action.sessionId === session.sessionId);
    this.actions = new Map(own.map((action) => [action.callId, action]));
    this.children = new Map(session.children?.map((report) => [report.callId, report]));
    this.learn(actions);
    if (!this.wait) this.ownWait = session.wait;
    if (LIVE.test(session.turnStatus ?? ""))
      this.turn = { turnId: session.turnId!, status: session.turnStatus! };
    if (this.turn?.status === "TURN_STATUS_INTERRUPTED")
      this.turn.source = entries.findLast(({ hold }) => hold)?.hold!.source;
  }

  /** How many calls hold up the turn while they wait for a person, here and in descendants. */
  get pending(): number {
    return this.actions.size - this.parked.length + this.reported.length;
  }

  /** How many of those are a workflow's, which can be resumed while they wait. */
  get pendingInWorkflows(): number {
    const below = [...this.children.keys()].flatMap((callId) => this.actionsBelow(callId));
    return [...this.actions.values(), ...below].filter((action) => action.awaited).length;
  }

  /** The calls that wait for an approval while the conversation goes on. */
  get parked(): PendingAction[] {
    return [...this.actions.values()].filter((action) => action.background);
  }

  /** With what the user had said since, as last read. */
  action(callId: string): PendingAction | undefined {
    const action = this.actions.get(callId);
    return action && { ...action, saidSince: this.read.get(action.requestId)?.saidSince };
  }

  /** Its own wait for a model, or a descendant's. */
  get wait(): ModelWait | undefined {
    return this.ownWait ?? [...this.children.values()].find((report) => report.wait)?.wait;
  }

  /** A child has reported an action that has not been read yet. */
  get lacksActions(): boolean {
    return this.reported.some(({ requestId }) => !this.read.has(requestId));
  }

  private get reported() {
    return [...this.children.values()].flatMap((report) => report.actions ?? []);
  }

  learn(actions: PendingAction[]): void {
    for (const action of actions) this.read.set(action.requestId, action);
  }

  /** What waits in the child of this call, and in that child's descendants. */
  actionsBelow(callId: string): PendingAction[] {
    return (
      this.children.get(callId)?.actions?.flatMap(({ requestId }) => this.read.get(requestId) ?? []) ?? []
    );
  }

  apply(event: LogEvent): void {
    this.transcript.apply(event);
    const turnId = event.turnId ?? "";
    if (!event.inboxSpliced) this.learning = event.judgeProgress;

    switch (event.type) {
      case "turn/start":
      case "turn/resume":
        this.turn = { turnId, status: "TURN_STATUS_RUNNING" };
        break;
      case "turn/hold":
        this.turn = { turnId, status: event.turnHold.status, source: event.turnHold.source };
        this.ownWait = undefined;
        break;
      case "turn/end":
        if (turnId === this.turn?.turnId) this.turn = undefined;
        break;
      case "run/start":
        this.ownWait = undefined;
        break;
      case "run/end":
        this.ownWait = event.runEnd.wait;
        this.retry = undefined;
        this.compacting = false;
        break;
      case "llm/retry":
      case "assistant/chunk":
      case "assistant/message":
        this.retry = event.llmRetry;
        break;
      case "compaction/start":
      case "compaction/end":
        this.compacting = event.type === "compaction/start";
        break;
      case "budget/set":
        this.ownBudget = event.budgetSet;
        break;
      case "child/start":
        this.children.set(event.childStart.callId, event.childStart);
        break;
      case "child/report":
        this.children.set(event.childReport.callId, event.childReport);
        break;
      case "child/end":
        this.children.delete(event.childEnd.callId);
        break;
      case "approval/asked":
        this.ask("ACTION_KIND_APPROVAL", event, event.approvalAsked);
        break;
      case "approval/decided":
        this.actions.delete(event.approvalDecided.callId);
        break;
      case "tool/dispatch": {
        const { callId, requestId, wait } = event.toolDispatch;
        const given =
          wait && (this.transcript.call(callId).call.arguments as { prompt?: string } | undefined);
        const question = { summary: given?.prompt, expireTime: wait?.expireTime };
        this.actions.delete(callId);
        this.ask("ACTION_KIND_EXTERNAL", event, { callId, requestId, ...question });
        break;
      }
      case "tool/lost": {
        const { callId, requestId } = event.toolLost;
        if (!requestId) break;
        this.ask("ACTION_KIND_RECONCILE", event, event.toolLost);
        const { startTime } = this.transcript.call(callId);
        const loss = { startTime, lossTime: event.time, lossCause: lossCause(event.toolLost) };
        Object.assign(this.actions.get(callId)!, loss);
        break;
      }
      case "tool/reconciled":
        this.actions.delete(event.toolReconciled.callId);
        break;
      case "tool/result":
        this.children.delete(event.toolResult.callId);
        if (event.toolResult.status !== "RESULT_STATUS_PARKED") this.actions.delete(event.toolResult.callId);
        break;
      default:
        event.type satisfies ChangesNoStatus;
    }
    if (!this.turn && !event.runEnd) this.ownWait = undefined;
  }

  private ask(
    kind: ActionKind,
    { sessionId, turnId = "" }: LogEvent,
    asked: Pick<ApprovalAsked, "callId"> & Partial<ApprovalAsked>,
  ): void {
    if (!asked.requestId) return;
    const { callId, requestId, expireTime, reason, summary, background } = asked;
    const { call, approval } = this.transcript.call(callId);
    this.actions.set(callId, {
      requestId,
      kind,
      turnId,
      callId,
      tool: call.name ?? "",
      arguments: approval?.arguments ?? call.arguments,
      expireTime,
      sessionId,
      reason,
      summary,
      background,
      internal: call.awaitNumber || call.internal ? true : undefined,
      awaited: call.awaitNumber ? true : undefined,
    });
  }
}
