import { useState } from "preact/hooks";
import { get, post } from "../api";
import { ForRole } from "../caller";
import { links } from "../router";
import {
  Badge,
  Button,
  count,
  Empty,
  ErrorNote,
  Loading,
  Page,
  Pager,
  Segments,
  sentence,
  Time,
  type Tone,
  useAction,
  useLoad,
} from "../ui";

const PAGE_SIZE = 25;
const REFRESH_MS = 3000;

const STATUSES = {
  DELIVERY_STATUS_PENDING: ["Pending", "warn"],
  DELIVERY_STATUS_DELIVERED: ["Delivered", "good"],
  DELIVERY_STATUS_FAILED: ["Failed", "bad"],
} satisfies Record<string, [string, Tone]>;

const FILTERS = [
  { value: "", label: "All" },
  ...Object.entries(STATUSES).map(([value, [label]]) => ({ value, label })),
];

interface Delivery {
  deliveryId: string;
  webhook: string;
  type: string;
  sessionId: string;
  status: keyof typeof STATUSES;
  attempts?: number;
  error?: string;
  createTime: string;
  nextAttemptTime?: string;
}

interface Deliveries {
  deliveries: Delivery[];
  webhooks: string[];
  nextPageToken?: string;
}

function Item({ delivery, onSent }: { delivery: Delivery; onSent(): void }) {
  const {
    deliveryId,
    webhook,
    type,
    sessionId,
    status,
    attempts = 0,
    error,
    createTime,
    nextAttemptTime,
  } = delivery;
  const [word, tone] = STATUSES[status];
  const sending = useAction();
  const redeliver = () =>
    sending.run(() => post(`/deliveries/${encodeURIComponent(deliveryId)}/redeliver`).then(onSent));
  return (
    <li>
      <div class="row">
        <span>
          <strong>
            <code>{type}</code>
          </strong>{" "}
          to {webhook}
        </span>
        <Badge tone={tone}>{word}</Badge>
      </div>
      <p class="muted">
        <Time time={createTime} /> · {count(attempts, "attempt")}
        {nextAttemptTime && `, the next at ${new Date(nextAttemptTime).toLocaleString()}`} ·{" "}
        <a href={links.chat(sessionId)}>Session</a> · {deliveryId}
      </p>
      {error && <p class="note tone-bad">{sentence(error)}</p>}
      <ErrorNote error={sending.error} />
      <ForRole least="ROLE_ADMIN">
        <div class="row">
          <Button small once aimed icon="refresh" busy={sending.busy} onClick={redeliver}>
            Redeliver
          </Button>
        </div>
      </ForRole>
    </li>
  );
}

/** With a session, only its deliveries. */
export function WebhooksPage({ sessionId }: { sessionId?: string }) {
  const [status, setStatus] = useState("");
  const [trail, setTrail] = useState<string[]>([]);
  const pageToken = trail.at(-1);
  const { data, error, reload } = useLoad(
    () => get<Deliveries>("/deliveries", { sessionId, status, pageSize: PAGE_SIZE, pageToken }),
    [status, pageToken],
    REFRESH_MS,
  );
  return (
    <Page
      title="Webhooks"
      subtitle={`${sessionId ? "This session's deliveries" : "Deliveries"}, newest first`}
      back={sessionId ? { href: links.chat(sessionId), label: "Back to the chat" } : undefined}
    >
      <Segments
        label="Status"
        value={status}
        options={FILTERS}
        onChange={(chosen) => {
          setStatus(chosen);
          setTrail([]);
        }}
      />
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.deliveries.length === 0 && (
        <div class="card">
          <Empty icon="bell" title={data.webhooks.length ? "No such deliveries" : "No webhook is set up"}>
            <p>
              {data.webhooks.length
                ? `Notices go to ${data.webhooks.join(", ")}`
                : "A [webhooks.NAME] table in the config names a URL to tell"}{" "}
              when a turn ends or needs a person.
            </p>
          </Empty>
        </div>
      )}
      {!!data?.deliveries.length && (
        <ul class="card items" aria-label="Deliveries">
          {data.deliveries.map((delivery) => (
            <Item key={delivery.deliveryId} delivery={delivery} onSent={reload} />
          ))}
        </ul>
      )}
      <Pager trail={trail} older={data?.nextPageToken} onChange={setTrail} />
    </Page>
  );
}
