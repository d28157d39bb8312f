// The four kinds of request: node client.js [HOST:PORT]
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { inference, stepserve } = grpc.loadPackageDefinition(
  await protoLoader.load(["inference/inference.proto", "stepserve/v1/generation.proto"], {
    includeDirs: [fileURLToPath(new URL("../../../proto", import.meta.url))],
    longs: String,
    defaults: true,
  }),
);

const target = process.argv[2] ?? "127.0.0.1:8001";
const credentials = grpc.credentials.createInsecure();
// gRPC's default refuses a response above 4 MiB.
const options = { "grpc.max_receive_message_length": 256 << 20 };
const client = new inference.GRPCInferenceService(target, credentials, options);
const generation = new stepserve.v1.GenerationService(target, credentials, options);
const infer = promisify(client.modelInfer).bind(client);
const limit = { deadline: Date.now() + 60_000 };

// A request with one row. Large tensors are better sent in `rawInputContents`.
function smooth(reading, parameters = {}) {
  const input = { name: "reading", datatype: "FP32", shape: [1, 2], contents: { fp32Contents: reading } };
  return { modelName: "smooth", inputs: [input], parameters };
}

// Outputs are always raw, and little-endian. A Float32Array could not view them: they may be unaligned.
function show(label, response) {
  const [raw] = response.rawOutputContents;
  const values = Array.from({ length: raw.length / 4 }, (_, index) => raw.readFloatLE(4 * index));
  console.log(`${label}:`, ...values.map((value) => value.toFixed(2)));
}

async function rollout() {
  const stream = client.modelStreamInfer(limit);
  stream.end(smooth([8, 16], { steps: { int64Param: 3 } }));
  for await (const { errorMessage, inferResponse } of stream) {
    // A failed request does not end the stream.
    if (errorMessage) throw new Error(errorMessage);
    show(`rollout step ${inferResponse.parameters.step.int64Param}`, inferResponse);
  }
}

// The level stays on the server between requests.
async function sequence() {
  const id = randomUUID();
  const readings = [[8, 16], [0, 4], [3, -6]];
  for (const [index, reading] of readings.entries()) {
    const parameters = {
      sequence_id: { stringParam: id },
      sequence_start: { boolParam: index === 0 },
      sequence_end: { boolParam: index === readings.length - 1 },
    };
    const response = await infer(smooth(reading, parameters), limit);
    show(`sequence position ${response.parameters.position.int64Param}`, response);
  }
}

// With no `model`, it goes to the server's only language model.
async function generate() {
  const request = { prompt: "Once upon a time", sampling: { maxTokens: 16, temperature: 0 } };
  process.stdout.write("text: ");
  for await (const { text } of generation.generate(request, limit)) process.stdout.write(text);
  console.log();
}

try {
  show("unary", await infer(smooth([8, 16]), limit));
  await rollout();
  await sequence();
  await generate();
} finally {
  client.close();
  generation.close();
}
