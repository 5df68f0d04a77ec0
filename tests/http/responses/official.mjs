// Uses the official TypeScript client as an application would, and prints what each call gave.
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[3], apiKey: process.argv[4], maxRetries: 0 });
const model = "assistant";
const schema = {
  type: "object",
  properties: { colour: { type: "string" } },
  required: ["colour"],
  additionalProperties: false,
};
const paint = { name: "paint", description: "Paints.", parameters: schema, strict: true };
const refusal = (call) =>
  call.then(
    () => "accepted",
    (error) => [error.constructor.name, error.code, error.param],
  );

async function responses() {
  const deltas = [];
  const stream = client.responses.stream({ model, input: "Go.", tools: [{ type: "function", ...paint }] });
  stream.on("response.output_text.delta", (event) => deltas.push(event.delta));
  const first = await stream.finalResponse();
  const call = first.output.at(-1);
  const asked = await client.responses.create({
    model,
    previous_response_id: first.id,
    input: [{ type: "function_call_output", call_id: call.call_id, output: "Painted." }],
  });
  const done = await client.responses.create({
    model,
    previous_response_id: asked.id,
    input: [{ type: "mcp_approval_response", approval_request_id: asked.output[0].id, approve: true }],
  });

  const conversation = (await client.conversations.create()).id;
  const format = { type: "json_schema", name: "paint", schema };
  const typed = await client.responses.parse({ model, conversation, input: "Which?", text: { format } });
  const items = [];
  for await (const item of client.conversations.items.list(conversation, { limit: 1 })) items.push(item.role);

  let id, last;
  for await (last of await client.responses.create({ model, input: "Slowly.", background: true, stream: true })) {
    id ??= last.response.id;
    if (last.type === "response.output_text.delta") break;
  }
  const cancelled = await client.responses.cancel(id);
  const rest = [];
  const resumed = await client.responses.retrieve(id, { stream: true, starting_after: last.sequence_number });
  for await (const event of resumed) rest.push([event.sequence_number - last.sequence_number, event.type]);
  const again = await client.responses.stream({ response_id: first.id }).finalResponse();

  return {
    text: deltas.join(""),
    arguments: call.parsed_arguments,
    done: [done.output[0].output, done.output_text, done.usage.total_tokens],
    typed: typed.output_parsed,
    items,
    cancelled: [cancelled.status, cancelled.output[0].content[0].text],
    rest: [rest[0], rest.at(-1)[1]],
    again: again.output.map((item) => item.type),
    refused: await refusal(client.responses.create({ model, input: "Hi.", top_logprobs: 2 })),
    missing: await refusal(client.responses.retrieve("resp_1")),
  };
}

async function chat() {
  const painted = [];
  const run = ({ colour }) => (painted.push(colour), "Painted.");
  const runner = client.chat.completions.runTools({
    model,
    messages: [{ role: "user", content: "Go." }],
    tools: [{ type: "function", function: { ...paint, function: run, parse: JSON.parse } }],
    stream: true,
    stream_options: { include_usage: true },
  });
  const text = await runner.finalContent();
  const messages = [...runner.messages, { role: "user", content: "Which?" }];
  const response_format = { type: "json_schema", json_schema: { name: "paint", schema } };
  const typed = await client.chat.completions.parse({ model, messages, response_format });

  return {
    models: (await client.models.list()).data.map((each) => each.id),
    painted,
    text,
    tokens: (await runner.totalUsage()).total_tokens,
    typed: typed.choices[0].message.parsed,
    refused: await refusal(client.chat.completions.create({ model, messages, n: 2 })),
    missing: await refusal(client.chat.completions.create({ model: "gpt-0", messages })),
  };
}

console.log(JSON.stringify(await { responses, chat }[process.argv[2]]()));
