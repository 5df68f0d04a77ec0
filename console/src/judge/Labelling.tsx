import { useState } from "preact/hooks";
import { get } from "../api";
import { links } from "../router";
import type { SampleDecisionsResponse, SampleResponse } from "../types";
import { Button, count, Empty, ErrorNote, Loading, useAction, useLoad } from "../ui";
import { loadDeciders, subjectAt, SubjectSelect, VersionSelect } from "./choosers";
import { Meter } from "./figures";
import { amount } from "./format";
import { ACTION_QUESTION, type Item, Judged, LabelOptions, saveLabel, toItem } from "./LabelForm";
import { judgeLink, type Place } from "./place";

export function Labelling({ place }: { place: Place }) {
  const { data, error, reload } = useLoad(() => loadDeciders(place), []);
  const [round, setRound] = useState(0);
  if (!data) return error ? <ErrorNote error={error} onRetry={reload} /> : <Loading />;
  const chosen = subjectAt(data, place);
  if (!chosen)
    return (
      <div class="card">
        <Empty icon="check" title="Nothing to label yet">
          <p>
            Once a gate or a decision agent has made some decisions, a random sample of them appears here.
            Your labels measure the judge, and teach it.
          </p>
        </Empty>
      </div>
    );
  const shown = { ...chosen.place, version: place.version };
  return (
    <>
      <div class="judge-bar filters">
        <SubjectSelect label="Decisions" tab="label" subjects={data} chosen={chosen} />
        <VersionSelect tab="label" decider={chosen} version={place.version} />
      </div>
      <Round key={`${round} ${judgeLink("label", shown)}`} place={shown} onNext={() => setRound(round + 1)} />
    </>
  );
}

function Round({ place, onNext }: { place: Place; onNext(): void }) {
  const { data, error, reload } = useLoad(() => drawSample(place), []);
  if (!data) return error ? <ErrorNote error={error} onRetry={reload} /> : <Loading />;
  return <Deck sample={data} place={place} onNext={onNext} />;
}

function Deck({ sample, place, onNext }: { sample: Sample; place: Place; onNext(): void }) {
  const { items } = sample;
  const [at, setAt] = useState(0);
  const [given, setGiven] = useState<Record<number, string>>({});
  const saving = useAction();
  const item = items[at];
  const labelled = Object.keys(given).length;
  const left = sample.unlabelled - labelled;

  if (!item) {
    const agreed = items.filter(({ pick }, place) => pick && given[place] === pick).length;
    return (
      <div class="card" role="status">
        <Empty
          icon="check"
          title={items.length ? `You labelled ${count(labelled, "decision")}` : "Nothing is left to label"}
        >
          <p>
            {labelled > 0 && `The judge's pick was right in ${agreed} of them. `}
            {left
              ? `${count(left, "decision")} still to label.`
              : `No decision${place.version ? ` of ${place.version}` : ""} is waiting for a label.`}
          </p>
          {labelled > 0 && place.gate === "GATE_ACTION" && (
            <p>
              To teach them to a new version, run <code>pilothouse agent learn {place.agent}</code>.
            </p>
          )}
          <div class="row">
            {at > 0 && <Button onClick={() => setAt(at - 1)}>Back</Button>}
            <a class="button" href={judgeLink("decisions", { ...place, label: "labelled" })}>
              Review the labels
            </a>
            <a class="button" href={judgeLink("reliability", place)}>
              See reliability
            </a>
            {left > 0 && (
              <Button kind="primary" onClick={onNext}>
                Draw another sample
              </Button>
            )}
          </div>
        </Empty>
      </div>
    );
  }

  const label = (chosen: string) =>
    saving.run(async () => {
      await saveLabel(item.decisionId, chosen);
      setGiven({ ...given, [at]: chosen });
      setAt(at + 1);
    });
  return (
    <section class="card padded stack" aria-label="Decision to label">
      <div class="judge-bar">
        <p role="status">
          <strong>
            {at + 1} of {items.length}
          </strong>{" "}
          <span class="muted">
            drawn at random from {amount(sample.unlabelled)}
            {given[at - 1] && ` · saved the last as ${given[at - 1]}`}
          </span>
        </p>
        <a href={item.link} target="_blank" title="Opens a new tab, so that this sample stays">
          See it in context
        </a>
      </div>
      <Meter share={at / items.length} />
      <LabelCard
        item={item}
        given={given[at]}
        onLabel={label}
        onMove={(by) => saving.busy || setAt(Math.max(0, at + by))}
      />
      <ErrorNote error={saving.error} />
    </section>
  );
}

interface Props {
  item: Item;
  given?: string;
  onLabel(label: string): void;
  onMove(by: number): void;
}

const MOVES = new Map([
  ["s", 1],
  ["b", -1],
]);

function LabelCard({ item, given, onLabel, onMove }: Props) {
  function onKey(key: string) {
    const by = MOVES.get(key);
    if (by) onMove(by);
    return !!by;
  }
  return (
    <>
      <div aria-live="polite">
        <Judged item={item} />
      </div>
      <LabelOptions item={item} given={given} onLabel={onLabel} onKey={onKey} />
      <div class="row label-moves">
        <Button kind="quiet" onClick={() => onMove(-1)}>
          <kbd aria-hidden="true">B</kbd> Back
        </Button>
        <Button kind="quiet" onClick={() => onMove(1)}>
          <kbd aria-hidden="true">S</kbd> Skip
        </Button>
        <Button kind="primary" once disabled={!item.pick} onClick={() => onLabel(item.pick!)}>
          <kbd aria-hidden="true">Y</kbd> The judge is right
        </Button>
      </div>
    </>
  );
}

interface Sample {
  items: Item[];
  unlabelled: number;
}

const SIZE = 20;

async function drawSample({ gate, agent = "", version }: Place): Promise<Sample> {
  const draw = { version, size: SIZE, seed: crypto.getRandomValues(new Uint32Array(1))[0] };
  if (gate === "GATE_ACTION") return ofAgent(await get(`/agents/${encodeURIComponent(agent)}/sample`, draw));
  const { decisions, unlabelled = 0 } = await get<SampleResponse>("/judge/sample", { gate, agent, ...draw });
  return { items: decisions.map(toItem), unlabelled };
}

function ofAgent({ decisions, actions, unmarked = 0 }: SampleDecisionsResponse): Sample {
  const items = decisions.map(({ decisionId, sessionId, choice }) => ({
    decisionId,
    link: links.chat(sessionId),
    ...ACTION_QUESTION,
    text: choice.text ?? "",
    labels: actions,
    probabilities: new Map([[choice.picked!, choice.confidence ?? 0]]),
    pick: actions.find((action) => action === choice.picked),
  }));
  return { items, unlabelled: unmarked };
}
