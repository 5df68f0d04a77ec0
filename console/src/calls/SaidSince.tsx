import { Icon } from "../ui";

/** It stands in the page while empty, so that a screen reader announces each new message. */
export function SaidSince({ said = [] }: { said?: string[] }) {
  return (
    <div class="said-region" aria-live="polite">
      {said.length > 0 && (
        <div class="note tone-warn said-since" role="group" aria-label="What the user has said since">
          <p>
            <Icon name="chat" />
            <strong>The user has since said:</strong>
          </p>
          <ul>
            {said.map((text, place) => (
              <li key={place} dir="auto">
                {text}
              </li>
            ))}
          </ul>
        </div>
      )}
    </div>
  );
}
