import type { ComponentChildren } from "preact";
import { useId } from "preact/hooks";
import { Icon } from "./Icon";

/** Buttons and links behind one button at the right of a page's header. Using one closes it. */
export function Menu({ label, children }: { label: string; children: ComponentChildren }) {
  const id = useId();
  return (
    <>
      <button type="button" class="button quiet square" aria-label={label} title={label} popovertarget={id}>
        <Icon name="more" />
      </button>
      <div
        id={id}
        class="menu"
        popover="auto"
        role="group"
        aria-label={label}
        onClickCapture={(event) => event.currentTarget.hidePopover()}
      >
        {children}
      </div>
    </>
  );
}
