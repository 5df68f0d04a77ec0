// Folds a turn's events, and any of the session's others, into the trace of that turn.
import { ownLimits } from "../budgets/format";
import { lossInWords } from "../calls/ActionForm";
import { decider, decisionInWords } from "../calls/deciders";
import { goalState } from "../chat/marks";
import { lossCause } from "../log/conversation";
import { cancellationInWords, timerSetInWords } from "../timers/words";
import type { Failure, LogEvent, OmittedTool, Usage } from "../types";
import { enumWord, moment } from "../ui";
import {
  type AnswerSpan,
  type CallSpan,
  type ChangeSpan,
  type InputSpan,
  ofKind,
  type Period,
  type Span,
  sumOf,
  type Trace,
} from "./spans";

// These stop an attempt from outside.
const NOT_THE_ATTEMPTS = /_(BUDGET|STEP_LIMIT|CRASH_LOOP)$/;

/** Inputs, changes to the session, and what no trace shows. A new event must be handled or listed here. */
type NeedsNoCase =
  | "inbox/spliced"
  | "user/message"
  | "goal/set"
  | "goal/end"
  | "timer/set"
  | "timer/end"
  | "budget/set"
  | "session/copied"
  | "session/restored"
  | "parent/linked"
  | "child/late"
  | "unknown";

export class TraceFold implements Trace {
  status: Trace["status"] = "TURN_STATUS_QUEUED";
  stop: Trace["stop"];
  whole: Period = { start: 0 };
  idle: Period[] = [];
  spans: Span[] = [];
  /** The turn that was submitted after this one. */
  nextTurnId?: string;
  seq = 0;
  finishedSteps = 0;

  private inbox = new Map<number, InputSpan>();
  private calls = new Map<string, CallSpan>();
  private model = "";
  private omittedTools?: OmittedTool[];
  /** The attempt that the end of the latest step or run cut short. */
  private stopped?: AnswerSpan;
  private answer?: AnswerSpan;
  private apart?: AnswerSpan;
  private unanswered = false;
  /** Those that have not ended. */
  private compactions: Span[] = [];

  constructor(private turnId: string) {}

  apply(event: LogEvent): void {
    this.seq = event.seq;
    const time = Date.parse(event.time);
    this.followInputs(event, time);
    const ours = event.turnId === this.turnId;
    const live = this.status !== "TURN_STATUS_QUEUED" && !this.whole.end;
    const change = (ours || live) && changeIn(event);
    if (change) this.add({ kind: "change", seq: event.seq, step: 0, start: time, end: time, ...change });
    if (!ours) return;
    switch (event.type) {
      case "turn/start":
      case "turn/resume":
      case "turn/hold":
      case "turn/end":
      case "run/start":
        this.followTurn(event, time);
        break;
      case "step/end":
      case "run/end":
        this.followTurn(event, time);
        this.followAnswers(event, time);
        this.followCompaction(event, time);
        if (event.runEnd?.usage) this.countStopped(event.runEnd.usage, time);
        break;
      case "step/start":
      case "request/header":
      case "assistant/chunk":
      case "assistant/message":
      case "llm/retry":
      case "llm/request":
      case "llm/answer":
        this.followAnswers(event, time);
        break;
      case "compaction/start":
      case "compaction/end":
        this.followCompaction(event, time);
        break;
      case "tool/call":
      case "tool/dispatch":
      case "tool/result":
      case "tool/lost":
      case "tool/reconciled":
      case "tool/late":
      case "approval/asked":
      case "approval/decided":
      case "child/start":
      case "child/report":
      case "child/end":
        this.followCalls(event, time);
        break;
      case "judge/decision":
      case "judge/progress":
        this.followJudge(event, time);
        break;
      default:
        event.type satisfies NeedsNoCase;
    }
  }

  private add<S extends Span>(span: S): S {
    this.spans.push(span);
    return span;
  }

  private followInputs(event: LogEvent, time: number): void {
    const { inboxSpliced, userMessage, compactionEnd, seq, turnId } = event;
    const ours = turnId === this.turnId;
    if (inboxSpliced?.accepted) {
      const input = inboxSpliced.accepted;
      const span: InputSpan = { kind: "input", seq, step: 0, start: time, input };
      this.inbox.set(seq, span);
      if (ours) this.add(span);
      if (input.kind === "INPUT_KIND_REQUEST" && !inboxSpliced.replacedSeq) {
        if (ours) [this.whole, this.idle] = [{ start: time }, [{ start: time }]];
        else if (this.whole.start) this.nextTurnId ??= turnId;
      }
    }
    const take = (taken: number, fate: Partial<InputSpan>) => {
      const span = this.inbox.get(taken);
      this.inbox.delete(taken);
      return span && Object.assign(span, { end: time }, fate);
    };
    for (const taken of inboxSpliced?.discardedSeqs ?? []) take(taken, { dropped: "Discarded" });
    if (inboxSpliced?.replacedSeq) take(inboxSpliced.replacedSeq, { dropped: "Replaced" });
    if (compactionEnd?.inputSeq) take(compactionEnd.inputSeq, {});
    if (userMessage) {
      const span = take(userMessage.inputSeq, { step: event.step });
      // Reference material belongs to no turn until a step reads it.
      if (ours && span?.input.kind === "INPUT_KIND_INJECT") this.add(span);
    }
  }

  private followTurn({ seq, runId, ...event }: LogEvent, time: number): void {
    const placed = { seq, step: 0, start: time };
    if (event.turnStart || event.turnResume || event.turnHold || event.turnEnd) {
      for (const period of [...this.idle, ...ofKind(this.spans, "hold")]) period.end ??= time;
      this.stop = event.turnHold ?? event.turnEnd;
      this.status = this.stop?.status ?? "TURN_STATUS_RUNNING";
    }
    if (event.turnHold) {
      const { failure } = event.turnHold;
      const usage = failure && !this.failAttempt(failure) ? failure.usage : undefined;
      this.idle.push(this.add({ kind: "hold", ...placed, hold: event.turnHold, usage }));
    }
    if (event.runStart || event.turnHold) this.stopped = undefined;
    if (event.stepEnd) this.finishedSteps = event.step ?? 0;
    if (event.turnEnd) this.whole.end = time;
    if (event.runStart) {
      const number = ofKind(this.spans, "run").length + 1;
      this.add({ kind: "run", ...placed, number, runId, workerId: event.runStart.workerId });
    }
    if (event.runEnd)
      Object.assign(ofKind(this.spans, "run").at(-1)!, { end: time, outcome: event.runEnd.outcome });
  }

  /** The failure that ends a turn is logged after its step's end, but is that of the step's last attempt. */
  private failAttempt(failure: Failure): boolean {
    const span = this.stopped;
    if (!span || NOT_THE_ATTEMPTS.test(failure.kind ?? "")) return false;
    Object.assign(span, { failure, unfinished: false, usage: sumOf(span.usage, failure.usage) });
    return true;
  }

  /** A run's end has the usage of the request that it cut short, which is the latest to have begun. */
  private countStopped(usage: Usage, time: number): void {
    const attempts = this.spans.filter((span) => span.kind === "answer" || span.kind === "compaction");
    const span = attempts.findLast((each) => each.end === time && !each.usage && !each.failure);
    (span ?? ofKind(this.spans, "run").at(-1)!).usage = usage;
  }

  private followAnswers({ seq, step = 0, ...event }: LogEvent, time: number): void {
    const begin = (start: number): AnswerSpan =>
      this.add({ kind: "answer", seq, step, start, model: this.model, text: "", reasoning: "" });
    if (event.type === "step/start") this.unanswered = true;
    if (event.requestHeader)
      [this.model, this.omittedTools] = [event.requestHeader.model ?? "", event.requestHeader.omittedTools];
    // A run that takes over an open step begins with a header.
    if (this.unanswered && (event.requestHeader || event.type === "step/start"))
      Object.assign((this.answer ??= begin(time)), { model: this.model, omittedTools: this.omittedTools });
    const answer = this.answer;
    if (!answer) return;

    if (event.assistantChunk) {
      answer.firstChunk ??= time;
      answer.text += event.assistantChunk.text ?? "";
      answer.reasoning += event.assistantChunk.reasoning ?? "";
    } else if (event.llmRetry) {
      const { failure, fallback, delayMs = 0 } = event.llmRetry;
      Object.assign(answer, {
        end: time,
        endSeq: seq,
        failure,
        usage: failure?.usage,
        fallback,
        retryDelayMs: delayMs,
      });
      this.answer = Object.assign(begin(time + delayMs), { omittedTools: this.omittedTools });
    } else if (event.assistantMessage) {
      const { text = "", reasoning = [], usage, finishReason, cut, rejection } = event.assistantMessage;
      answer.reasoning = reasoning.map((part) => part.text ?? "").join("") || answer.reasoning;
      Object.assign(answer, { end: time, endSeq: seq, text, usage, finishReason, cut, rejection });
      [this.answer, this.unanswered] = [undefined, false];
    } else if (event.llmRequest) {
      const before = this.apart;
      if (before?.failure && before.step === step && before.apart?.purpose === event.llmRequest.purpose)
        before.retryDelayMs = time - before.end!;
      this.apart = Object.assign(begin(time), { apart: event.llmRequest, model: event.llmRequest.model });
    } else if (event.llmAnswer && this.apart) {
      const { usage, failure } = event.llmAnswer;
      Object.assign(this.apart, event.llmAnswer, { end: time, usage: usage ?? failure?.usage });
    } else if (event.runEnd?.wait) {
      // No request had been sent.
      this.spans.splice(this.spans.indexOf(answer), 1);
      this.answer = undefined;
    } else if (event.stepEnd || event.runEnd) {
      for (const open of [answer, this.apart])
        if (open && !open.end)
          Object.assign(open, {
            start: Math.min(open.start, time),
            end: time,
            endSeq: seq,
            unfinished: true,
          });
      this.stopped = answer;
      this.answer = undefined;
      this.unanswered = !event.stepEnd;
    }
  }

  private followCompaction({ seq, step = 0, ...event }: LogEvent, time: number): void {
    const { compactionStart, compactionEnd, stepEnd, runEnd } = event;
    if (compactionStart)
      this.compactions.push(this.add({ kind: "compaction", seq, step, start: time, ...compactionStart }));
    if (!compactionEnd && !stepEnd && !runEnd) return;
    const open = this.compactions.shift();
    if (!open) return;
    Object.assign(open, compactionEnd, {
      end: time,
      usage: compactionEnd?.usage ?? compactionEnd?.failure?.usage,
    });
    // The step's model is asked only now.
    if (compactionEnd && this.answer) Object.assign(this.answer, { seq, start: time });
  }

  private followCalls({ seq, step = 0, ...event }: LogEvent, time: number): void {
    if (event.toolCall) {
      const { parkedCallId, awaitNumber } = event.toolCall;
      // A workflow says nothing beside its calls.
      const latest = this.spans.at(-1);
      if (awaitNumber && latest?.kind === "answer" && !latest.text) this.spans.pop();
      // Its step asks no model.
      if (parkedCallId && this.answer) this.spans.splice(this.spans.indexOf(this.answer), 1);
      if (parkedCallId) [this.answer, this.unanswered] = [undefined, false];
      const history = [{ time, text: parkedCallId ? "Called, as approved while it was parked" : "Called" }];
      const span: CallSpan = {
        kind: "call",
        seq,
        step,
        start: time,
        call: event.toolCall,
        waits: [],
        history,
      };
      this.calls.set(event.toolCall.callId, this.add(span));
    }
    const { approvalAsked, approvalDecided, toolDispatch, toolLost, toolReconciled, toolResult, toolLate } =
      event;
    const { childStart, childReport, childEnd } = event;
    const about =
      childStart ??
      childReport ??
      childEnd ??
      approvalAsked ??
      approvalDecided ??
      toolDispatch ??
      toolLost ??
      toolReconciled ??
      toolResult ??
      toolLate;
    const span = about && this.calls.get(about.callId);
    if (!span) return;
    const note = (text: string, reason?: string, awaiting?: string) => {
      span.history.push({ time, text: reason ? `${text}: ${reason}` : text });
      for (const wait of span.waits) wait.end ??= time;
      if (awaiting) span.waits.push({ start: time });
      span.awaiting = awaiting;
    };
    if (approvalAsked) {
      const { summary, reason } = approvalAsked;
      note(`Approval asked${summary ? ` for “${summary}”` : ""}`, reason, "Needs approval");
    }
    if (approvalDecided) {
      note(decisionInWords(approvalDecided, "Approval allowed"), approvalDecided.reason);
      Object.assign(span, { approval: approvalDecided, changed: approvalDecided.arguments ?? span.changed });
    }
    const until = toolDispatch?.wait?.expireTime && `until ${moment(toolDispatch.wait.expireTime)}`;
    if (toolDispatch?.wait?.forInput) note("Asked", until, "Needs an answer");
    else if (toolDispatch?.wait) note("Sleeps", until, "Sleeping");
    else if (toolDispatch?.requestId) note("Handed to the application", "", "Needs a result");
    else if (toolDispatch) note("Started");
    if (toolLost)
      note(
        "Stopped reporting",
        toolLost.requestId && lossInWords(lossCause(toolLost)),
        toolLost.requestId && "Outcome unknown",
      );
    if (toolReconciled)
      note(
        `Reconciled${decider(toolReconciled) && ` by ${decider(toolReconciled)}`}${toolReconciled.runAgain ? ", to run again" : ""}`,
        toolReconciled.reason,
      );
    if (toolReconciled) span.reconciled = !toolReconciled.runAgain;
    if (childStart) note(`Handed to a child session of ${childStart.agent}`);
    if (childStart || childReport || childEnd)
      span.child = { ...span.child, ...(childStart ?? childReport ?? childEnd)! };
    if (childReport && !!childReport.actions?.length !== !!span.awaiting) {
      if (span.awaiting) note("The child went on");
      else note("The child waits for an answer", "", "Its child needs you");
    }
    if (childEnd)
      note(`The child ended as ${enumWord(childEnd.status, "TURN_STATUS")}`, childEnd.failure?.message);
    if (toolResult) {
      if (toolResult.status === "RESULT_STATUS_PARKED") note("Parked, while the conversation goes on");
      else if (toolResult.source === "STOP_SOURCE_WORKFLOW") note("The workflow stopped waiting");
      else note("Ended", enumWord(toolResult.status, "RESULT_STATUS"));
      Object.assign(span, { end: time, result: toolResult });
    }
    if (toolLate) {
      note("Reported after the turn was cancelled");
      span.late = toolLate;
    }
  }

  private followJudge({ seq, step = 0, judgeDecision, judgeProgress }: LogEvent, time: number): void {
    if (judgeDecision) {
      const worded = judgeDecision.choice?.text ? this.wordingOfChoice(step) : undefined;
      const end = worded?.start ?? time;
      this.add({
        kind: "judgement",
        seq: worded ? worded.seq - 0.5 : seq,
        step: judgeDecision.step ?? step,
        start: end - (judgeDecision.latencyMs ?? 0),
        end,
        decision: judgeDecision,
      });
    }
    if (judgeProgress) {
      const earlier = ofKind(this.spans, "learning").find((span) => span.step === step);
      const span = earlier ?? this.add({ kind: "learning", seq, step, start: time, progress: judgeProgress });
      Object.assign(span, { end: time, progress: judgeProgress });
    }
  }

  /** A choice is logged with its reply, but was made before a model worded that. */
  private wordingOfChoice(step: number): AnswerSpan | undefined {
    // After a call, the wording is of that call's result, and comes first.
    if (ofKind(this.spans, "call").some((call) => call.step === step - 1)) return undefined;
    return ofKind(this.spans, "answer").find(
      (span) => span.step === step && span.apart?.purpose === "wording",
    );
  }
}

type Change = Pick<ChangeSpan, "icon" | "name" | "tone" | "text">;

/** What an event changed about the session itself, if anything. */
function changeIn({
  goalSet,
  goalEnd,
  budgetSet,
  sessionCopied,
  timerSet,
  timerEnd,
}: LogEvent): Change | undefined {
  if (timerSet) return { icon: "clock", tone: "neutral", ...timerSetInWords(timerSet.input) };
  if (timerEnd && !timerEnd.fired)
    return { icon: "clock", tone: "neutral", ...cancellationInWords(timerEnd) };
  if (goalSet) return { icon: "flag", name: "Goal set", tone: "accent", text: goalSet.objective };
  if (goalEnd) {
    const [name, tone] = goalState(goalEnd);
    return { icon: "flag", name, tone, text: goalEnd.reason };
  }
  if (budgetSet) return { icon: "gauge", name: "Budget set", tone: "neutral", text: ownLimits(budgetSet) };
  if (!sessionCopied) return undefined;
  const name = sessionCopied.imported ? "Imported" : "Forked";
  return { icon: "fork", name, tone: "neutral", text: `From ${sessionCopied.sourceSessionId ?? "a file"}` };
}
