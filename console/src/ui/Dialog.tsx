import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { Button, classes } from "./controls";
import { ErrorNote } from "./display";
import { useAction } from "./hooks";

interface Props {
  title: string;
  /** Without it, the dialog is only read. */
  confirm?: string;
  dismiss?: string;
  danger?: boolean;
  wide?: boolean;
  /** It cannot be confirmed as things stand. */
  blocked?: boolean;
  /** The dialog closes when this succeeds, and shows the error when it does not. */
  onConfirm(): Promise<unknown>;
  onClose(): void;
  children: ComponentChildren;
}

/** A modal form, open for as long as it is rendered. */
export function Dialog({
  title,
  confirm,
  dismiss = "Cancel",
  danger,
  wide,
  blocked,
  onConfirm,
  onClose,
  children,
}: Props) {
  const dialog = useRef<HTMLDialogElement>(null);
  const heading = useId();
  const action = useAction();
  useLayoutEffect(() => dialog.current!.showModal(), []);
  const close = () => dialog.current?.close();

  function submit(event: Event) {
    event.preventDefault();
    if (!blocked) void action.run(() => onConfirm().then(close));
  }

  return (
    <dialog ref={dialog} class={classes(wide && "wide")} aria-labelledby={heading} onClose={onClose}>
      <form class="stack" onSubmit={submit}>
        <h2 id={heading}>{title}</h2>
        {children}
        <ErrorNote error={action.error} />
        <div class="row end">
          <Button onClick={close}>{dismiss}</Button>
          {confirm && (
            <Button submit kind={danger ? "danger" : "primary"} busy={action.busy} disabled={blocked}>
              {confirm}
            </Button>
          )}
        </div>
      </form>
    </dialog>
  );
}

/** Names the session that a dialog is about. The list behind it may have shifted just before the click. */
export const Subject = ({ title }: { title: string }) => (
  <p class="truncate">
    In{" "}
    <strong>
      <bdi>{title}</bdi>
    </strong>
  </p>
);
