// One session's recorded turns on the left, and their replay on the right.
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { quantities } from "../budgets/format";
import { isObject } from "../content/json";
import { Remark, Tiles } from "../judge/figures";
import { percent } from "../judge/format";
import { changeQuery, links } from "../router";
import type { CallComparison, CheckComparison, ComparedCall, TurnComparison, TurnOutcome } from "../types";
import {
  Badge,
  capitalised,
  classes,
  count,
  enumWord,
  ErrorNote,
  Icon,
  Loading,
  Page,
  Segments,
  sentence,
  StatusBadge,
  useLoad,
} from "../ui";
import { diffWords, type Piece } from "./diff";
import { changeWords, SpentTiles, VerdictBadge } from "./parts";
import { FROM_FILE, readComparison } from "./reports";

const SIDES = ["old", "new"] as const;
type Side = (typeof SIDES)[number];
const SIDE_NAMES = { old: "Recorded", new: "Replayed" };

interface Props {
  replayId: string;
  sessionId: string;
  query: URLSearchParams;
}

export function ComparisonPage({ replayId, sessionId, query }: Props) {
  const { data, error, reload } = useLoad(() => readComparison(replayId, sessionId), [replayId, sessionId]);
  const [shown, turns] = [query.get("turns") ?? "", data?.turns ?? []];
  const changed = turns.filter((turn) => turn.changes?.length);
  return (
    <Page
      title={data?.title || "Replayed session"}
      back={{ href: links.replays(replayId), label: "Back to the replay" }}
      subtitle={
        data && (
          <>
            <VerdictBadge verdict={data.verdict} /> <span>{data.agent}</span>
            {replayId === FROM_FILE ? sessionId : <a href={links.chat(sessionId)}>Recorded session</a>}
          </>
        )
      }
    >
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.error && <Remark tone="warn">{data.error}</Remark>}
      {data?.omittedTurns && (
        <Remark>{count(data.omittedTurns, "turn")} did not fit. The output of --json has them all.</Remark>
      )}
      {data && (data.oldSpent || data.newSpent) && (
        <Tiles>
          <SpentTiles {...data} />
        </Tiles>
      )}
      {changed.length > 0 && changed.length < turns.length && (
        <Segments
          label="Turns"
          value={shown}
          options={[
            { value: "", label: `All turns (${turns.length})` },
            { value: "changed", label: `With changes (${changed.length})` },
          ]}
          onChange={(turns) => changeQuery({ turns }, true)}
        />
      )}
      {(shown && changed.length ? changed : turns).map((turn) => (
        <Turn key={turns.indexOf(turn)} turn={turn} />
      ))}
    </Page>
  );
}

function Turn({ turn }: { turn: TurnComparison }) {
  const name = `${turn.turnId ? "Turn" : "After turn"} ${turn.number}`;
  const isReworded = turn.old?.answer && turn.new?.answer;
  const answers = useDiff(turn.old?.answer, turn.new?.answer, !!isReworded);
  return (
    <section class="card compared-turn" aria-label={name}>
      <header>
        <div class="row">
          <h2>{name}</h2>
          {turn.changes?.length ? (
            <Badge tone="warn">{changeWords(turn.changes)}</Badge>
          ) : (
            <Badge tone={turn.new ? "good" : "neutral"}>{turn.new ? "No change" : "Not replayed"}</Badge>
          )}
        </div>
        <p class="compared-text" dir="auto">
          {turn.request} {turn.images && <span class="muted">({count(turn.images, "image")})</span>}
        </p>
        {turn.inputs?.map((text) => (
          <p class="compared-text muted" dir="auto">
            <Icon name="steer" /> {text}
          </p>
        ))}
        {turn.note && <Remark>{turn.note}</Remark>}
      </header>
      <table>
        <thead>
          <tr>
            {SIDES.map((side) => (
              <th scope="col">{SIDE_NAMES[side]}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {turn.calls?.map((call) => (
            <Calls compared={call} />
          ))}
          <Row isChanged={turn.changes?.some((kind) => /STATUS|OUTPUT/.test(kind))}>
            {(side) => <Outcome outcome={turn[side]} answer={answers[side]} side={side} />}
          </Row>
          {turn.checks?.map((check) => (
            <Row isChanged={check.changed}>{(side) => <Check check={check} side={side} />}</Row>
          ))}
        </tbody>
      </table>
    </section>
  );
}

function Row({ isChanged, children }: { isChanged?: boolean; children(side: Side): ComponentChildren }) {
  return (
    <tr class={classes(isChanged && "changed")}>
      {SIDES.map((side) => (
        <td>{children(side)}</td>
      ))}
    </tr>
  );
}

/** With only one of the two, nothing in it is marked. */
function useDiff(old = "", next = "", hasBoth: boolean): Record<Side, Piece[]> {
  return useMemo(() => {
    const whole = (text: string) => (text ? [{ text, differs: false }] : []);
    const [before, after] = hasBoth ? diffWords(old, next) : [whole(old), whole(next)];
    return { old: before, new: after };
  }, [old, next, hasBoth]);
}

function Marked({ pieces, side }: { pieces: Piece[]; side: Side }) {
  const Mark = side === "old" ? "del" : "ins";
  return pieces.map(({ text, differs }) => (differs ? <Mark>{text}</Mark> : text));
}

/** With its keys in order, so that only values differ. */
function argumentText(value: unknown): string {
  if (value === undefined || typeof value === "string") return value ?? "";
  const sorted = (_: string, part: unknown) =>
    isObject(part) && Object.getPrototypeOf(part)
      ? Object.fromEntries(Object.entries(part).sort(([a], [b]) => (a < b ? -1 : 1)))
      : part;
  return JSON.stringify(value, sorted, 1).replace(/\n */g, " ");
}

function Calls({ compared }: { compared: CallComparison }) {
  const texts = SIDES.map((side) => argumentText(compared[side]?.arguments));
  const pieces = useDiff(texts[0], texts[1], !!(compared.old && compared.new));
  const isChanged = !!compared.changes?.length;
  return (
    <Row isChanged={isChanged}>
      {(side) => (
        <>
          {compared[side] && <Call call={compared[side]} pieces={pieces[side]} side={side} />}
          {side === "new" && compared.note && (
            <p class={isChanged ? "compared-note" : "muted"}>{capitalised(compared.note)}</p>
          )}
        </>
      )}
    </Row>
  );
}

function Call({ call, pieces, side }: { call: ComparedCall; pieces: Piece[]; side: Side }) {
  const answer = enumWord(call.approval, "APPROVAL_OUTCOME").replace("allowed", "approved");
  return (
    <>
      <div class="row">
        <Icon name="tool" />
        <strong>
          {call.agent && `${call.agent}: `}
          <code>{call.tool}</code>
        </strong>
        {call.asked && <Badge icon="shield">{capitalised(answer || "needs approval")}</Badge>}
        {call.status && call.status !== "RESULT_STATUS_OK" && (
          <Badge tone="warn">{capitalised(enumWord(call.status, "RESULT_STATUS"))}</Badge>
        )}
      </div>
      <pre>
        <Marked pieces={pieces} side={side} />
      </pre>
      {call.approvedArguments !== undefined && (
        <p class="muted">
          Approved as <code>{argumentText(call.approvedArguments)}</code>
        </p>
      )}
      {call.result && (
        <details>
          <summary>Result</summary>
          <pre>{call.result}</pre>
        </details>
      )}
    </>
  );
}

function Outcome({ outcome, answer, side }: { outcome?: TurnOutcome; answer: Piece[]; side: Side }) {
  if (!outcome) return <p class="muted">No such turn</p>;
  return (
    <>
      {answer.length > 0 && (
        <p class="compared-text" dir="auto">
          <Marked pieces={answer} side={side} />
        </p>
      )}
      {outcome.reason && <p>{sentence(outcome.reason)}</p>}
      <div class="row muted">
        {outcome.status ? (
          <StatusBadge status={outcome.status} />
        ) : (
          <Badge icon="stop">Went no further</Badge>
        )}
        <small>{quantities(outcome.spent)}</small>
      </div>
    </>
  );
}

function Check({ check, side }: { check: CheckComparison; side: Side }) {
  const { label, probability = 0, passed } = check[side];
  return (
    <div class="row">
      <Icon name="scales" />
      <span>
        <bdi>{check.name}</bdi>: <strong>{label}</strong> <span class="muted">{percent(probability)}</span>
      </span>
      {passed !== undefined && <Badge tone={passed ? "good" : "bad"}>{passed ? "Passes" : "Fails"}</Badge>}
    </div>
  );
}
