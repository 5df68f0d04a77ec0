// What the log alone does not give: the limits in force, what was spent, and the actions of descendants.
import { asApiError, get, pause, sessionPath } from "../api";
import type { Conversation } from "../log/conversation";
import type { LogEvent, PendingAction, Session, Turn } from "../types";

const BETWEEN_READS_MS = 500;

function outdates({ session }: Conversation, event: LogEvent): boolean {
  if (event.goalSet || event.goalEnd || event.budgetSet || event.inboxSpliced?.accepted?.goalRound)
    return true;
  const { turnStart, stepEnd, childReport, turnHold, turnEnd } = event;
  return !!(session.budget && (turnStart || stepEnd || childReport || turnHold || turnEnd));
}

export async function readSpending(sessionId: string): Promise<{ session: Session; turn?: Turn }> {
  const { session } = await get<{ session: Session }>(sessionPath(sessionId));
  if (!session.turnId) return { session };
  return { session, turn: await get<Turn>(sessionPath(sessionId, "turns", session.turnId)) };
}

/** Call the result with each batch of events, once they are applied. It makes one read at a time. */
export function keepCurrent(conversation: Conversation, onRead: () => void, hasLeft: () => boolean) {
  const { sessionId, budget } = conversation.session;
  let stale = !!budget?.turn;
  let reading = false;

  async function read(): Promise<void> {
    if (conversation.lacksActions)
      conversation.learn(
        (await get<{ actions: PendingAction[] }>(sessionPath(sessionId, "actions"))).actions,
      );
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

  void readWhileStale();
  return (events: LogEvent[]) => {
    stale ||= conversation.lacksActions || events.some((event) => outdates(conversation, event));
    void readWhileStale();
  };
}
