import { createParser } from "eventsource-parser";
import { useState } from "preact/hooks";
import { ApiError, parseJson, pause, post, send } from "../api";
import { owner, personal } from "../personal";
import { useStore } from "../store";
import type { Answer, LoadJudgeResponse, Progress } from "../types";
import {
  Button,
  capitalised,
  classes,
  duration,
  Empty,
  ErrorNote,
  Field,
  Segments,
  sentence,
  useAction,
} from "../ui";
import { Facts, Meter, Odds, type Outcome, Remark } from "./figures";
import { amount, engineName, likeliestFirst, percent } from "./format";

type Kind = "noul" | "choice" | "score";

/** A question as a person types it. */
interface Draft {
  format: "text" | "json";
  state: string;
  instructions: string;
  /** A choice's options or a score's levels, one on each line. */
  outcomes: string;
  ifTrue: string;
  ifFalse: string;
}

const BLANK = { format: "text", outcomes: "", ifTrue: "", ifFalse: "" } as const;

const EXAMPLES: Record<Kind, Draft> = {
  noul: {
    ...BLANK,
    state: "The kettle leaks and I would like my money back.",
    instructions: "Is the customer asking for a refund?",
    ifTrue: "They want a refund or their money back.",
    ifFalse: "They ask about delivery, an account or a product.",
  },
  choice: {
    ...BLANK,
    state: "I was charged twice for my subscription this month.",
    instructions: "Which team should take this ticket?",
    outcomes:
      "billing: Payments, invoices and refunds\nshipping: Deliveries and lost parcels\ntechnical: Errors, bugs and logging in",
  },
  score: {
    ...BLANK,
    state: "Our whole site is down and no customer can check out.",
    instructions: "How urgent is this ticket?",
    outcomes: "A question or a suggestion\nOne feature is slow or awkward\nAn outage: the site is down",
  },
};

interface Result {
  draft: Draft;
  answer: Answer;
  ms: number;
}

// These outlive the tab, so that a look at another one loses nothing.
const chosenKind = personal<Kind>("choice");
const drafts = personal(EXAMPLES);
const results = personal<Partial<Record<Kind, Result>>>({});

export function TryQuestion() {
  const kind = useStore(chosenKind);
  const draft = useStore(drafts)[kind];
  const result = useStore(results)[kind];
  const asking = useAction();
  const [loading, setLoading] = useState<Progress>();
  const edit = (change: Partial<Draft>) =>
    drafts.set({ ...drafts.value, [kind]: { ...drafts.value[kind], ...change } });
  const bound = (name: Exclude<keyof Draft, "format">) => ({
    value: draft[name],
    dir: "auto" as const,
    onInput: (event: Event) => edit({ [name]: (event.target as HTMLInputElement).value }),
  });

  function ask(event: Event) {
    event.preventDefault();
    void asking.run(async () => {
      const [draft, started, asker] = [drafts.value[kind], performance.now(), owner.value];
      const request = toRequest(kind, draft);
      const answered = new AbortController();
      // A failure to load is also the question's, and is shown once.
      followLoading(request.questions.yours, answered.signal, setLoading).catch(() => {});
      const { answers } = await post<{ answers: { yours: Answer } }>("/judge/decide", request).finally(() => {
        answered.abort();
        setLoading(undefined);
      });
      if (asker !== owner.value) return;
      results.set({
        ...results.value,
        [kind]: { draft, answer: answers.yours, ms: performance.now() - started },
      });
    });
  }

  return (
    <div class="judge-columns">
      <form
        class="card padded stack"
        aria-label="Question"
        onSubmit={ask}
        onKeyDown={(event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && ask(event)}
      >
        <Segments<Kind>
          label="Kind of question"
          value={kind}
          options={[
            { value: "noul", label: "Noul (yes or no)" },
            { value: "choice", label: "Choice" },
            { value: "score", label: "Score" },
          ]}
          onChange={(chosen) => chosenKind.set(chosen)}
        />
        <Field label="Question">
          <input {...bound("instructions")} />
        </Field>
        {kind === "noul" ? (
          <>
            <Field label="Yes means" hint="optional">
              <input {...bound("ifTrue")} />
            </Field>
            <Field label="No means" hint="optional">
              <input {...bound("ifFalse")} />
            </Field>
          </>
        ) : (
          <Field
            label={kind === "choice" ? "Options" : "Levels"}
            hint={kind === "choice" ? "one a line, as name: description" : "one a line, the lowest first"}
          >
            <textarea rows={4} {...bound("outcomes")} />
          </Field>
        )}
        <Field label="State" hint="what is judged">
          <textarea rows={4} {...bound("state")} />
        </Field>
        <div class="judge-bar">
          <Segments<Draft["format"]>
            label="Format"
            value={draft.format}
            options={[
              { value: "text", label: "Text" },
              { value: "json", label: "JSON" },
            ]}
            onChange={(format) => edit({ format })}
          />
          <Button kind="primary" submit busy={asking.busy}>
            Ask the judge
          </Button>
        </div>
        <ErrorNote error={asking.error} />
      </form>
      <section class="card padded" aria-label="Answer" aria-live="polite">
        {loading ? (
          <Waiting progress={loading} />
        ) : result ? (
          <Answered result={result} stale={result.draft !== draft} />
        ) : (
          <Empty icon="scales" title="No answer yet">
            <p>
              Ask the example, or write your own. The first question may wait while the judge downloads its
              models.
            </p>
          </Empty>
        )}
      </section>
    </div>
  );
}

const QUICK_MS = 500;

/** If the answer is slow to come, reports what the judge is loading for it. */
async function followLoading(question: object, signal: AbortSignal, show: (progress: Progress) => void) {
  await pause(QUICK_MS);
  if (signal.aborted) return;
  show({});
  const { body } = await send("/judge/load", {
    method: "POST",
    body: JSON.stringify({ question }),
    headers: { "Content-Type": "application/json", Accept: "text/event-stream" },
    signal,
  });
  const parser = createParser({
    onEvent: ({ data }) => signal.aborted || show(parseJson<LoadJudgeResponse>(data).progress ?? {}),
  });
  await body!.pipeThrough(new TextDecoderStream()).pipeTo(new WritableStream({ write: parser.feed }));
}

function Waiting({ progress: { stage, done = 0, total } }: { progress: Progress }) {
  return (
    <div class="stack">
      <h2>{stage ? "Waiting for the judge's models" : "Waiting for the judge"}</h2>
      <p class="muted">
        A question with no head goes to the reader, a language model. The first one waits while that is
        downloaded and loaded, which can take minutes.
      </p>
      {stage && (
        <div class="stack tight" aria-live="off">
          <p>
            {capitalised(stage)}
            {total && `: ${amount(done)} of ${amount(total)}`}
          </p>
          {total && <Meter share={done / total} />}
        </div>
      )}
    </div>
  );
}

function reading({ answer: { noul, choice, score }, draft }: Result): [string, Outcome[]] {
  if (choice) {
    const odds = likeliestFirst(choice.probabilities);
    return [
      choice.choice,
      odds.map(([name, probability]) => ({ name, probability, chosen: name === choice.choice })),
    ];
  }
  const yes = noul?.noul ?? 0;
  const odds = score?.probabilities ?? [yes, 1 - yes];
  const names = score ? lines(draft.outcomes).map((level, place) => `${place}. ${level}`) : ["Yes", "No"];
  const best = odds.indexOf(Math.max(...odds));
  return [
    score ? `${(score.score ?? 0).toFixed(2)} on a scale of 0 to ${odds.length - 1}` : names[best]!,
    odds.map((probability, place) => ({ name: names[place]!, probability, chosen: place === best })),
  ];
}

function Answered({ result, stale }: { result: Result; stale: boolean }) {
  const { answer, ms } = result;
  const [headline, outcomes] = reading(result);
  const spread = answer.choice ?? answer.score;
  return (
    <div class="stack">
      <div>
        <p class="muted">{stale ? "Answer, from before your changes" : "Answer"}</p>
        <h2 class={classes("judge-headline", stale && "muted")} dir="auto">
          {headline}
        </h2>
      </div>
      <Odds outcomes={outcomes} />
      <Facts
        facts={{
          Confidence: spread && percent(spread.confidence),
          Head: answer.headVersion,
          Engine: engineName(answer),
          "Round trip": duration(ms),
          "Question key": <code>{answer.questionKey}</code>,
        }}
      />
      <Caveat answer={answer} />
    </div>
  );
}

function Caveat({ answer: { engine, headVersion, unread } }: { answer: Answer }) {
  if (engine === "label")
    return <Remark>A person labelled this very state, so their label is the answer.</Remark>;
  if (headVersion !== "untaught") return null;
  const teach = <code>pilothouse judge teach</code>;
  return engine === "reader" ? (
    <Remark>
      No head answered, so the reader read the question. For faster answers, fitted to your own examples,
      teach it with {teach}.
    </Remark>
  ) : (
    <Remark tone="warn">
      <strong>The question was not read.</strong> {unread && sentence(unread)} The judge only compared how
      alike the texts are, so treat these numbers as rough. Teach it this question with {teach}.
    </Remark>
  );
}

const lines = (text: string) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

const content = (text = "") => (text.trim() ? { text: text.trim() } : undefined);

function option(line: string) {
  const [, name, description] = line.match(/^(.*?)\s*(?::(?:\s+(.*))?)?$/s)!;
  return { name, description: content(description) };
}

function state(draft: Draft) {
  if (draft.format === "text") return { text: draft.state };
  try {
    return { json: parseJson(draft.state) };
  } catch (error) {
    throw new ApiError(
      "INVALID",
      `The state is not JSON (${(error as Error).message})`,
      "Correct it, or choose Text.",
    );
  }
}

function toRequest(kind: Kind, draft: Draft) {
  const criteria = {
    noul: { ifTrue: content(draft.ifTrue), ifFalse: content(draft.ifFalse) },
    choice: { options: lines(draft.outcomes).map(option) },
    score: { levels: lines(draft.outcomes).map((level) => content(level)) },
  };
  const question = { instructions: content(draft.instructions), [kind]: criteria[kind] };
  return { state: state(draft), questions: { yours: question } };
}
