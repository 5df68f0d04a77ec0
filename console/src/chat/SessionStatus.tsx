import { command, sessionPath } from "../api";
import { Spending } from "../budgets/Spending";
import { ForRole } from "../caller";
import { isObject } from "../content/json";
import type { Conversation } from "../log/conversation";
import { links } from "../router";
import { Source } from "../sessions/copies";
import { UserLink } from "../sessions/UserLink";
import type { Goal } from "../types";
import { asText, Badge, Button, Code, count, ErrorNote, Icon, useAction } from "../ui";
import { goalState } from "./marks";

/** The metadata keys with which the OpenAI APIs mark the sessions that they start. Others leave no mark. */
const APIS = {
  openai_conversation: "OpenAI's Chat Completions API",
  openai_request: "OpenAI's Responses API",
};

/** Whose the session is, where it came from, what it works toward, and what it may still spend. */
export function SessionStatus({ conversation: { session, latestTurn } }: { conversation: Conversation }) {
  const { sessionId, user, metadata, parent, copied, goal, budget, spent } = session;
  if (!user && !metadata && !parent && !copied && !goal && !budget) return null;
  const api = isObject(metadata) && Object.entries(APIS).find(([key]) => key in metadata)?.[1];
  return (
    <section class="standing" aria-label="About this session">
      {goal && <GoalLine sessionId={sessionId} goal={goal} />}
      {user && (
        <p>
          <UserLink user={user} />
        </p>
      )}
      {api && <p>Started through {api}</p>}
      {isObject(metadata) && (
        <details class="aside metadata">
          <summary>
            <Icon name="right" />
            Metadata{" "}
            <bdi class="truncate">
              {Object.entries(metadata)
                .map(([key, value]) => `${key}=${asText(value)}`)
                .join(", ")}
            </bdi>
          </summary>
          <Code label="JSON" text={asText(metadata)} />
        </details>
      )}
      {parent && (
        <p>
          <Icon name="family" />
          <span>
            Child of <a href={links.chat(parent.sessionId)}>a session of {parent.lineage?.at(-1)}</a>
          </span>
        </p>
      )}
      {copied && (
        <p>
          <Icon name="fork" />
          <Source copied={copied} />
        </p>
      )}
      <Spending
        budget={budget}
        spent={{ turn: latestTurn?.spent, session: spent }}
        estimated={{ turn: latestTurn?.usage?.estimated, session: session.usage?.estimated }}
      />
    </section>
  );
}

function GoalLine({ sessionId, goal }: { sessionId: string; goal: Goal }) {
  const clearing = useAction();
  const clear = () => clearing.run(() => command(sessionPath(sessionId, "goal"), "DELETE"));
  const [name, tone] = goalState(goal);
  const { objective, rounds = 0, maxRounds = 0 } = goal;
  return (
    <>
      <div class="goal" role="group" aria-label="Goal">
        <Badge tone={tone} icon="flag">
          {name}
        </Badge>
        <span class="truncate" title={objective}>
          <bdi>{objective}</bdi>
        </span>
        <span>
          {rounds} of {count(maxRounds, "round")}
        </span>
        {goal.status === "GOAL_STATUS_ACTIVE" && (
          <ForRole least="ROLE_USER">
            <Button
              small
              kind="quiet"
              label="Clear goal"
              aim={{ verb: "clear", subject: objective ?? "" }}
              busy={clearing.busy}
              onClick={clear}
            >
              Clear
            </Button>
          </ForRole>
        )}
      </div>
      <ErrorNote error={clearing.error} />
    </>
  );
}
