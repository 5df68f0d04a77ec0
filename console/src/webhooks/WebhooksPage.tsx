import { useState } from "preact/hooks";
import { get, post } from "../api";
import { ForRole } from "../caller";
import { changeQuery, links } from "../router";
import type { Delivery, ListDeliveriesResponse, RedeliverResponse } from "../types";
import {
  Badge,
  Button,
  count,
  Empty,
  ErrorNote,
  Loading,
  Page,
  Pager,
  pageTokenIn,
  Segments,
  sentence,
  Time,
  type Tone,
  useAction,
  useLoad,
} from "../ui";

const PAGE_SIZE = 25;
const REFRESH_MS = 3000;
const SENDING_REFRESH_MS = 1000;

const STATUSES = {
  DELIVERY_STATUS_PENDING: ["Pending", "warn"],
  DELIVERY_STATUS_DELIVERED: ["Delivered", "good"],
  DELIVERY_STATUS_FAILED: ["Failed", "bad"],
} satisfies Record<string, [string, Tone]>;

const FILTERS = [
  { value: "", label: "All" },
  ...Object.entries(STATUSES).map(([value, [label]]) => ({ value, label })),
];

interface ItemProps {
  delivery: Delivery;
  /** Its webhook is still in the config. */
  sendable: boolean;
  onSent(): void;
}

function Item({ delivery: listed, sendable, onSent }: ItemProps) {
  // The reply to Redeliver stands until the list is read again.
  const [reply, setReply] = useState<{ to: Delivery; delivery: Delivery }>();
  const delivery = reply?.to === listed ? reply.delivery : listed;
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
  const [word, tone]: [string, Tone] = delivery.sending ? ["Sending", "accent"] : STATUSES[status];
  const asking = useAction();
  const redeliver = () =>
    asking.run(async () => {
      const path = `/deliveries/${encodeURIComponent(deliveryId)}/redeliver`;
      setReply({ to: listed, ...(await post<RedeliverResponse>(path)) });
      onSent();
    });
  return (
    <li>
      <div class="row">
        <span>
          <strong>
            <code>{type}</code>
          </strong>{" "}
          to {webhook}
        </span>
        <Badge tone={tone} icon={delivery.sending ? "spinner" : undefined}>
          {word}
        </Badge>
      </div>
      <p class="muted">
        <Time time={createTime} /> · {count(attempts, "attempt")}
        {nextAttemptTime &&
          !delivery.sending &&
          `, the next at ${new Date(nextAttemptTime).toLocaleString()}`}{" "}
        · <a href={links.chat(sessionId)}>Session</a> · {deliveryId}
      </p>
      {error && (
        <p class="note tone-bad">
          {delivery.sending && "The attempt before: "}
          {sentence(error)}
        </p>
      )}
      <ErrorNote error={asking.error} />
      <ForRole least="ROLE_ADMIN">
        <div class="row">
          {sendable ? (
            <Button
              small
              icon="refresh"
              aim={{ verb: "redeliver", subject: deliveryId }}
              busy={asking.busy}
              disabled={delivery.sending}
              onClick={redeliver}
            >
              Redeliver
            </Button>
          ) : (
            <span class="muted">Its webhook is no longer in the config.</span>
          )}
        </div>
      </ForRole>
    </li>
  );
}

/** With a session, only its deliveries. */
export function WebhooksPage({ query }: { query: URLSearchParams }) {
  const [sessionId, status] = [query.get("session") ?? "", query.get("status") ?? ""];
  const pageToken = pageTokenIn(query);
  const { data, error, reload } = useLoad(
    () => get<ListDeliveriesResponse>("/deliveries", { sessionId, status, pageSize: PAGE_SIZE, pageToken }),
    [sessionId, status, pageToken],
    (read) => (read?.deliveries.some(({ sending }) => sending) ? SENDING_REFRESH_MS : REFRESH_MS),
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
        onChange={(status) => changeQuery({ status })}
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
            <Item
              key={delivery.deliveryId}
              delivery={delivery}
              sendable={data.webhooks.includes(delivery.webhook)}
              onSent={reload}
            />
          ))}
        </ul>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} />
    </Page>
  );
}
