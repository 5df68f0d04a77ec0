// The list of replays, and the sessions of one.
import { useErrorBoundary, useRef, useState } from "preact/hooks";
import { ApiError, command, get } from "../api";
import { ForRole } from "../caller";
import { Remark, Tile, Tiles } from "../judge/figures";
import { changeQuery, go, links } from "../router";
import type { ListReplaysResponse, Replay, ReplayVerdict } from "../types";
import {
  Button,
  Code,
  count,
  Dialog,
  Empty,
  ErrorNote,
  Loading,
  Page,
  Pager,
  pageTokenIn,
  Segments,
  sentence,
  Time,
  useAction,
  useLoad,
} from "../ui";
import { ComparisonPage } from "./ComparisonPage";
import { changeWords, SpentTiles, VerdictBadge } from "./parts";
import { FROM_FILE, opened, openFile, readComparisons, replayPath, VERDICTS } from "./reports";

const PAGE_SIZE = 25;
const REFRESH_MS = 5000;

const verdictsOf = (replay: Replay) =>
  (Object.keys(VERDICTS) as ReplayVerdict[])
    .map((verdict) => ({ verdict, count: replay[VERDICTS[verdict][2]] ?? 0 }))
    .filter(({ count }) => count);

const doneOf = (replay: Replay) => verdictsOf(replay).reduce((sum, { count }) => sum + count, 0);

function sessionCount(replay: Replay): string {
  const [done, chosen] = [doneOf(replay), replay.sessions ?? 0];
  return done < chosen
    ? `${done.toLocaleString("en")} of ${count(chosen, "session")}`
    : count(done, "session");
}

interface Props {
  replayId?: string;
  sessionId?: string;
  query: URLSearchParams;
}

export function ReplaysPage({ replayId, sessionId, query }: Props) {
  // A file may hold anything.
  const [fault] = useErrorBoundary();
  if (fault)
    return (
      <Page title="Replay" back={{ href: links.replays(), label: "Back to the replays" }}>
        <ErrorNote
          error={new ApiError("INVALID", "This report cannot be shown.", "Give it as it was written.")}
        />
      </Page>
    );
  if (!replayId) return <AllReplays query={query} />;
  if (!sessionId) return <OneReplay replayId={replayId} query={query} />;
  return <ComparisonPage replayId={replayId} sessionId={sessionId} query={query} />;
}

function AllReplays({ query }: { query: URLSearchParams }) {
  const pageToken = pageTokenIn(query);
  const { data, error, reload } = useLoad(
    () => get<ListReplaysResponse>("/replays", { pageSize: PAGE_SIZE, pageToken }),
    [pageToken],
    REFRESH_MS,
  );
  const picker = useRef<HTMLInputElement>(null);
  const opening = useAction();
  function open({ currentTarget: input }: { currentTarget: HTMLInputElement }) {
    const file = input.files?.[0];
    input.value = "";
    if (file) void opening.run(() => openFile(file).then(() => go(links.replays(FROM_FILE))));
  }
  return (
    <Page
      title="Replays"
      subtitle="Past sessions that were run against a new config"
      actions={
        <Button icon="upload" busy={opening.busy} onClick={() => picker.current!.click()}>
          Open a report
        </Button>
      }
    >
      <input ref={picker} type="file" accept=".json" hidden onChange={open} />
      <ErrorNote error={opening.error} />
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.replays.length === 0 && (
        <div class="card">
          <Empty icon="refresh" title="No replays yet">
            <p>A replay shows what a change would do to past sessions. No tool runs.</p>
            <Code label="Command" text="pilothouse replay --config new.toml --since 7d" />
          </Empty>
        </div>
      )}
      {!!data?.replays.length && (
        <ul class="card items" aria-label="Replays">
          {data.replays.map((replay) => (
            <li key={replay.replayId}>
              <div class="row">
                <a href={links.replays(replay.replayId)} dir="auto">
                  <strong>{replay.name || "Replay"}</strong>
                </a>
                {verdictsOf(replay).map((each) => (
                  <VerdictBadge key={each.verdict} {...each} />
                ))}
              </div>
              <p class="muted">
                <Time time={replay.createTime} /> · {sessionCount(replay)}
              </p>
            </li>
          ))}
        </ul>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} />
    </Page>
  );
}

function OneReplay({ replayId, query }: { replayId: string; query: URLSearchParams }) {
  const [verdict, pageToken] = [query.get("verdict") ?? "", pageTokenIn(query)];
  const { data, error, reload } = useLoad(
    () => readComparisons(replayId, verdict, pageToken),
    [replayId, verdict, pageToken],
    (read) => (read?.replay && doneOf(read.replay) < (read.replay.sessions ?? 0) ? REFRESH_MS : 0),
  );
  const [deleting, setDeleting] = useState(false);
  // The totals stay while another filter loads, so that its buttons keep the focus.
  const totals = useRef<Replay | undefined>(undefined);
  const replay = (totals.current = data ? data.replay : totals.current);
  const file = replayId === FROM_FILE ? opened.value : undefined;
  return (
    <Page
      title={replay?.name || "Replay"}
      subtitle={replay && <Time time={replay.createTime} />}
      back={{ href: links.replays(), label: "Back to the replays" }}
      actions={
        replay &&
        !file && (
          <ForRole least="ROLE_ADMIN">
            <Button icon="trash" label="Delete this report" onClick={() => setDeleting(true)} />
          </ForRole>
        )
      }
    >
      {replay && (
        <>
          {file?.failures?.map((text) => (
            <Remark tone="bad">{sentence(text)}</Remark>
          ))}
          {file?.notices?.map((text) => (
            <Remark>{text}</Remark>
          ))}
          <Tiles>
            <Tile
              label="Changed"
              value={(replay.changed ?? 0).toLocaleString("en")}
              detail={sessionCount(replay)}
            />
            <SpentTiles {...replay} />
          </Tiles>
          <div class="replay-filter">
            <Segments
              label="Verdict"
              value={verdict}
              options={[
                { value: "", label: "All" },
                ...verdictsOf(replay).map(({ verdict, count }) => ({
                  value: verdict,
                  label: `${VERDICTS[verdict][0]} (${count.toLocaleString("en")})`,
                })),
              ]}
              onChange={(verdict) => changeQuery({ verdict })}
            />
          </div>
        </>
      )}
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data && !replay && (
        <div class="card">
          <Empty icon="ban" title="There is no such report">
            <p>
              {replayId === FROM_FILE
                ? "A file's report lasts until the page is reloaded. Open it again."
                : "It was deleted, or all its sessions were."}
            </p>
          </Empty>
        </div>
      )}
      {!!data?.comparisons.length && (
        <ul class="card items" aria-label="Replayed sessions">
          {data.comparisons.map(({ sessionId, title, agent, verdict, changes, error }) => (
            <li key={sessionId}>
              <div class="row">
                <a href={links.replays(replayId, sessionId)} dir="auto">
                  <strong>{title || sessionId}</strong>
                </a>
                <VerdictBadge verdict={verdict} />
              </div>
              <p class="muted">{[agent, changeWords(changes), error].filter(Boolean).join(" · ")}</p>
            </li>
          ))}
        </ul>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} labels={["Previous", "Next"]} />
      {deleting && (
        <Dialog
          title="Delete this report?"
          confirm="Delete"
          danger
          onConfirm={() => command(replayPath(replayId), "DELETE").then(() => go(links.replays()))}
          onClose={() => setDeleting(false)}
        >
          <p>Its sessions stay as they are.</p>
        </Dialog>
      )}
    </Page>
  );
}
