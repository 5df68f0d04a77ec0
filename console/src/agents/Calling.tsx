// Programs that call an agent at this server's own address.
import { Aside } from "../chat/marks";
import { Code } from "../ui";

// As JSON, which both languages read as a string.
const address = (path: string) => JSON.stringify(new URL(path, location.href).href);

const openAi = (agent: string) => `import os

from openai import OpenAI

client = OpenAI(base_url=${address("v1")}, api_key=os.environ["PILOTHOUSE_API_KEY"])
reply = client.chat.completions.create(
    model=${JSON.stringify(agent)}, messages=[{"role": "user", "content": "Hello"}]
)
print(reply.choices[0].message.content)`;

const vercel = (agent: string) => `import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";

const { messages, sendMessage } = useChat({
  transport: new DefaultChatTransport({
    api: ${address(`api/v1/ai-sdk?${new URLSearchParams({ agent })}`)},
    headers: { Authorization: \`Bearer \${userToken}\` },
  }),
});`;

export function Calling({ agent }: { agent: string }) {
  return (
    <>
      <Aside label="Call it from an OpenAI client">
        <div class="stack tight">
          <p class="muted">
            The agent is the model. The same address serves <code>client.responses</code> and chat front ends.
          </p>
          <Code label="Python" text={openAi(agent)} whole />
        </div>
      </Aside>
      <Aside label="Call it from Vercel's useChat">
        <div class="stack tight">
          <p class="muted">
            Give a page a user token, never an API key. If the page is served from elsewhere, add its origin
            to <code>[http] allowed_origins</code>.
          </p>
          <Code label="TypeScript" text={vercel(agent)} whole />
        </div>
      </Aside>
    </>
  );
}
