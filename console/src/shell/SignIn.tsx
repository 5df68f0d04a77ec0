import { useEffect, useState } from "preact/hooks";
import { ApiError, apiKey, asApiError, send, signInProblem } from "../api";
import { links } from "../router";
import { useStore } from "../store";
import { Button, ErrorNote, Field, Icon, useAction } from "../ui";

/** Trades the code in the link that `up` prints for the key, and takes the code out of the history. */
export async function redeemCode(): Promise<void> {
  const code = location.hash.match(/^#code=(.*)/)?.[1];
  if (code === undefined) return;
  history.replaceState(history.state, "", links.sessions());
  try {
    const options = {
      method: "POST",
      body: JSON.stringify({ code }),
      headers: { "Content-Type": "application/json" },
    };
    apiKey.set((await (await send("/sign-in", options, "")).json()).key);
    signInProblem.set("");
  } catch (error) {
    const { transient, message } = asApiError(error);
    signInProblem.set(
      transient ? message : "That link has expired. Each start of the server prints a new one.",
    );
  }
}

export function SignIn() {
  const [typed, setTyped] = useState("");
  const problem = useStore(signInProblem);
  const action = useAction();
  useEffect(() => void (document.title = "Sign in · Pilothouse"), []);

  async function signIn() {
    const key = typed.trim();
    const wrong = new ApiError("BAD_KEY", "The server does not accept that key.");
    signInProblem.set("");
    // A header can hold nothing else.
    if (!/^[ -~]+$/.test(key)) throw wrong;
    await send("/whoami", {}, key).catch((error: ApiError) => {
      throw error.reason === "BAD_KEY" && error.message.includes("missing or wrong") ? wrong : error;
    });
    apiKey.set(key);
  }

  return (
    <main class="sign-in">
      <form
        class="card stack"
        onSubmit={(event) => {
          event.preventDefault();
          void action.run(signIn);
        }}
      >
        <span class="logo">
          <Icon name="helm" />
        </span>
        <h1>Sign in to Pilothouse</h1>
        <p class="muted">
          Open the link that <code>pilothouse up</code> printed, or enter an API key or a token.
        </p>
        <ErrorNote error={action.error ?? (problem ? new ApiError("BAD_KEY", problem) : undefined)} />
        <Field label="API key">
          <input
            type="password"
            autocomplete="current-password"
            required
            autofocus
            value={typed}
            onInput={(event) => setTyped(event.currentTarget.value)}
          />
        </Field>
        <Button submit kind="primary" busy={action.busy}>
          Sign in
        </Button>
      </form>
    </main>
  );
}
