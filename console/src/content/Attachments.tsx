import "./content.css";
import { useState } from "preact/hooks";
import type { Attachment } from "../types";
import { Button, Icon } from "../ui";
import { imageSource } from "./images";

function Part({ part }: { part: Attachment }) {
  const [large, setLarge] = useState(false);
  const [broken, setBroken] = useState(false);
  const source = imageSource(part);
  if (source && !broken)
    return (
      <button type="button" class="picture" aria-expanded={large} onClick={() => setLarge(!large)}>
        <img src={source} alt={part.name || "Image"} onError={() => setBroken(true)} />
      </button>
    );
  const fate = broken
    ? "not a readable image"
    : part.data
      ? "not shown"
      : part.uri
        ? "not fetched"
        : "not kept";
  return (
    <p class="attachment">
      <Icon name="note" />
      {[part.name, part.mediaType, part.uri, fate].filter(Boolean).join(" · ")}
    </p>
  );
}

/** Images are shown, and anything else is named. */
export function Attachments({ parts, onRemove }: { parts?: Attachment[]; onRemove?(place: number): void }) {
  if (!parts?.length) return null;
  return (
    <ul class="attachments" aria-label="Attachments">
      {parts.map((part, place) => (
        <li key={`${place} ${part.name}`}>
          <Part part={part} />
          {onRemove && (
            <Button small icon="close" label={`Remove ${part.name}`} onClick={() => onRemove(place)} />
          )}
        </li>
      ))}
    </ul>
  );
}
