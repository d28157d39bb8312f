package example;

import inference.GRPCInferenceServiceGrpc;
import inference.Inference.InferParameter;
import inference.Inference.InferTensorContents;
import inference.Inference.ModelInferRequest;
import inference.Inference.ModelInferResponse;
import inference.Inference.ModelStreamInferResponse;
import io.grpc.Channel;
import io.grpc.Deadline;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.stub.StreamObserver;
import java.nio.ByteOrder;
import java.util.List;
import java.util.Locale;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import stepserve.v1.Generation.GenerateRequest;
import stepserve.v1.Generation.Sampling;
import stepserve.v1.GenerationServiceGrpc;

/** The four kinds of request: mvn -q compile exec:java [-Dexec.args=HOST:PORT] */
public final class Client {
  private static final Deadline DEADLINE = Deadline.after(1, TimeUnit.MINUTES);

  public static void main(String[] args) throws InterruptedException {
    var target = args.length > 0 ? args[0] : "127.0.0.1:8001";
    var channel =
        Grpc.newChannelBuilder(target, InsecureChannelCredentials.create())
            // gRPC's default refuses a response above 4 MiB.
            .maxInboundMessageSize(256 << 20)
            .build();
    try {
      unary(channel);
      rollout(channel);
      sequence(channel);
      generate(channel);
    } finally {
      channel.shutdownNow().awaitTermination(5, TimeUnit.SECONDS);
    }
  }

  /** A request with one row. Large tensors are better sent with addRawInputContents. */
  private static ModelInferRequest.Builder smooth(List<Float> reading) {
    var input =
        ModelInferRequest.InferInputTensor.newBuilder()
            .setName("reading")
            .setDatatype("FP32")
            .addAllShape(List.of(1L, 2L))
            .setContents(InferTensorContents.newBuilder().addAllFp32Contents(reading));
    return ModelInferRequest.newBuilder().setModelName("smooth").addInputs(input);
  }

  private static InferParameter flag(boolean value) {
    return InferParameter.newBuilder().setBoolParam(value).build();
  }

  /** Outputs are always raw, and little-endian. */
  private static void show(String label, ModelInferResponse response) {
    var raw = response.getRawOutputContents(0).asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
    System.out.print(label + ":");
    while (raw.hasRemaining()) {
      System.out.printf(Locale.ROOT, " %.2f", raw.getFloat());
    }
    System.out.println();
  }

  private static void unary(Channel channel) {
    var stub = GRPCInferenceServiceGrpc.newBlockingStub(channel).withDeadline(DEADLINE);
    show("unary", stub.modelInfer(smooth(List.of(8f, 16f)).build()));
  }

  private static void rollout(Channel channel) {
    var finished = new CompletableFuture<Void>();
    var responses =
        new StreamObserver<ModelStreamInferResponse>() {
          @Override
          public void onNext(ModelStreamInferResponse message) {
            // A failed request does not end the stream.
            if (!message.getErrorMessage().isEmpty()) {
              onError(new IllegalStateException(message.getErrorMessage()));
              return;
            }
            var response = message.getInferResponse();
            show("rollout step " + response.getParametersOrThrow("step").getInt64Param(), response);
          }

          @Override
          public void onError(Throwable error) {
            finished.completeExceptionally(error);
          }

          @Override
          public void onCompleted() {
            finished.complete(null);
          }
        };
    var requests = GRPCInferenceServiceGrpc.newStub(channel).withDeadline(DEADLINE).modelStreamInfer(responses);
    var steps = InferParameter.newBuilder().setInt64Param(3).build();
    requests.onNext(smooth(List.of(8f, 16f)).putParameters("steps", steps).build());
    requests.onCompleted();
    finished.join();
  }

  /** The level stays on the server between requests. */
  private static void sequence(Channel channel) {
    var stub = GRPCInferenceServiceGrpc.newBlockingStub(channel).withDeadline(DEADLINE);
    var id = InferParameter.newBuilder().setStringParam(UUID.randomUUID().toString()).build();
    var readings = List.of(List.of(8f, 16f), List.of(0f, 4f), List.of(3f, -6f));
    for (int index = 0; index < readings.size(); index++) {
      var request =
          smooth(readings.get(index))
              .putParameters("sequence_id", id)
              .putParameters("sequence_start", flag(index == 0))
              .putParameters("sequence_end", flag(index == readings.size() - 1));
      var response = stub.modelInfer(request.build());
      show("sequence position " + response.getParametersOrThrow("position").getInt64Param(), response);
    }
  }

  /** With no model, it goes to the server's only language model. */
  private static void generate(Channel channel) {
    var request =
        GenerateRequest.newBuilder()
            .setPrompt("Once upon a time")
            .setSampling(Sampling.newBuilder().setMaxTokens(16).setTemperature(0));
    var stub = GenerationServiceGrpc.newBlockingStub(channel).withDeadline(DEADLINE);
    System.out.print("text: ");
    stub.generate(request.build()).forEachRemaining(response -> System.out.print(response.getText()));
    System.out.println();
  }
}
