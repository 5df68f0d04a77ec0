import { get } from "../api";
import { ForRole } from "../caller";
import type { ListHeadsResponse, QuestionHeads, ReliabilityBin, ReliabilityResponse } from "../types";
import { count, Empty, ErrorNote, Loading, useLoad } from "../ui";
import { loadDeciders, type Subject, subjectAt, SubjectSelect, VersionSelect } from "./choosers";
import { Remark, Table, Tile, Tiles } from "./figures";
import { amount, percent } from "./format";
import { judgeLink, type Place } from "./place";

const FEW_ROWS = 100;

type Measurable = Subject & { heads?: QuestionHeads };

async function loadSubjects(place: Place): Promise<Measurable[]> {
  const [{ questions }, deciders] = await Promise.all([
    get<ListHeadsResponse>("/judge/heads"),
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
  get<ReliabilityResponse>("/judge/reliability", { questionKey: question, gate, agent, version });

function Measured(props: { subjects: Subject[]; chosen: Measurable; version?: string }) {
  const { subjects, chosen } = props;
  const { place, heads } = chosen;
  const taught = heads?.heads?.map((head) => head.version);
  const version = props.version ?? taught?.find((name) => name === heads?.serving) ?? taught?.at(-1);
  const { data, error, reload } = useLoad(() => measure(place, version), [chosen, version]);
  const ofVersion = (name: string) => ({
    label: name + (name === heads?.serving ? " (serving)" : ""),
    place: { ...place, version: name },
  });
  return (
    <>
      <div class="judge-bar filters">
        <SubjectSelect label="Measure" tab="reliability" subjects={subjects} chosen={chosen} />
        {taught && version ? (
          <SubjectSelect
            label="Version"
            tab="reliability"
            subjects={[...new Set([...taught, version])].map(ofVersion)}
            chosen={ofVersion(version)}
          />
        ) : (
          <VersionSelect tab="reliability" decider={chosen} version={version} />
        )}
      </div>
      <ErrorNote error={error} onRetry={reload} />
      {data ? (
        <Findings found={data} decider={heads ? undefined : { ...place, version }} />
      ) : (
        !error && <Loading />
      )}
    </>
  );
}

function Findings({ found, decider }: { found: ReliabilityResponse; decider?: Place }) {
  const labelMore = decider && (
    <ForRole least="ROLE_APPROVER">
      <a class="button" href={judgeLink("label", decider)}>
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
            detail={decider ? count(found.rows, "label") : "held out"}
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

const [LEFT, TOP, WIDTH, HEIGHT] = [58, 10, 322, 270];
const COUNTS_BASE = TOP + HEIGHT + 56;
const COUNTS_HEIGHT = 30;
const TICKS = [0, 0.2, 0.4, 0.6, 0.8, 1];
const Z_95 = 1.96;

const x = (probability = 0) => LEFT + probability * WIDTH;
const y = (accuracy = 0) => TOP + (1 - accuracy) * HEIGHT;

/** Wilson's 95% interval, which stays wide when a few rows are all right. */
function plausible({ accuracy = 0, rows }: ReliabilityBin): [number, number] {
  const pull = Z_95 ** 2 / rows;
  const reach = Math.sqrt(pull * accuracy * (1 - accuracy) + pull ** 2 / 4);
  return [
    accuracy ? (accuracy + pull / 2 - reach) / (1 + pull) : 0,
    accuracy < 1 ? (accuracy + pull / 2 + reach) / (1 + pull) : 1,
  ];
}

function Diagram({ bins }: { bins: ReliabilityBin[] }) {
  const most = Math.max(...bins.map((bin) => bin.rows));
  return (
    <figure class="diagram">
      <svg
        viewBox="0 0 400 380"
        role="img"
        aria-label="Reliability diagram. The table of bins has its numbers."
      >
        {TICKS.map((tick) => (
          <g key={tick}>
            <path class="diagram-grid" d={`M${x(0)} ${y(tick)}H${x(1)}`} />
            <text x={LEFT - 6} y={y(tick) + 4} text-anchor="end">
              {percent(tick)}
            </text>
            <text x={x(tick)} y={COUNTS_BASE + 16} text-anchor="middle">
              {percent(tick)}
            </text>
          </g>
        ))}
        {bins.map((bin) => {
          const [least, greatest] = plausible(bin);
          const column = { x: x(bin.low) + 1.5, width: x(bin.high) - x(bin.low) - 3 };
          const tall = Math.max(1.5, (bin.rows / most) * COUNTS_HEIGHT);
          return (
            <g key={bin.high} class="diagram-bin">
              <title>{`Said ${percent(bin.probability)}, right ${percent(bin.accuracy)} of ${amount(bin.rows)}`}</title>
              <rect
                class="diagram-accuracy"
                {...column}
                y={y(bin.accuracy)}
                height={y(0) - y(bin.accuracy)}
              />
              <path class="diagram-range" d={`M${x(bin.probability)} ${y(least)}V${y(greatest)}`} />
              <circle cx={x(bin.probability)} cy={y(bin.accuracy)} r={4.5} />
              <rect class="diagram-count" {...column} y={COUNTS_BASE - tall} height={tall} />
              <text x={column.x + column.width / 2} y={COUNTS_BASE - tall - 4} text-anchor="middle">
                {bin.rows.toLocaleString("en", { notation: "compact" })}
              </text>
            </g>
          );
        })}
        <path class="diagram-ideal" d={`M${x(0)} ${y(0)}L${x(1)} ${y(1)}`} />
        <path class="diagram-grid" d={`M${x(0)} ${COUNTS_BASE}H${x(1)}`} />
        <text x={LEFT - 6} y={COUNTS_BASE - 6} text-anchor="end">
          Rows
        </text>
        <text class="diagram-title" x={x(0.5)} y={COUNTS_BASE + 36} text-anchor="middle">
          Probability that the judge gave its pick
        </text>
        <text class="diagram-title" transform={`translate(10 ${y(0.5)}) rotate(-90)`} text-anchor="middle">
          How often it was right
        </text>
      </svg>
      <figcaption class="muted">
        A calibrated judge has its dots on the dashed line. Below it, the judge is too sure of itself. Each
        upright line is a 95% interval.
      </figcaption>
    </figure>
  );
}
