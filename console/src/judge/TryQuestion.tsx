import { post } from "../api";
import { owner, personal } from "../personal";
import { useStore } from "../store";
import { Button, classes, duration, Empty, ErrorNote, Field, Segments, useAction } from "../ui";
import { type Draft, EXAMPLES, type Kind, lines, toRequest } from "./drafts";
import { Facts, Odds, type Outcome, Remark } from "./figures";
import { likeliestFirst, percent } from "./wording";

interface Answer {
  noul?: { noul?: number };
  choice?: { choice: string; probabilities: Record<string, number>; confidence?: number };
  score?: { score?: number; probabilities: number[]; confidence?: number };
  questionKey: string;
  engine?: string;
  headVersion?: string;
}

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
      const { answers } = await post<{ answers: { yours: Answer } }>("/judge/decide", toRequest(kind, draft));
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
        {result ? (
          <Answered result={result} stale={result.draft !== draft} />
        ) : (
          <Empty icon="scales" title="No answer yet">
            <p>
              Ask the example, or write your own. The first question may take a moment, while the encoder
              loads.
            </p>
          </Empty>
        )}
      </section>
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
          Engine: answer.engine,
          "Round trip": duration(ms),
          "Question key": <code>{answer.questionKey}</code>,
        }}
      />
      {answer.headVersion === "untaught" && (
        <Remark>
          Untaught, the judge goes by how alike the texts are, so treat these numbers as rough. Teach it this
          question with <code>pilothouse judge teach</code>.
        </Remark>
      )}
    </div>
  );
}
