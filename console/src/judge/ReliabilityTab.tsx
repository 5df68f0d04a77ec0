import { get } from "../api";
import { ForRole } from "../caller";
import { count, Empty, ErrorNote, Loading, useLoad } from "../ui";
import { loadDeciders, type Subject, subjectAt, SubjectSelect } from "./choosers";
import { Diagram, plausible } from "./Diagram";
import { Remark, Table, Tile, Tiles } from "./figures";
import { judgeLink, type Place } from "./place";
import type { QuestionHeads, Reliability } from "./types";
import { amount, percent } from "./wording";

const FEW_ROWS = 100;

type Measurable = Subject & { heads?: QuestionHeads };

async function loadSubjects(place: Place): Promise<Measurable[]> {
  const [{ questions }, deciders] = await Promise.all([
    get<{ questions: QuestionHeads[] }>("/judge/heads"),
    loadDeciders(place),
  ]);
  const taught = questions
    .filter((heads) => heads.heads)
    .map((heads) => ({ label: `Head for ${heads.summary}`, place: { question: heads.questionKey }, heads }));
  return [...taught, ...deciders];
}

export function ReliabilityTab({ place }: { place: Place }) {
  const { data, error, reload } = useLoad(() => loadSubjects(place), []);
  if (!data) return error ? <ErrorNote error={error} onRetry={reload} /> : <Loading />;
  const chosen = subjectAt(data, place);
  if (!chosen)
    return (
      <div class="card">
        <Empty icon="scales" title="Nothing to measure yet">
          <p>
            When the judge says 90%, is it right nine times in ten? To find out, teach it a question with{" "}
            <code>pilothouse judge teach</code>, or label some decisions of a gate or a decision agent.
          </p>
        </Empty>
      </div>
    );
  return <Measured subjects={data} chosen={chosen} version={place.version} />;
}

const measure = ({ question, gate, agent }: Place, version?: string) =>
  get<Reliability>("/judge/reliability", { questionKey: question, gate, agent, version });

function Measured(props: { subjects: Subject[]; chosen: Measurable; version?: string }) {
  const { subjects, chosen } = props;
  const { place, heads } = chosen;
  const taught = heads?.heads?.map((head) => head.version);
  const version = props.version ?? taught?.find((name) => name === heads?.serving) ?? taught?.at(-1);
  const { data, error, reload } = useLoad(() => measure(place, version), [chosen, version]);
  const known = useLoad(async () => taught ?? [undefined, ...(await measure(place)).versions], [chosen]);
  const ofVersion = (name?: string) => ({
    label: (name ?? "All") + (name && name === heads?.serving ? " (serving)" : ""),
    place: { ...place, version: name },
  });
  const versions = [...new Set([...(known.data ?? []), version])].map(ofVersion);
  return (
    <>
      <div class="judge-bar filters">
        <SubjectSelect label="Measure" tab="reliability" subjects={subjects} chosen={chosen} />
        <SubjectSelect label="Version" tab="reliability" subjects={versions} chosen={ofVersion(version)} />
      </div>
      <ErrorNote error={error} onRetry={reload} />
      {data ? <Findings found={data} subject={chosen} /> : !error && <Loading />}
    </>
  );
}

function Findings({ found, subject }: { found: Reliability; subject: Measurable }) {
  const labelMore = !subject.heads && (
    <ForRole least="ROLE_APPROVER">
      <a class="button" href={judgeLink("label", subject.place)}>
        Label a sample
      </a>
    </ForRole>
  );
  if (!found.rows)
    return (
      <div class="card">
        <Empty icon="scales" title="No rows to draw">
          <p>{found.basis}</p>
          {labelMore}
        </Empty>
      </div>
    );
  const sources = [
    found.fromFeedback && count(found.fromFeedback, "label"),
    found.fromApprovals && count(found.fromApprovals, "approval"),
  ];
  return (
    <div class="judge-columns">
      <section class="card padded" aria-label="Diagram">
        <Diagram bins={found.bins} />
      </section>
      <section class="stack" aria-label="Figures">
        <Tiles>
          <Tile label="Accuracy" value={percent(found.accuracy)} />
          <Tile label="Calibration error" value={(found.ece ?? 0).toFixed(3)} detail="ECE; 0 is perfect" />
          <Tile
            label="Rows"
            value={amount(found.rows)}
            detail={sources.filter(Boolean).join(", ") || "held out"}
          />
        </Tiles>
        <div class="card padded stack">
          <div>
            <h2>What this rests on</h2>
            <p class="muted">
              {found.basis} {found.truncated && "Older decisions are left out."}{" "}
              {found.versions.length > 1 && `It mixes ${found.versions.join(", ")}.`}
            </p>
          </div>
          {found.rows < FEW_ROWS && (
            <Remark tone="warn">
              With only {count(found.rows, "row")}, chance moves these figures a lot.
            </Remark>
          )}
          <Table label="Bins" columns={["Bin", "Rows", "Said", "Right", "95% interval"]}>
            {found.bins.map((bin) => (
              <tr key={bin.high}>
                <th scope="row">{span([bin.low ?? 0, bin.high])}</th>
                <td>{amount(bin.rows)}</td>
                <td>{percent(bin.probability)}</td>
                <td>{percent(bin.accuracy)}</td>
                <td class="muted">{span(plausible(bin))}</td>
              </tr>
            ))}
          </Table>
          {labelMore && <div class="row">{labelMore}</div>}
        </div>
      </section>
    </div>
  );
}

const span = (ends: number[]) => `${ends.map((end) => Math.round(end * 100)).join("–")}%`;
