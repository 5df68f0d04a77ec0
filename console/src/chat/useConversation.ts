import { useEffect, useState } from "preact/hooks";
import { type ApiError, asApiError, get, pause, sessionPath } from "../api";
import { Conversation } from "../log/conversation";
import { visible } from "../store";
import { type Link, watch } from "../stream";
import type {
  Entry,
  GetSessionResponse,
  GetSnapshotResponse,
  GetTranscriptResponse,
  ListPendingResponse,
  LogEvent,
  Session,
  Turn,
} from "../types";

interface State {
  conversation?: Conversation;
  link: Link;
  error?: ApiError;
}

// Above the calls that one step may make, so that none that waits is out of sight.
const PAGE_ENTRIES = 300;

/** Reads back from the end of the transcript, a page at a time, until it has enough or all. */
export async function readLatest(
  sessionId: string,
  isEnough: (entries: Entry[]) => boolean,
): Promise<GetSnapshotResponse> {
  const snapshot = await get<GetSnapshotResponse>(sessionPath(sessionId, "snapshot"), {
    latest: PAGE_ENTRIES,
  });
  while (snapshot.nextPageToken && !isEnough(snapshot.entries)) {
    const page = await readPage(sessionId, snapshot.nextPageToken);
    snapshot.entries = page.entries.concat(snapshot.entries);
    snapshot.nextPageToken = page.nextPageToken;
  }
  return snapshot;
}

const readPage = (sessionId: string, pageToken: string) =>
  get<GetTranscriptResponse>(sessionPath(sessionId, "transcript"), { pageToken });

export async function readEarlier(conversation: Conversation): Promise<void> {
  const token = conversation.earlierPageToken;
  const page = await readPage(conversation.session.sessionId, token!);
  if (token !== conversation.earlierPageToken) return;
  conversation.transcript.prepend(page.entries);
  conversation.earlierPageToken = page.nextPageToken;
}

/** The waiting inputs come first, and the calls of an open step follow its answer. */
const hasLatestStep = (entries: Entry[]) => entries.some((entry) => entry.answer);

const readConversation = async (sessionId: string) =>
  new Conversation(await readLatest(sessionId, hasLatestStep));

/** A snapshot, kept current by the events after its watermark. */
export function useConversation(sessionId: string): State {
  const [state, setState] = useState<State>({ link: "connecting" });
  useEffect(() => {
    let left = false;
    let stop = () => {};
    const update = (change: Partial<State>) => setState((before) => ({ ...before, ...change }));

    async function open(): Promise<void> {
      const conversation = await readConversation(sessionId).catch(asApiError);
      if (left) return;
      if (conversation instanceof Error) {
        if (!conversation.transient) return update({ error: conversation });
        update({ link: "reconnecting" });
        return pause(1000).then(open);
      }
      update({ conversation });
      const catchUp = keepCurrent(
        conversation,
        () => update({}),
        () => left,
      );
      stop = watch(sessionId, conversation.transcript.watermark, {
        onEvents(events) {
          for (const event of events) conversation.apply(event);
          catchUp(events);
          update({});
        },
        onLink: (link) => update({ link }),
        // The cursor is refused after a restore, and what is on the page is then no longer true.
        onError: (error) => (error.reason === "INVALID" ? void pause(250).then(open) : update({ error })),
      });
    }

    void open();
    return () => {
      left = true;
      stop();
    };
  }, [sessionId]);
  return state;
}

// What the log alone does not give: the limits in force, what was spent, the timers that wait, the actions of
// descendants, and what the user has said since a call was made.

const BETWEEN_READS_MS = 500;
const FAMILY_REFRESH_MS = 3000;

const hasActions = ({ pending, parked }: Conversation) => pending + parked.length > 0;

function outdates(conversation: Conversation, event: LogEvent): boolean {
  const { session } = conversation;
  if ((event.approvalAsked || event.inboxSpliced || event.userMessage) && hasActions(conversation))
    return true;
  if (event.goalSet || event.goalEnd || event.budgetSet || event.inboxSpliced?.accepted?.goalRound)
    return true;
  if (event.timerSet || event.timerEnd) return true;
  const { turnStart, stepEnd, childReport, turnHold, turnEnd } = event;
  return !!(session.budget && (turnStart || stepEnd || childReport || turnHold || turnEnd));
}

export async function readSpending(sessionId: string): Promise<{ session: Session; turn?: Turn }> {
  const { session } = await get<GetSessionResponse>(sessionPath(sessionId));
  if (!session.turnId) return { session };
  return { session, turn: await get<Turn>(sessionPath(sessionId, "turns", session.turnId)) };
}

/** Call the result with each batch of events, once they are applied. It makes one read at a time. */
function keepCurrent(conversation: Conversation, onRead: () => void, hasLeft: () => boolean) {
  const { sessionId, budget } = conversation.session;
  let stale = !!budget?.turn;
  let reading = false;

  async function read(): Promise<void> {
    if (hasActions(conversation)) {
      conversation.learn((await get<ListPendingResponse>(sessionPath(sessionId, "actions"))).actions);
      onRead();
    }
    const { session, turn } = await readSpending(sessionId);
    conversation.session = session;
    conversation.latestTurn = turn;
    onRead();
  }

  async function readWhileStale(): Promise<void> {
    if (reading) return;
    reading = true;
    while (stale && !hasLeft()) {
      stale = false;
      await read().catch((error) => (stale ||= asApiError(error).transient));
      await pause(BETWEEN_READS_MS);
    }
    reading = false;
  }

  // What the user says in a parent or in a child is no event of this session's.
  const timer = setInterval(() => {
    if (hasLeft()) return clearInterval(timer);
    const inFamily = !!conversation.session.parent || conversation.children.size > 0;
    stale ||= inFamily && hasActions(conversation) && visible.value;
    void readWhileStale();
  }, FAMILY_REFRESH_MS);

  void readWhileStale();
  return (events: LogEvent[]) => {
    stale ||= conversation.lacksActions || events.some((event) => outdates(conversation, event));
    void readWhileStale();
  };
}
