// Pages for the tests: the SDK's own chat class, which `useChat` wraps, with its default transport.
// Loading the SDK is slow, so one process serves every test. Each connection is a page of its own.
import { createServer } from "node:net";
import { createInterface } from "node:readline";
import { setImmediate } from "node:timers/promises";

// A chat that sends more by itself is in a loop.
const MAX_REQUESTS = 6;

function page(socket) {
  const report = (value) => socket.write(`${JSON.stringify(value)}\n`);
  let sdk, chat, requests, calls, data, finishReason;
  let changed = () => {};

  async function open({ version, api, id, headers, body, messages, outputs, onlyLast }) {
    await chat?.stop();
    sdk = await import(version);
    const tell = () => report({ messages: state.messages });
    const state = {
      messages,
      current: "ready",
      get status() {
        return this.current;
      },
      set status(status) {
        this.current = status;
        changed();
      },
      pushMessage: (message) => ((state.messages = [...state.messages, structuredClone(message)]), tell()),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => ((state.messages = state.messages.with(at, structuredClone(message))), tell()),
      snapshot: (value) => structuredClone(value),
    };
    chat = new (class extends sdk.AbstractChat {})({
      id,
      state,
      transport: new sdk.DefaultChatTransport({
        api,
        headers,
        body,
        fetch: (...args) => (++requests > MAX_REQUESTS ? Promise.reject(new Error("a loop")) : fetch(...args)),
        prepareSendMessagesRequest: onlyLast
          ? ({ id, messages }) => ({ body: { ...body, id, message: messages.at(-1) } })
          : undefined,
      }),
      sendAutomaticallyWhen: (options) =>
        sdk.lastAssistantMessageIsCompleteWithToolCalls(options) ||
        sdk.lastAssistantMessageIsCompleteWithApprovalResponses(options),
      onToolCall({ toolCall: { toolName: tool, toolCallId, input } }) {
        calls.push([tool, input]);
        if (tool in outputs) chat.addToolOutput({ tool, toolCallId, output: outputs[tool] });
      },
      onData: (part) => part.transient && data.push(part),
      onFinish: (finished) => (finishReason = finished.finishReason),
    });
  }

  async function act(method, args) {
    [requests, calls, data, finishReason] = [0, [], [], undefined];
    let thrown;
    try {
      await chat[method](...args);
      // The chat may go on to send a request by itself.
      while ((await setImmediate(), ["submitted", "streaming"].includes(chat.status))) {
        await new Promise((resolve) => (changed = resolve));
      }
    } catch (error) {
      thrown = String(error);
    }
    const { messages, status, error } = chat;
    report({ messages, done: { status, error: error?.message, thrown, requests, calls, data, finishReason } });
  }

  async function validate(messages) {
    const { error } = await sdk.safeValidateUIMessages({ messages });
    report({ messages, done: { thrown: error?.message } });
  }

  let opened;
  socket.on("error", () => {}).on("close", () => chat?.stop());
  createInterface({ input: socket })
    .on("error", () => {})
    .on("line", async (line) => {
      const command = JSON.parse(line);
      if (command.open) opened = open(command.open);
      await opened;
      if (command.method) act(command.method, command.args);
      if (command.validate) validate(command.validate);
      if (command.abort) chat.stop();
    });
}

const server = createServer({ noDelay: true }, page);
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
