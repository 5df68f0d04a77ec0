// Tells someone whose answer to a call came too late what happened in its place. The call's form is gone
// by then, so the notice stands above every page until they dismiss it.
import { get, newKey, sessionPath } from "../api";
import { readLatest } from "../chat/useConversation";
import { owner, personal } from "../personal";
import { links } from "../router";
import { useStore } from "../store";
import type { CallEntry, Entry, ListPendingResponse, PendingAction } from "../types";
import { Button, enumWord, Icon, sentence, useLoad } from "../ui";
import { summary } from "./Arguments";
import { decider } from "./deciders";

const REFRESH_MS = 2000;

/** The body of a Respond or a Reconcile. */
export interface Given {
  approved?: boolean;
  result?: string;
  reason?: string;
  runAgain?: boolean;
  onBehalfOf?: string;
  arguments?: object;
}

interface Notice {
  id: string;
  /** The session that made the call. */
  sessionId: string;
  callId: string;
  requestId: string;
  tool: string;
  gist: string;
  /** What the user was giving, such as `denial`. */
  answer: string;
  /** What happened, once that can no longer change. */
  account?: string;
}

const notices = personal<Notice[]>([], "pilothouse.notices");

function nameOf({ kind }: PendingAction, { approved }: Given): string {
  if (kind === "ACTION_KIND_APPROVAL") return approved ? "approval" : "denial";
  return kind === "ACTION_KIND_EXTERNAL" ? "result" : "reconciliation";
}

async function readCall(sessionId: string, callId: string): Promise<CallEntry | undefined> {
  const among = (entries: Entry[]) => entries.find(({ call }) => call?.call.callId === callId)?.call;
  return among((await readLatest(sessionId, (entries) => !!among(entries))).entries);
}

/** An answer whose reply was lost may have been stored all the same. */
function holds(entry: CallEntry, { kind, requestId }: PendingAction, given: Given, who?: string): boolean {
  if (kind === "ACTION_KIND_EXTERNAL") return !!entry.result && entry.result.text === given.result;
  const decided = [entry.approval, ...(entry.reconciliations ?? [])].find(
    (each) => each?.requestId === requestId,
  );
  if (!decided || decided.decidedBy !== who) return false;
  return "outcome" in decided
    ? (decided.outcome === "APPROVAL_OUTCOME_ALLOWED") === given.approved &&
        (!given.arguments || decided.arguments !== undefined)
    : decided.reason === given.reason;
}

/** The server said that the action is no longer pending. */
export function noteRefused(sessionId: string, action: PendingAction, given: Given): void {
  const { callId, requestId, tool } = action;
  const notice: Notice = {
    id: newKey(),
    sessionId: action.sessionId ?? sessionId,
    callId,
    requestId,
    tool,
    gist: summary(action.arguments),
    answer: nameOf(action, given),
  };
  notices.set([...notices.value.filter((other) => other.requestId !== requestId), notice]);
}

/** The form went with an answer begun or unconfirmed: the user left the page, or the action was settled. */
export async function noteUnfinished(sessionId: string, action: PendingAction, given: Given, who?: string) {
  const [asker, asking] = [action.sessionId ?? sessionId, owner.value];
  const { actions } = await get<ListPendingResponse>(sessionPath(asker, "actions"));
  if (actions.some(({ requestId }) => requestId === action.requestId)) return;
  const entry = await readCall(asker, action.callId);
  if (entry && !holds(entry, action, given, who) && asking === owner.value)
    noteRefused(sessionId, action, given);
}

function decision({ approval, reconciliations, result }: CallEntry, requestId: string): string {
  const because = (reason?: string) => (reason ? ` (${reason})` : "");
  const stated = reconciliations?.find((each) => each.requestId === requestId);
  if (stated) {
    const did = stated.runAgain ? "had it run again" : "stated its outcome";
    return `${decider(stated) || "Someone"} ${did}${because(stated.reason)}.`;
  }
  if (approval?.requestId !== requestId)
    return !result ? "" : result.source ? "Its turn was cancelled." : "Another result came first.";
  const { outcome, reason } = approval;
  const who = decider(approval) || "Someone";
  const changed = approval.arguments === undefined ? "" : ` as (${summary(approval.arguments)})`;
  if (outcome === "APPROVAL_OUTCOME_ALLOWED") return `${who} approved it${changed}${because(reason)}.`;
  if (outcome === "APPROVAL_OUTCOME_DENIED") return `${who} denied it${because(reason)}.`;
  if (outcome === "APPROVAL_OUTCOME_WITHDRAWN") return "The agent withdrew it.";
  return outcome === "APPROVAL_OUTCOME_EXPIRED" ? "The request expired." : "Its turn was stopped.";
}

function fate({ approval, dispatched, result, late }: CallEntry): string {
  const status = enumWord((late ?? result)?.status, "RESULT_STATUS");
  if (!status) return dispatched ? "The call has started." : "The call has not started yet.";
  if (status === "parked" && approval?.outcome === "APPROVAL_OUTCOME_ALLOWED")
    return "A later turn carries it out.";
  if (!dispatched || status === "not started") return "The call did not run.";
  if (status === "ok") return "The call ran.";
  return status === "unknown"
    ? "The call started, and its outcome is unknown."
    : `The call ran, and ended as: ${status}.`;
}

function NoticeView({ notice }: { notice: Notice }) {
  const { id, sessionId, callId, requestId, tool, gist, answer } = notice;

  async function readAccount(): Promise<string> {
    const entry = notice.account ? undefined : await readCall(sessionId, callId);
    if (!entry) return notice.account ?? "";
    const account = `${decision(entry, requestId)} ${fate(entry)}`;
    if (entry.late || (entry.result && entry.result.status !== "RESULT_STATUS_UNKNOWN"))
      notices.set(notices.value.map((each) => (each.id === id ? { ...each, account } : each)));
    return account;
  }

  const { data, error } = useLoad(readAccount, [notice.account], notice.account ? undefined : REFRESH_MS);
  const dismiss = () => notices.set(notices.value.filter((each) => each.id !== id));
  return (
    <div class="note tone-warn" role="alert">
      <Icon name="alert" />
      <p>
        <strong>
          Your {answer} of <code>{tool}</code>
          {gist && <bdi> ({gist})</bdi>} came too late.
        </strong>{" "}
        <bdi>{notice.account ?? data ?? (error && sentence(error.message))}</bdi>{" "}
        <a href={links.chat(sessionId)}>Open the session</a>
      </p>
      <Button small onClick={dismiss}>
        Dismiss
      </Button>
    </div>
  );
}

export function LateAnswers() {
  const all = useStore(notices);
  if (!all.length) return null;
  return (
    <section class="late-answers" aria-label="Answers that came too late">
      {all.map((notice) => (
        <NoticeView key={notice.id} notice={notice} />
      ))}
    </section>
  );
}
