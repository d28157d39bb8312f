// Steady load through stock gRPC: steady_load TARGET SERVICE_CONFIG. It prints a line for each round of calls, and
// stops at the first failure or when its standard input closes.
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"example/stepserve/gen/inference"
	stepservev1 "example/stepserve/gen/stepserve/v1"
)

type parameters = map[string]*inference.InferParameter

func integer(value int) *inference.InferParameter {
	return &inference.InferParameter{ParameterChoice: &inference.InferParameter_Int64Param{Int64Param: int64(value)}}
}

func boolean(value bool) *inference.InferParameter {
	return &inference.InferParameter{ParameterChoice: &inference.InferParameter_BoolParam{BoolParam: value}}
}

// count adds one at each step, and checks the last sum.
func count(ctx context.Context, conn *grpc.ClientConn, params parameters, want int) error {
	response, err := inference.NewGRPCInferenceServiceClient(conn).ModelInfer(ctx, &inference.ModelInferRequest{
		ModelName:  "counter",
		Parameters: params,
		Inputs: []*inference.ModelInferRequest_InferInputTensor{{
			Name:     "add",
			Datatype: "FP32",
			Shape:    []int64{1, 2},
			Contents: &inference.InferTensorContents{Fp32Contents: []float32{1, 1}},
		}},
	})
	if err != nil {
		return err
	}
	raw := response.RawOutputContents[0]
	if got := math.Float32frombits(binary.LittleEndian.Uint32(raw[len(raw)-4:])); got != float32(want) {
		return fmt.Errorf("expected the sum %d, got %v", want, got)
	}
	return nil
}

func rollout(ctx context.Context, conn *grpc.ClientConn, _ int) error {
	return count(ctx, conn, parameters{"steps": integer(20)}, 20)
}

func sequence(ctx context.Context, conn *grpc.ClientConn, round int) error {
	for step := 1; step <= 5; step++ {
		params := parameters{
			"sequence_id":    integer(round),
			"sequence_start": boolean(step == 1),
			"sequence_end":   boolean(step == 5),
		}
		if err := count(ctx, conn, params, step); err != nil {
			return err
		}
	}
	return nil
}

func text(ctx context.Context, conn *grpc.ClientConn, _ int) error {
	stream, err := stepservev1.NewGenerationServiceClient(conn).Generate(ctx, &stepservev1.GenerateRequest{
		Input:    &stepservev1.GenerateRequest_Prompt{Prompt: "a"},
		Sampling: &stepservev1.Sampling{MaxTokens: proto.Uint32(4), IgnoreEos: true},
	})
	tokens := 0
	for ; err == nil; tokens++ {
		if _, err = stream.Recv(); err == io.EOF && tokens == 4 {
			return nil
		}
	}
	return fmt.Errorf("after %d tokens: %w", tokens, err)
}

func main() {
	stop := make(chan struct{})
	var clients sync.WaitGroup
	kinds := map[string]func(context.Context, *grpc.ClientConn, int) error{
		"rollout": rollout, "sequence": sequence, "text": text,
	}
	for name, call := range kinds {
		conn, err := grpc.NewClient(os.Args[1],
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(os.Args[2]))
		if err != nil {
			log.Fatal(err)
		}
		clients.Add(1)
		go func(name string, call func(context.Context, *grpc.ClientConn, int) error) {
			defer clients.Done()
			for round := 1; ; round++ {
				if err := call(context.Background(), conn, round); err != nil {
					log.Fatalf("%s: %v", name, err)
				}
				fmt.Println(name)
				select {
				case <-stop:
					return
				case <-time.After(time.Millisecond):
				}
			}
		}(name, call)
	}
	io.Copy(io.Discard, os.Stdin)
	close(stop)
	clients.Wait()
}
