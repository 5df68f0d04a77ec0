import { get, sessionPath } from "../api";
import { links } from "../router";
import type { Session } from "../types";
import { Icon, useLoad } from "../ui";

/** Names the descendant that made a call, which is shown on another session. */
export function Asker({ sessionId }: { sessionId: string }) {
  const session = useLoad(() => get<{ session: Session }>(sessionPath(sessionId)), [sessionId]).data?.session;
  // One line before and after it loads, so that the buttons stay where they are.
  return (
    <p class="tool-approval">
      <Icon name="family" />
      <span class="truncate">
        Asked by <a href={links.chat(sessionId)}>the child session{session && ` of ${session.agent}`}</a>
        {session?.title && (
          <>
            , for: <bdi>{session.title}</bdi>
          </>
        )}
      </span>
    </p>
  );
}
