// Folds the log into the conversation that a person sees, as pilothouse/_log/transcript.py does.
import type { AnswerEntry, CallEntry, Entry, LogEvent, TurnEnd, TurnHold } from "../types";

/** How a turn stopped, whether it is held or has ended. */
export type TurnStop = TurnHold & TurnEnd;

export const isWaiting = (entry: Entry) => entry.input?.state === "INPUT_STATE_ACCEPTED";

export const isQueued = (entry: Entry, liveTurnId?: string) =>
  isWaiting(entry) && entry.input!.input.kind === "INPUT_KIND_REQUEST" && entry.turnId !== liveTurnId;

/** The turns that were cancelled before anything happened in them. Their ends may be logged amid another turn. */
export function withdrawnTurns(entries: Entry[]): Set<string | undefined> {
  const withdrawn = new Set<string | undefined>();
  for (const { end, turnId } of entries) if (end?.status === "TURN_STATUS_CANCELLED") withdrawn.add(turnId);
  for (const { end, input, turnId } of entries)
    if (input ? input.state === "INPUT_STATE_APPLIED" : !end) withdrawn.delete(turnId);
  return withdrawn;
}

/** The events that leave a transcript as it is. A new event fails to compile until it is handled or listed. */
type NotInTranscript =
  | "turn/start"
  | "turn/resume"
  | "run/start"
  | "step/start"
  | "request/header"
  | "llm/request"
  | "llm/answer"
  | "tool/lost"
  | "approval/asked"
  | "judge/decision"
  | "judge/progress"
  | "compaction/start"
  | "parent/linked"
  | "child/report"
  | "child/end"
  | "child/late"
  | "session/restored"
  | "unknown";

/** Start it empty, or from a snapshot's latest entries and its watermark, and apply the events that follow. */
export class Transcript {
  private bySeq = new Map<number, Entry>();
  private calls = new Map<string, CallEntry>();
  private streaming?: Entry;
  /** What events have added to calls whose entries are not read yet. */
  private unread = new Map<string, CallEntry>();

  constructor(
    entries: Entry[] = [],
    public watermark = 0,
  ) {
    for (const entry of entries) this.add(entry);
  }

  get entries(): Entry[] {
    return [...this.bySeq.values()];
  }

  call(callId: string): CallEntry {
    const known = this.calls.get(callId) ?? this.unread.get(callId) ?? { call: { callId } };
    if (!this.calls.has(callId)) this.unread.set(callId, known);
    return known;
  }

  /** Takes entries from before the first, as of the snapshot's watermark. */
  prepend(earlier: Entry[]): void {
    const { entries } = this;
    this.bySeq.clear();
    for (const { call } of earlier)
      if (call) Object.assign(call, this.unread.get(call.call.callId), { call: call.call });
    for (const entry of [...earlier, ...entries]) this.add(entry);
  }

  apply(event: LogEvent): void {
    // A restore leaves a gap in the seqs.
    const before = event.sessionRestored ? (event.sessionRestored.lastSeq ?? 0) : event.seq - 1;
    if (before !== this.watermark) throw new Error(`event ${event.seq} follows event ${this.watermark}`);
    if (event.type === "unknown" && !event.ignorable)
      throw new Error(`event ${event.seq} is from a later version`);
    this.watermark = event.seq;

    switch (event.type) {
      case "inbox/spliced": {
        const { accepted, replacedSeq, discardedSeqs = [] } = event.inboxSpliced;
        if (accepted) this.open(event, { input: { input: accepted, state: "INPUT_STATE_ACCEPTED" } });
        if (replacedSeq) this.replace(replacedSeq, event.seq);
        for (const seq of discardedSeqs) this.bySeq.get(seq)!.input!.state = "INPUT_STATE_DISCARDED";
        break;
      }
      case "user/message": {
        const entry = this.bySeq.get(event.userMessage.inputSeq)!;
        entry.input!.state = "INPUT_STATE_APPLIED";
        entry.turnId = event.turnId;
        this.moveToEnd(entry);
        break;
      }
      case "assistant/chunk": {
        const answer = this.answer(event);
        const { text, reasoning } = event.assistantChunk;
        if (text) answer.text = (answer.text ?? "") + text;
        if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
        break;
      }
      case "assistant/message": {
        if (event.assistantMessage.rejection) return this.stopStreaming(false);
        const answer = this.answer(event);
        const { text, reasoning, cut } = event.assistantMessage;
        answer.text = text;
        answer.reasoning ||= reasoning?.map((part) => part.text ?? "").join("") || undefined;
        answer.state = "ANSWER_STATE_COMPLETE";
        answer.cut = cut;
        this.streaming = undefined;
        break;
      }
      case "llm/retry":
      case "run/end":
      case "step/end":
        this.stopStreaming(event.stepEnd?.partial ?? false);
        if (event.llmRetry?.fallback) this.open(event, { fallback: event.llmRetry });
        break;
      case "tool/call":
        this.open(event, { call: { call: event.toolCall } });
        break;
      case "approval/decided": {
        const call = this.call(event.approvalDecided.callId);
        // An approver's changes stand if the call is asked about again.
        const changed = call.approval?.arguments;
        call.approval = { ...(changed !== undefined && { arguments: changed }), ...event.approvalDecided };
        break;
      }
      case "tool/dispatch":
        Object.assign(this.call(event.toolDispatch.callId), { dispatched: true, startTime: event.time });
        if (event.toolDispatch.wait) this.call(event.toolDispatch.callId).wait = event.toolDispatch.wait;
        break;
      case "tool/reconciled":
        (this.call(event.toolReconciled.callId).reconciliations ??= []).push(event.toolReconciled);
        break;
      case "tool/late":
        this.call(event.toolLate.callId).late = event.toolLate;
        break;
      case "tool/result":
        this.call(event.toolResult.callId).result = event.toolResult;
        break;
      case "child/start":
        this.call(event.childStart.callId).childSessionId = event.childStart.sessionId;
        break;
      case "turn/hold":
        this.open(event, { hold: event.turnHold });
        break;
      case "turn/end":
        this.open(event, { end: event.turnEnd });
        break;
      case "compaction/end": {
        const { inputSeq, summary } = event.compactionEnd;
        if (inputSeq) this.bySeq.get(inputSeq)!.input!.state = "INPUT_STATE_APPLIED";
        if (summary) this.open(event, { compaction: event.compactionEnd });
        break;
      }
      case "goal/set":
        this.open(event, { goalSet: event.goalSet });
        break;
      case "goal/end":
        this.open(event, { goalEnd: event.goalEnd });
        break;
      case "timer/set":
        this.open(event, { timerSet: event.timerSet });
        break;
      case "timer/end":
        if (!event.timerEnd.fired) this.open(event, { timerEnd: event.timerEnd });
        break;
      case "budget/set":
        this.open(event, { budget: event.budgetSet });
        break;
      case "session/copied":
        this.open(event, { copied: event.sessionCopied });
        break;
      default:
        event.type satisfies NotInTranscript;
    }
  }

  /** The edit comes right after what it replaces, and so before the inputs that waited behind that. */
  private replace(oldSeq: number, newSeq: number): void {
    const { entries } = this;
    const old = this.bySeq.get(oldSeq)!;
    old.input!.state = "INPUT_STATE_REPLACED";
    for (const entry of entries.slice(entries.indexOf(old) + 1))
      if (entry.seq !== newSeq) this.moveToEnd(entry);
  }

  private moveToEnd(entry: Entry): void {
    this.bySeq.delete(entry.seq);
    this.bySeq.set(entry.seq, entry);
  }

  private add(entry: Entry): Entry {
    this.bySeq.set(entry.seq, entry);
    if (entry.call) this.calls.set(entry.call.call.callId, entry.call);
    if (entry.answer?.state === "ANSWER_STATE_STREAMING") this.streaming = entry;
    return entry;
  }

  private open({ seq, turnId, time }: LogEvent, item: Partial<Entry>): Entry {
    return this.add({ seq, turnId, time, ...item });
  }

  private answer(event: LogEvent): AnswerEntry {
    return (this.streaming ?? this.open(event, { answer: { state: "ANSWER_STATE_STREAMING" } })).answer!;
  }

  private stopStreaming(keep: boolean): void {
    if (!this.streaming) return;
    if (keep) this.streaming.answer!.state = "ANSWER_STATE_PARTIAL";
    else this.bySeq.delete(this.streaming.seq);
    this.streaming = undefined;
  }
}
